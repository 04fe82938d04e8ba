// Runs the epilogue with x in the place of the sums.
//
// An instance is rows of C::row_vectors vectors, one row for each pixel, or for each cell if it pools. A block takes
// C::lanes vectors of C::slots rows, C::depth times in each of C::rounds. So a thread keeps to its channels, and holds
// their operands in registers.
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
#include "sweep/cells.cuh"

namespace jaxconv {

// jaxconv/addressing.py describes it.
struct Stretch {
  i64 size, start, step, repeats;
};

// Each operand, and then each sink, has C::rank stretches for the axes after the batch, whose sizes are C::sizes. They
// count if it is C::mapped. An operand that is C::copied is for another launch. One that is C::gathered has a value
// for each window, and so has a sink with one of C::picks.
template <class C>
concept SweepConfig = EpilogueConfig<C> && requires {
  typename C::In;
  are<bool>(C::stores, C::mapped[0], C::copied[0], C::gathered[0], C::has_zeros[0], C::pools);
  are<const Pick*>(C::picks);
  are<const Tiles*>(C::tiles);
  are<const Stretch*>(C::stretches);
  are_counts(C::source_buffer, C::rank, C::sizes[0], C::span, C::covers);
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
  JAXCONV_INLINE auto as() const {
    Vector<T, C::vector> values;
    memcpy(&values, &bits, sizeof values);
    return values;
  }
  template <class T>
  JAXCONV_INLINE auto widened() const {
    return convert_all<typename C::Sum, C::vector>(as<T>().at);
  }
};

// Whether an operand is the same for all rows of an instance.
template <class C, int k>
constexpr bool is_kept = C::operands[k].varies <= (C::examples > 1 ? Varies::channel : Varies::example_channel);

struct Mapped {
  i64 offset;
  bool exists;
};

// Where an operand or a sink that has a map holds a channel of one of an instance's pixels.
template <class C, int k, class Index>
JAXCONV_INLINE Mapped mapped(i64 instance, Index row, int channel) {
  Mapped found{0, true};
  i64 pitch = 1;
  unroll_down<C::rank>([&](auto a) {
    constexpr Stretch own = C::stretches[k * C::rank + a];
    constexpr Index size = C::sizes[a], repeats = own.repeats;
    const i64 place = own.start + i64(a == C::rank - 1 ? channel : row % size / repeats) * own.step;
    if constexpr (own.start < 0 || (size - 1) / repeats >= own.size) found.exists &= u64(place) < own.size;
    found.offset += place * pitch, pitch *= own.size;
    if constexpr (a < C::rank - 1) row /= size;
  });
  return {found.offset + (instance * C::examples + row) * pitch, found.exists};
}

// The product of one member of C::tiles, for all of an instance's examples.
template <class C>
constexpr i64 in_all(int Tiles::* member) {
  i64 count = C::examples;
  for (const Tiles& each : C::tiles) count *= each.*member;
  return count;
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
  constexpr i64 pixels = C::result_elements / C::channels;
  constexpr i64 rows = in_all<C>(&Tiles::cells), windows = in_all<C>(&Tiles::count);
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
      const auto cell = [&](int i) {
        return Cell<C>(band * block_rows + slot + row + i * C::slots, row + i * C::slots < own_rows);
      };
      // The j-th of the thread's pixels.
      const auto spot = [&](auto j) { return cell(j / C::span).template pixel<j % C::span>(); };
      const auto run = [&](auto j) {
        const i64 offset =
            C::pools ? i64(spot(j).row) * C::channels + channel : start + i64(j) * C::slots * C::channels;
        return Run<i64>{offset, spot(j).exists, channel, true};
      };
      const auto of_window = [&](auto window) { return (instance * windows + window.row) * C::channels + channel; };
      const auto operands = [&](auto k) {
        return arguments.buffer<typename Finish::template Loaded<k>>(Constant<C::operands[k].buffer>());
      };
      Packed<C> packed[C::depth * C::span][C::operand_count + 1];
      [[maybe_unused]] Packed<C> pooled[C::depth][C::covers][C::operand_count + 1];
      [[maybe_unused]] typename C::Sum of_pixel[C::depth * C::span][C::operand_count + 1];
      unroll<C::depth * C::span>([&](auto j) {
        [[maybe_unused]] constexpr bool is_first = decltype(j)() % C::span == 0;
        const i64 offset = instance * C::result_elements + run(j).offset;
        packed[j][x].load(arguments.buffer<typename C::In>(C::source_buffer) + offset, run(j).exists);
        unroll<C::operand_count>([&](auto k) {
          if constexpr (C::copied[k]) {
          } else if constexpr (C::gathered[k]) {
            unroll<is_first ? C::covers : 0>([&](auto back) {
              const auto window = cell(j / C::span).template window<back>();
              pooled[j / C::span][back][k].template load<false>(operands(k) + of_window(window), window.exists);
            });
          } else if constexpr (C::mapped[k]) {
            packed[j][k].template load<false>(operands(k) + mapped<C, k>(instance, spot(j).row, channel).offset,
                                              run(j).exists);
          } else if constexpr (C::operands[k].varies == Varies::all) {
            packed[j][k].load(operands(k) + offset, run(j).exists);
          } else if constexpr (Finish::template lacks_channels<k>) {
            const auto* from = operands(k) + epilogue.template pixel_index<k>(spot(j).row);
            of_pixel[j][k] = Finish::template widened<1>(from, run(j).exists).at[0];
          }
        });
      });
      [[maybe_unused]] Extremes<C, C::vector> extremes[C::sink_count];
      unroll<C::depth * C::span>([&](auto j) {
        constexpr int tap = decltype(j)() % C::span;
        const auto operand = [&](auto k) {
          using Loaded = typename Finish::template Loaded<k>;
          if constexpr (is_kept<C, k> || C::copied[k] || (C::gathered[k] && is_same<Loaded, i8>)) {
            return kept[k];
          } else if constexpr (C::gathered[k]) {
            Vector<typename C::Sum, C::vector> total = {};
            unroll<C::covers>([&](auto back) {
              if constexpr (Cell<C>::holds(back, tap)) {
                const auto values = pooled[j / C::span][back][k].template widened<Loaded>();
                const auto choices = pooled[j / C::span][back][k + 1].template as<i8>();
#pragma unroll
                for (int i = 0; i < C::vector; ++i) total.at[i] += choices.at[i] == spot(j).code ? values.at[i] : 0;
              }
            });
            return total;
          } else if constexpr (C::operands[k].varies == Varies::all) {
            return packed[j][k].template widened<Loaded>();
          } else if constexpr (Finish::template lacks_channels<k>) {
            Vector<typename C::Sum, C::vector> same;
            for (auto& each : same.at) each = of_pixel[j][k];
            return same;
          } else {
            return epilogue.template load<k, C::vector>(run(j));
          }
        };
        const bool is_own = spot(j).exists && !spot(j).is_repeated;
        typename Finish::template Values<C::vector> values;
        Finish::template evaluate<C::vector>(packed[j][x].template widened<typename C::In>().at, operand, values);
        for_sinks<C, Action::store>([&](auto s) {
          using Stored = typename Finish::template Stored<s>;
          [[maybe_unused]] Stored* const to = arguments.buffer<Stored>(Constant<C::sinks[s].buffer>());
          if constexpr (C::picks[s] != Pick::none) {
            if constexpr (Cell<C>::holds(0, tap)) extremes[s].template add<s, tap>(values[s], spot(j));
            if constexpr (tap == C::span - 1) {
              const auto window = cell(j / C::span).template window<0>();
              ptx::store_global(to + of_window(window), extremes[s].template result<Stored>(), window.exists);
            }
          } else if constexpr (!Cell<C>::is_own(tap)) {
          } else if constexpr (C::sinks[s].per_pixel) {
            ptx::store_global(to + instance * pixels + spot(j).row, convert_all<Stored, 1>(values[s]),
                              is_own && lane == 0);
          } else if constexpr (C::mapped[x + s]) {
            const Mapped place = mapped<C, x + s>(instance, spot(j).row, channel);
            ptx::store_global(to + place.offset, convert_all<Stored, C::vector>(values[s]), is_own && place.exists);
          } else {
            epilogue.template store<s, C::vector>(values[s], Run<i64>{run(j).offset, is_own, channel, true});
          }
        });
        if constexpr (Cell<C>::is_own(tap)) reductions.add([&](auto&& take) { take(values, is_own); });
      });
    }
    if constexpr (C::partials > 0) {
      reductions.template publish<C::lanes, C::slots>(arguments, instance, band * C::channels + channel,
                                                      has_channel ? C::vector : 0, lane, slot);
    }
  }
}

}  // namespace jaxconv
