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
  for (int buffer = 0; buffer + slicing().added < Parameter::max_buffers; ++buffer) {
    if (~C::mask >> buffer & 1) continue;
    u8* bytes = arguments.buffer<u8>(buffer);
    u64 size = arguments.bytes(buffer);
    for (int other = 0; other + slicing().added < Parameter::max_buffers;
         ++other) {  // A result may be written over an operand.
      if (~C::mask >> other & 1 && arguments.bytes(other) && arguments.buffer<u8>(other) == bytes) size = 0;
    }
    for (u64 i = thread; i < size / 8; i += threads) ptx::store_global(bytes + 8 * i, ~0ull);
    ptx::store_global(bytes + size / 8 * 8 + thread, u8(0xff), thread < size % 8);
  }
}

}  // namespace jaxconv
