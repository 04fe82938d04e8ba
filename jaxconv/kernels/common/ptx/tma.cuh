// Hopper's tensor memory accelerator. Coordinates go innermost first.
//
// A load with a nonzero `blocks` is multicast: it lands at the same address, and completes on the same barrier, in each
// block of the cluster whose bit is set.
#pragma once

#include "common/parameter.cuh"
#include "common/types.cuh"

namespace jaxconv::ptx {

// Orders this thread's shared-memory stores before TMA and wgmma accesses that follow a barrier.
JAXCONV_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

JAXCONV_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// One thread of a converged warp, always the same. In a branch on it, the compiler issues TMA without a lane loop.
JAXCONV_INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

#define JAXCONV_LOAD(shape, coordinates, offsets, ...)                                              \
  if constexpr (blocks == 0) {                                                                      \
    asm volatile("cp.async.bulk.tensor." shape                                                      \
                 ".shared::cluster.global.mbarrier::complete_tx::bytes"                             \
                 " [%0], [%1, " coordinates "], [%2]" offsets ";" ::"r"(to),                        \
                 "l"(&map), "r"(barrier), "h"(blocks), __VA_ARGS__                                  \
                 : "memory");                                                                       \
  } else {                                                                                          \
    asm volatile("cp.async.bulk.tensor." shape                                                      \
                 ".shared::cluster.global.mbarrier::complete_tx::bytes"                             \
                 ".multicast::cluster [%0], [%1, " coordinates "], [%2]" offsets ", %3;" ::"r"(to), \
                 "l"(&map), "r"(barrier), "h"(blocks), __VA_ARGS__                                  \
                 : "memory");                                                                       \
  }

template <u16 blocks, int dimensions>
JAXCONV_INLINE void tma_load(u32 to, const TensorMap& map, u32 barrier, const int (&at)[dimensions]) {
  if constexpr (dimensions == 4) {
    JAXCONV_LOAD("4d", "{%4, %5, %6, %7}", "", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]))
  } else {
    static_assert(dimensions == 5);
    JAXCONV_LOAD("5d", "{%4, %5, %6, %7, %8}", "", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]))
  }
}

// Walks the map's bounding box from `at`, and reads each position displaced by `tap`.
template <u16 blocks, int axes>
JAXCONV_INLINE void tma_load_im2col(u32 to, const TensorMap& map, u32 barrier, const int (&at)[axes + 2],
                                    const u16 (&tap)[axes]) {
  if constexpr (axes == 1) {
    JAXCONV_LOAD("3d.im2col", "{%4, %5, %6}", ", {%7}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "h"(tap[0]))
  } else if constexpr (axes == 2) {
    JAXCONV_LOAD("4d.im2col", "{%4, %5, %6, %7}", ", {%8, %9}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                 "h"(tap[0]), "h"(tap[1]))
  } else {
    JAXCONV_LOAD("5d.im2col", "{%4, %5, %6, %7, %8}", ", {%9, %10, %11}", "r"(at[0]), "r"(at[1]), "r"(at[2]),
                 "r"(at[3]), "r"(at[4]), "h"(tap[0]), "h"(tap[1]), "h"(tap[2]))
  }
}

#undef JAXCONV_LOAD

// These bring into L2 what the loads above would read.
JAXCONV_INLINE void tma_prefetch(const TensorMap& map, const int (&at)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at[0]), "r"(at[1]),
               "r"(at[2]), "r"(at[3]));
}
template <int axes>
JAXCONV_INLINE void tma_prefetch_im2col(const TensorMap& map, const int (&at)[axes + 2], const u16 (&tap)[axes]) {
  if constexpr (axes == 1) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.im2col [%0, {%1, %2, %3}], {%4};" ::"l"(&map), "r"(at[0]),
                 "r"(at[1]), "r"(at[2]), "h"(tap[0]));
  } else if constexpr (axes == 2) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.im2col [%0, {%1, %2, %3, %4}], {%5, %6};" ::"l"(&map),
                 "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(tap[0]), "h"(tap[1]));
  } else {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global.im2col [%0, {%1, %2, %3, %4, %5}], {%6, %7, %8};" ::"l"(&map),
        "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "h"(tap[0]), "h"(tap[1]), "h"(tap[2]));
  }
}

// Elements outside the tensor are dropped.
template <int dimensions>
JAXCONV_INLINE void tma_store(const TensorMap& map, u32 from, const int (&at)[dimensions]) {
  if constexpr (dimensions == 4) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
                 "r"(from), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
                 : "memory");
  } else {
    static_assert(dimensions == 5);
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
                 "r"(from), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
                 : "memory");
  }
}

JAXCONV_INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's last `pending` groups of stores have read their shared memory.
template <int pending>
JAXCONV_INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(pending) : "memory");
}

}  // namespace jaxconv::ptx
