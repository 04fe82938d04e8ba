// Nothing but mma.sync on a warp's 64x64 sums, with normal values in its registers.
#pragma once

#include "common/arguments.cuh"
#include "common/ptx/mma.cuh"
#include "common/ptx/threads.cuh"

namespace jaxconv {

template <class C>
JAXCONV_INLINE void bare_mma(const Arguments& arguments) {
  using Fragments = Vector<u32, 16>;
  const auto* values = arguments.buffer<const Fragments>(Arguments::first) + 2 * ptx::thread_index();
  const auto a = ptx::load_global<Fragments>(values), b = ptx::load_global<Fragments>(values + 1);
  float sums[32][4] = {}, total = 0;
#pragma unroll 2
  for (int round = 0; round < C::rounds; ++round) {
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int i = n / 8, j = i % 2 ? 7 - n % 8 : n % 8;
      const u32 own[] = {a.at[4 * i], a.at[4 * i + 1], a.at[4 * i + 2], a.at[4 * i + 3]};
      ptx::mma<bf16>(sums[n], own, b.at[2 * j], b.at[2 * j + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 128; ++i) total += sums[i / 4][i % 4];
  ptx::store_global(arguments.buffer<float>(Arguments::result) + ptx::thread_index(), total);
}

}  // namespace jaxconv
