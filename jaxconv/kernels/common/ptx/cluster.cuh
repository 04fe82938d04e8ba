// Hopper's clusters, and the mbarriers on which its asynchronous copies complete.
#pragma once

#include "common/types.cuh"

namespace jaxconv::ptx {

// Orders no memory access but those that fence_barrier_init publishes.
JAXCONV_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

JAXCONV_INLINE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Publishes initialised barriers to the cluster and to TMA.
JAXCONV_INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

JAXCONV_INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives on the barrier at the same address in the cluster's block `peer`.
JAXCONV_INLINE void barrier_arrive_at(u32 barrier, u32 peer) {
  asm volatile(
      "{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far]; }" ::"r"(
          barrier),
      "r"(peer)
      : "memory");
}

// Arrives, and keeps the phase open until TMA has also delivered `bytes`.
JAXCONV_INLINE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 has ended.
JAXCONV_INLINE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

}  // namespace jaxconv::ptx
