// Copies from global to shared memory. Those of 1 or 2 bytes, and all of Turing's, go through registers and end at
// once.
#pragma once

#include "common/ptx/memory.cuh"

namespace jaxconv::ptx {

// Writes zeros unless the source exists. With `reread`, the bytes stay in L1 for the next copy that wants them.
template <int bytes, bool reread = false>
JAXCONV_INLINE void copy_async(u32 to, const void* from, bool exists) {
  if constexpr (bytes <= 2 || __CUDA_ARCH__ < 800) {
    store_shared(to, load_global<Vector<u8, bytes>>(from, exists));
  } else if constexpr (bytes == 16 && !reread) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0));
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(bytes),
                 "r"(exists ? bytes : 0));
  }
}

// Copies the first `bytes` of 16, and writes zeros for the rest. Turing has no such copy.
JAXCONV_INLINE void copy_async_start(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

JAXCONV_INLINE void copy_commit() {
  if constexpr (__CUDA_ARCH__ >= 800) asm volatile("cp.async.commit_group;");
}

// Waits until all but this thread's last `pending` groups of copies have landed.
template <int pending>
JAXCONV_INLINE void copy_wait() {
  if constexpr (__CUDA_ARCH__ >= 800) asm volatile("cp.async.wait_group %0;" ::"n"(pending));
}

}  // namespace jaxconv::ptx
