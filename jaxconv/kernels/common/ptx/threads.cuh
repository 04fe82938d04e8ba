// Thread indices and thread barriers. Grids and blocks have one dimension.
#pragma once

#include "common/types.cuh"

namespace jaxconv::ptx {

JAXCONV_INLINE u32 thread_index() { return threadIdx.x; }
JAXCONV_INLINE u32 block_index() { return blockIdx.x; }
JAXCONV_INLINE u32 block_count() { return gridDim.x; }

// Lane 0's value. It also tells the compiler that the warp agrees on it.
JAXCONV_INLINE u32 warp_uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

// The value of the lane whose index differs from this one's in the bits of `mask`. Each lane may have its own.
JAXCONV_INLINE float exchange(float value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }

JAXCONV_INLINE void sync_warp() { __syncwarp(); }
JAXCONV_INLINE void sync_block() { __syncthreads(); }

// Named barriers. Barrier 0 belongs to sync_block.
JAXCONV_INLINE void sync_named(u32 name, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
JAXCONV_INLINE void arrive_named(u32 name, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// A launch that `starts_early` (jaxconv/plan.py) can begin once each block of the one before it has allowed that. It
// must await that launch before it reads its results, and then read them with load_in_order.
JAXCONV_INLINE void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
JAXCONV_INLINE void await_last_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace jaxconv::ptx
