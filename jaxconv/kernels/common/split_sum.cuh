// Adds the partial sums [instances, parts, elements] in the workspace, in a fixed order, and runs the epilogue.
//
// A block takes `threads / teams` vectors. Team t adds parts t, t + teams, ..., and the teams meet in shared memory.
#pragma once

#include "common/arguments.cuh"
#include "common/epilogue.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/threads.cuh"

namespace jaxconv {

template <class C>
JAXCONV_INLINE void split_sum(const Arguments& arguments) {
  using Sums = Vector<typename C::Sum, C::vector>;
  constexpr int width = C::threads / C::teams;
  constexpr i64 vectors = C::result_elements / C::vector, blocks = ceil_div<i64>(vectors, width);
  const int team = ptx::thread_index() / width;
  const u32 slot = ptx::shared_base() + ptx::thread_index() * sizeof(Sums);
  const auto add = [](Sums& sums, const Sums& more) {
#pragma unroll
    for (int i = 0; i < C::vector; ++i) sums.at[i] += more.at[i];
  };

  for (i64 block = ptx::block_index(); block < blocks * arguments.instances; block += ptx::block_count()) {
    const i64 instance = block / blocks, index = block % blocks * width + ptx::thread_index() % width;
    const Sums* partials =
        static_cast<const Sums*>(arguments.buffers[Arguments::workspace]) + instance * C::parts * vectors;
    Sums sums{};
    if (index < vectors) {
#pragma unroll 8
      for (int part = team; part < C::parts; part += C::teams) {
        add(sums, ptx::load_global<Sums>(partials + part * vectors + index));
      }
    }
    if constexpr (C::teams > 1) {
      ptx::store_shared(slot, sums);
      ptx::sync_block();
      if (team == 0) {
        for (int other = 1; other < C::teams; ++other) {
          add(sums, ptx::load_shared<Sums>(slot + other * width * sizeof(Sums)));
        }
      }
      ptx::sync_block();
    }
    if (team == 0 && index < vectors) {
      const Run<i64> run{index * C::vector, true, int(index * C::vector % C::channels), true};
      Epilogue<C>{arguments, instance}.template finish<C::vector>(sums.at, run);
    }
  }
}

}  // namespace jaxconv
