// Runs the epilogue with x in the place of the sums.
//
// An instance is rows of C::row_vectors vectors, one row for each pixel. A block takes C::lanes vectors of C::slots
// rows, C::depth times in each of C::rounds. So a thread keeps to its channels, and holds their operands in registers.
//
// Blocks go from the last row to the first. The pass before has left the end of its result in L2, and the next one
// wants the start of ours. So if we store any, L2 drops what we read first. A thread loads all its values of a round
// before it stores any, so a result may be an operand.
//
// If the epilogue sums over channels, a block holds whole rows, and a row's lanes are whole warps or divide one.
//
// Shared memory: each warp's sum over channels and, at the block's end, the threads' partial results.
#pragma once

#include "common/reductions.cuh"

namespace jaxconv {

// jaxconv/epilogue.py describes it.
struct Stretch {
  i64 size, start, step, repeats;
};

// Each operand, and then each sink, has C::rank stretches for the axes after the batch, whose sizes are C::sizes. They
// count if it is C::mapped. An operand that is C::copied is for another launch.
template <class C>
concept SweepConfig = EpilogueConfig<C> && requires {
  typename C::In;
  are<bool>(C::stores, C::mapped[0], C::copied[0]);
  are<const Stretch*>(C::stretches);
  are_counts(C::source_buffer, C::rank, C::sizes[0]);
  are_counts(C::vector, C::row_vectors, C::lanes, C::slots, C::depth, C::rounds, C::threads, C::shared_bytes);
};

// Values of any type as they lie in memory. They are widened only as they are used, which takes fewer registers.
template <class C>
struct Packed {
  Vector<u64, C::vector> bits;

  template <bool is_last = C::stores, class T>
  JAXCONV_INLINE void load(const T* from, bool exists) {
    const auto values = ptx::load_in_order<Vector<T, C::vector>, is_last>(from, exists);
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

// Where an operand or a sink that has a map holds a channel of one of an instance's rows.
template <class C, int k, class Index>
JAXCONV_INLINE i64 mapped_offset(i64 instance, Index row, int channel) {
  constexpr Stretch channels = C::stretches[(k + 1) * C::rank - 1];
  i64 offset = channels.start + channel, pitch = channels.size;
  unroll_down<C::rank - 1>([&](auto a) {
    constexpr Stretch own = C::stretches[k * C::rank + a];
    constexpr Index size = C::sizes[a], repeats = own.repeats;
    offset += (own.start + i64(row % size / repeats) * own.step) * pitch;
    row /= size, pitch *= own.size;
  });
  return offset + (instance * C::examples + row) * pitch;
}

template <class Sum>
JAXCONV_INLINE Sum exchanged(Sum value, u32 mask) {
  float words[sizeof(Sum) / 4];
  memcpy(words, &value, sizeof value);
  for (float& word : words) word = ptx::exchange(word, mask);
  memcpy(&value, words, sizeof value);
  return value;
}

// The sum of a run and those of the row's other lanes. All of the block's threads take part, and each gets it.
template <class C, int count, class Sum>
JAXCONV_INLINE Sum channel_sum(const Sum* run) {
  const u32 thread = ptx::thread_index();
  Sum total = run[0];
#pragma unroll
  for (int i = 1; i < count; ++i) total += run[i];
  if (C::lanes > C::row_vectors && thread % C::lanes >= C::row_vectors) total = 0;
#pragma unroll
  for (int mask = 1; mask < lesser(C::lanes, 32); mask *= 2) total += exchanged(total, mask);
  if constexpr (C::lanes > 32) {
    constexpr int warps = C::lanes / 32;
    ptx::sync_block();
    ptx::store_shared(ptx::shared_base() + thread / 32 * sizeof(Sum), total, thread % 32 == 0);
    ptx::sync_block();
    const u32 first = ptx::shared_base() + thread / C::lanes * warps * sizeof(Sum);
    total = ptx::load_shared<Sum>(first);
#pragma unroll
    for (int warp = 1; warp < warps; ++warp) total += ptx::load_shared<Sum>(first + warp * sizeof(Sum));
  }
  return total;
}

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
    Vector<typename C::Sum, C::vector> kept[C::operand_count + 1] = {};
    unroll<C::operand_count>([&](auto k) {
      if constexpr (is_kept<C, k>) kept[k] = epilogue.template load<k, C::vector>(Run<i64>{0, true, channel, true});
    });
#pragma unroll 1
    for (int row = block_rows - C::depth * C::slots; row >= 0; row -= C::depth * C::slots) {
      const i64 start = first + i64(row) * C::channels;
      const auto run = [&](int i) {
        return Run<i64>{start + i64(i) * C::slots * C::channels, row + i * C::slots < own_rows, channel, true};
      };
      const auto own_row = [&](int i) -> decltype(+Finish::no_pixel) {
        return band * block_rows + slot + row + i * C::slots;
      };
      const auto pixel = [&](int i) { return instance * rows + own_row(i); };
      Packed<C> packed[C::depth][C::operand_count + 1];
      [[maybe_unused]] typename C::Sum of_pixel[C::depth][C::operand_count + 1];
      unroll<C::depth>([&](auto i) {
        const i64 offset = instance * C::result_elements + run(i).offset;
        packed[i][x].load(arguments.buffer<typename C::In>(C::source_buffer) + offset, run(i).exists);
        unroll<C::operand_count>([&](auto k) {
          [[maybe_unused]] const auto* from =
              arguments.buffer<typename Finish::template Loaded<k>>(Constant<C::operands[k].buffer>());
          if constexpr (C::copied[k]) {
          } else if constexpr (C::mapped[k]) {
            packed[i][k].template load<false>(from + mapped_offset<C, k>(instance, own_row(i), channel), run(i).exists);
          } else if constexpr (C::operands[k].varies == Varies::all) {
            packed[i][k].load(from + offset, run(i).exists);
          }
          if constexpr (C::operands[k].varies == Varies::pixel) {
            of_pixel[i][k] = Finish::template widened<1>(from + pixel(i), run(i).exists).at[0];
          }
        });
      });
      unroll<C::depth>([&](auto i) {
        const auto operand = [&](auto k) {
          if constexpr (is_kept<C, k> || C::copied[k]) {
            return kept[k];
          } else if constexpr (C::operands[k].varies == Varies::all) {
            return packed[i][k].template widened<typename Finish::template Loaded<k>>();
          } else if constexpr (C::operands[k].varies == Varies::pixel) {
            Vector<typename C::Sum, C::vector> same;
            for (auto& each : same.at) each = of_pixel[i][k];
            return same;
          } else {
            return epilogue.template load<k, C::vector>(run(i));
          }
        };
        typename Finish::template Values<C::vector> values;
        Finish::template evaluate<C::vector>(packed[i][x].template widened<typename C::In>().at, operand, values);
        for_sinks<C, Action::store>([&](auto s) {
          using Stored = typename Finish::template Stored<s>;
          [[maybe_unused]] Stored* const to = arguments.buffer<Stored>(Constant<C::sinks[s].buffer>());
          if constexpr (C::sinks[s].per_pixel) {
            ptx::store_global(to + pixel(i), convert_all<Stored, 1>(values[s]), run(i).exists && lane == 0);
          } else if constexpr (C::mapped[x + s]) {
            ptx::store_global(to + mapped_offset<C, x + s>(instance, own_row(i), channel),
                              convert_all<Stored, C::vector>(values[s]), run(i).exists);
          } else {
            epilogue.template store<s, C::vector>(values[s], run(i));
          }
        });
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
