// Runs the epilogue with x in the place of the sums.
//
// An instance is rows of C::row_vectors vectors, one row for each pixel. A block takes C::lanes vectors of C::slots
// rows, C::depth times in each of C::rounds. So a thread keeps to its channels, and holds their operands in registers.
//
// Blocks go from the last row to the first. The pass before has left the end of its result in L2, and the next one
// wants the start of ours. So if we store any, L2 drops what we read first. A thread loads all its values of a round
// before it stores any, so a result may be an operand.
//
// Shared memory: the threads' partial results, at the block's end.
#pragma once

#include "common/reductions.cuh"

namespace jaxconv {

template <class C>
concept SweepConfig = EpilogueConfig<C> && requires {
  typename C::In;
  are<bool>(C::stores);
  are_counts(C::vector, C::row_vectors, C::lanes, C::slots, C::depth, C::rounds, C::threads, C::shared_bytes);
};

// Values of any type as they lie in memory. They are widened only as they are used, which takes fewer registers.
template <class C>
struct Packed {
  Vector<u64, C::vector> bits;

  template <class T>
  JAXCONV_INLINE void load(const T* from, bool exists) {
    const auto values = ptx::load_in_order<Vector<T, C::vector>, C::stores>(from, exists);
    memcpy(&bits, &values, sizeof values);
  }
  template <class T>
  JAXCONV_INLINE auto widened() const {
    Vector<T, C::vector> values;
    memcpy(&values, &bits, sizeof values);
    return convert_all<typename C::Sum, C::vector>(values.at);
  }
};

// Whether an operand is the same for all rows of an instance.
template <class C, int k>
constexpr bool is_kept = C::operands[k].varies <= (C::examples > 1 ? Varies::channel : Varies::example_channel);

template <SweepConfig C>
JAXCONV_INLINE void sweep(const Arguments& arguments) {
  using Finish = Epilogue<C>;
  constexpr int block_rows = C::rounds * C::depth * C::slots, x = C::operand_count;
  constexpr i64 rows = C::result_elements / C::channels;
  constexpr u64 across = ceil_div(C::row_vectors, C::lanes), down = ceil_div<i64>(rows, block_rows);
  const int slot = u32(ptx::thread_index()) / C::lanes, lane = u32(ptx::thread_index()) % C::lanes;

  for (i64 block = across * down * instance_count<C>(arguments) - 1 - ptx::block_index(); block >= 0;
       block -= ptx::block_count()) {
    const i64 instance = block / (across * down), band = block / across % down;
    const int vector = block % across * C::lanes + lane, channel = lesser(vector, C::row_vectors - 1) * C::vector;
    const bool has_channel = C::row_vectors % C::lanes == 0 || vector < C::row_vectors;
    const int own_rows = has_channel && slot < C::slots ? lesser<i64>(rows - band * block_rows, block_rows) - slot : 0;
    const i64 first = (band * block_rows + slot) * C::channels + channel;
    const Finish epilogue{arguments, instance};
    Reductions<C, C::vector> reductions;
    Vector<typename C::Sum, C::vector> kept[C::operand_count + 1];
    unroll<C::operand_count>([&](auto k) {
      if constexpr (is_kept<C, k>) kept[k] = epilogue.template load<k, C::vector>(Run<i64>{0, true, channel, true});
    });
#pragma unroll 1
    for (int row = block_rows - C::depth * C::slots; row >= 0; row -= C::depth * C::slots) {
      const i64 start = first + i64(row) * C::channels;
      const auto run = [&](int i) {
        return Run<i64>{start + i64(i) * C::slots * C::channels, row + i * C::slots < own_rows, channel, true};
      };
      Packed<C> packed[C::depth][C::operand_count + 1];
      unroll<C::depth>([&](auto i) {
        const i64 offset = instance * C::result_elements + run(i).offset;
        packed[i][x].load(arguments.buffer<typename C::In>(Arguments::first) + offset, run(i).exists);
        unroll<C::operand_count>([&](auto k) {
          if constexpr (C::operands[k].varies == Varies::all) {
            using Loaded = typename Finish::template Loaded<k>;
            packed[i][k].load(arguments.buffer<Loaded>(Constant<C::operands[k].buffer>()) + offset, run(i).exists);
          }
        });
      });
      unroll<C::depth>([&](auto i) {
        const auto operand = [&](auto k) {
          if constexpr (is_kept<C, k>) {
            return kept[k];
          } else if constexpr (C::operands[k].varies == Varies::all) {
            return packed[i][k].template widened<typename Finish::template Loaded<k>>();
          } else {
            return epilogue.template load<k, C::vector>(run(i));
          }
        };
        typename Finish::template Values<C::vector> values;
        Finish::template evaluate<C::vector>(packed[i][x].template widened<typename C::In>().at, operand, values);
        for_sinks<C, Action::store>([&](auto s) { epilogue.template store<s, C::vector>(values[s], run(i)); });
        reductions.add([&](auto&& take) { take(values, run(i).exists); });
      });
    }
    if constexpr (C::partials > 0) {
      reductions.template publish<C::lanes, C::slots>(arguments, instance, band * C::channels + channel,
                                                      has_channel ? C::vector : 0, lane, slot);
    }
  }
}

}  // namespace jaxconv
