// Fills the results and the workspace with NaN, so that an element which no kernel writes cannot pass for right.
#pragma once

#include "common/arguments.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/threads.cuh"

namespace jaxconv {

template <class C>
JAXCONV_INLINE void poison(const Arguments& arguments) {
  const u64 thread = u64(ptx::block_index()) * C::threads + ptx::thread_index(),
            threads = ptx::block_count() * C::threads;
  for (int buffer = 0; buffer < Arguments::max_buffers; ++buffer) {
    if (~C::mask >> buffer & 1) continue;
    u16* halves = static_cast<u16*>(arguments.buffers[buffer]);
    for (u64 i = thread; i < arguments.bytes[buffer] / 2; i += threads) ptx::store_global(halves + i, u16(0xffff));
  }
}

}  // namespace jaxconv
