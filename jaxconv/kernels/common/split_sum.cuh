// Adds the partial sums [instances, C::added_splits, elements] in the workspace, in a fixed order, and runs the
// epilogue.
//
// The result is rows of C::row_vectors vectors: its pixels if the epilogue has reductions, and otherwise one long row.
// A block takes C::lanes vectors of `slots` rows, in each of C::rounds. Team t adds splits t, t + teams, ..., and the
// teams meet in shared memory.
//
// If it C::accumulates, the epilogue has one operand and one store, which may be the same memory.
#pragma once

#include "common/mending.cuh"
#include "common/reductions.cuh"

namespace jaxconv {

template <class C>
concept SplitSumConfig = EpilogueConfig<C> && MendingConfig<C> && requires {
  are_counts(C::added_splits, C::vector, C::row_vectors, C::lanes, C::teams, C::rounds, C::threads, C::shared_bytes);
  are<bool>(C::accumulates);
};

template <SplitSumConfig C>
JAXCONV_INLINE void split_sum(const Arguments& arguments) {
  using Sums = Vector<typename C::Sum, C::vector>;
  constexpr int width = C::threads / C::teams, slots = width / C::lanes;
  // A thread waits for memory once for each `together` of its splits.
  constexpr int own = ceil_div(C::added_splits, C::teams), together = ceil_div(own, ceil_div(own, 8));
  constexpr i64 vectors = C::result_elements / C::vector, rows = vectors / C::row_vectors;
  constexpr i64 across = ceil_div<i64>(C::row_vectors, C::lanes), down = ceil_div<i64>(rows, slots * C::rounds);
  const int team = ptx::thread_index() / width, slot = ptx::thread_index() % width / C::lanes;
  const int lane = ptx::thread_index() % C::lanes;
  const u32 staged = ptx::shared_base() + ptx::thread_index() * sizeof(Sums);
  const auto add = [](Sums& sums, const Sums& more) {
#pragma unroll
    for (int i = 0; i < C::vector; ++i) sums.at[i] += more.at[i];
  };

  ptx::await_last_launch();
  for (i64 block = ptx::block_index(); block < across * down * instance_count<C>(arguments);
       block += ptx::block_count()) {
    const i64 instance = block / (across * down), column = block % across * C::lanes + lane,
              band = block / across % down;
    const Sums* splits = arguments.buffer<const Sums>(Arguments::workspace) + instance * C::added_splits * vectors;
    Reductions<C, C::vector> reductions;
#pragma unroll 1
    for (int round = 0; round < C::rounds; ++round) {
      const i64 row = (band * C::rounds + round) * slots + slot, index = row * C::row_vectors + column;
      const bool exists = row < rows && column < C::row_vectors;
      Sums sums{};
#pragma unroll 1
      for (int first = team; first < C::added_splits; first += together * C::teams) {
        Sums loaded[together];
        unroll<together>([&](auto i) {
          const int split = first + i * C::teams;
          loaded[i] =
              ptx::load_in_order<Sums, true>(splits + split * vectors + index, exists && split < C::added_splits);
        });
        unroll<together>([&](auto i) { add(sums, loaded[i]); });
      }
      if constexpr (C::teams > 1) {
        ptx::store_shared(staged, sums);
        ptx::sync_block();
        if (team == 0) {
          for (int other = 1; other < C::teams; ++other)
            add(sums, ptx::load_shared<Sums>(staged + other * width * sizeof(Sums)));
        }
        ptx::sync_block();
      }
      if (team == 0 && exists) {
        mend<C>(arguments, instance, sums, [&](int i) { return index * C::vector + i; });
        typename Epilogue<C>::template Values<C::vector> values;
        const Run<i64> run{index * C::vector, true, int(index * C::vector % C::channels), true};
        const Epilogue<C> epilogue{arguments, instance};
        if constexpr (C::accumulates) {
          using Total = typename Epilogue<C>::template Stored<0>;
          const Total* totals = arguments.buffer<const Total>(Constant<C::operands[0].buffer>());
          const auto total =
              ptx::load_in_order<Vector<Total, C::vector>>(totals + instance * C::result_elements + run.offset);
          const auto wide = convert_all<typename C::Sum, C::vector>(total.at);
          epilogue.template evaluate<C::vector>(sums.at, [&](auto) { return wide; }, values);
          epilogue.template store<0, C::vector>(values[0], run);
        } else {
          epilogue.template finish<C::vector>(sums.at, run, values);
        }
        reductions.add([&](auto&& take) { take(values, true); });
      }
    }
    if constexpr (C::partials > 0) {
      reductions.template publish<C::lanes, slots>(arguments, instance, (band * C::row_vectors + column) * C::vector,
                                                   column < C::row_vectors ? C::vector : 0, lane, team ? slots : slot);
      ptx::sync_block();
    }
  }
}

}  // namespace jaxconv
