// What every family does with its finished sums: it gives runs of them to the generated C::Expression, with the
// operands that go with them, and gets a run for each sink. jaxconv/epilogue.py describes those records.
//
// The result of an instance is C::result_elements values: C::examples examples of pixels of C::channels channels. If
// the config `merges_pixels`, the kernel's own channels are those of several such pixels. C::siblings instances in a
// row share the filter, and the operands and results that have no axis of examples.
#pragma once

#include "common/arguments.cuh"
#include "common/convert.cuh"
#include "common/ptx/math.cuh"
#include "common/ptx/memory.cuh"

#define JAXCONV_EACH _Pragma("unroll") for (int i = 0; i < count; ++i)

namespace jaxconv {

enum class Varies { nothing, channel, example_channel, pixel, all, border };
enum class Action { store, sum, moments };

// A border is added to the sums. Of every `period` pixels in a row, it lacks the `gap` that follow the first `kept`.
struct BoundOperand {
  Type type;
  Varies varies;
  int buffer;
  i64 period, kept, gap;
};

struct BoundSink {
  Action action;
  Type type;
  bool per_example;
  int buffer;
  i64 partials_offset;
};

// common/reductions.cuh describes the partial results. A kernel with C::splits above 1 only stores its partial sums.
template <class C>
concept EpilogueConfig = requires {
  typename C::Sum;
  typename C::Expression;
  are<const BoundOperand*>(C::operands);
  are<const BoundSink*>(C::sinks);
  are<bool>(C::is_plain, C::merges_pixels);
  are_counts(C::operand_count, C::sink_count, C::splits, C::siblings, C::examples, C::result_elements, C::channels);
  are_counts(C::partials, C::partials_bytes, C::split_bytes);
};

template <class C>
JAXCONV_INLINE int instance_count(const Arguments& arguments) {
  return arguments.instances * C::siblings;
}

// Functions of jaxconv/operations.py that CUDA lacks.
template <class Sum>
JAXCONV_INLINE Sum logistic(Sum x) {
  return ptx::reciprocal(1 + ptx::power_of_two(x * Sum(-1.4426950408889634)));
}
JAXCONV_INLINE double from_bits(u64 bits) {
  double value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// A run of neighbouring values in an instance's result. Its channel may exist where its pixel does not. A run that is
// not within one pixel's channels goes on with those of the next.
template <class Index>
struct Run {
  Index offset;
  bool exists;
  int channel;
  bool channel_exists;
};

template <class C>
struct Epilogue {
  using Sum = typename C::Sum;
  template <int k>
  using Loaded = Named<C::operands[k].type>;
  template <int s>
  using Stored = Named<C::sinks[s].type>;
  template <int count>
  using Values = Sum[C::sink_count][count];

  template <int s>
  static constexpr Action action = C::sinks[s].action;
  template <int k>
  static constexpr bool is_border = C::operands[k].varies == Varies::border;

  const Arguments& arguments;
  i64 instance;
  int split = 0;

  // Where a store's values go: to its result or, if the sum is split, to this split's place in the workspace.
  template <int s = 0>
  JAXCONV_INLINE Stored<s>* result() const {
    return arguments.buffer<Stored<s>>(Constant<C::sinks[s].buffer>()) +
           (instance * C::splits + split) * C::result_elements;
  }

  template <int k>
  JAXCONV_INLINE const Loaded<k>* border() const {
    constexpr BoundOperand operand = C::operands[k];
    constexpr i64 elements = C::result_elements / operand.period * (operand.period - operand.gap);
    return arguments.buffer<const Loaded<k>>(operand.buffer) + instance * elements;
  }

  static constexpr auto no_pixel = [] {
    if constexpr (C::result_elements / C::channels >> 31) {
      return ~u64();
    } else {
      return ~u32();
    }
  }();

  // The index among a border's pixels of the one that has this element, if any. Leaving out the channel lets the
  // compiler find it once for them all.
  template <int k, class Index>
  static JAXCONV_INLINE auto border_pixel(Index offset, int channel) {
    constexpr BoundOperand operand = C::operands[k];
    using Pixel = decltype(+no_pixel);
    constexpr Pixel period = operand.period, kept = operand.kept, gap = operand.gap;
    const Pixel pixel = (offset - channel) / C::channels, place = pixel % period;
    const auto is_past = [](Pixel a, Pixel b) { return a >= b; };  // NVRTC 12 warns of a comparison with a constant 0.
    return place - kept < gap ? no_pixel : pixel - (pixel / period + is_past(place, kept)) * gap;
  }

  template <int k, int count, class Index>
  JAXCONV_INLINE Vector<Sum, count> load(const Run<Index>& run) const {
    constexpr BoundOperand operand = C::operands[k];
    constexpr Index example_elements = C::result_elements / C::examples;
    const auto* start = arguments.buffer<const Loaded<k>>(operand.buffer);
    if constexpr (operand.varies == Varies::all) {
      return widened<count>(start + instance * C::result_elements + run.offset, run.exists);
    } else {
      constexpr int piece = C::channels % count == 0 ? count : 1;
      Vector<Sum, count> values;
#pragma unroll
      for (u32 first = 0; first < count; first += piece) {
        const u32 channel = C::merges_pixels || piece < count ? (run.channel + first) % C::channels : run.channel;
        const Index offset = run.offset + first;
        const i64 owner = u32(instance) / C::siblings;
        // The address of a channel's value leaves out the pixel, so that the compiler loads it once for them all.
        constexpr bool by_pixel =
            operand.varies == Varies::pixel || (operand.varies == Varies::example_channel && C::examples > 1);
        constexpr int loaded = operand.varies == Varies::nothing || operand.varies == Varies::pixel ? 1 : piece;
        // Loads with predicates are not merged, so a channel that does not exist takes the value of the first.
        const u32 existing = run.channel_exists ? channel : 0;
        i64 index = owner;
        if constexpr (operand.varies == Varies::channel) index = owner * C::channels + existing;
        if constexpr (operand.varies == Varies::example_channel) {
          index = (instance * C::examples + (by_pixel ? offset / example_elements : 0)) * C::channels + existing;
        }
        if constexpr (operand.varies == Varies::pixel) {
          index = instance * (C::result_elements / C::channels) + offset / C::channels;
        }
        bool exists = !by_pixel || run.exists;
        if constexpr (operand.varies == Varies::border) {
          const auto pixel = border_pixel<k>(offset, channel);
          start = border<k>(), index = i64(pixel) * C::channels + channel, exists = run.exists && pixel != no_pixel;
        }
        const auto some = widened<loaded>(start + index, exists);
#pragma unroll
        for (int i = 0; i < piece; ++i) values.at[first + i] = some.at[i % loaded];
      }
      return values;
    }
  }

  // operand(k) gives the run of the k-th operand.
  template <int count, class Operand>
  static JAXCONV_INLINE void evaluate(const Sum* sums, Operand&& operand, Values<count>& values) {
    Sum totals[count];
    JAXCONV_EACH totals[i] = sums[i];
    unroll<C::operand_count>([&](auto k) {
      if constexpr (is_border<k>) {
        const auto border = operand(k);
        JAXCONV_EACH totals[i] += border.at[i];
      }
    });
    express<count>(totals, operand, values);
  }

  // The same for sums to which the borders have been added.
  template <int count, class Operand>
  static JAXCONV_INLINE void express(const Sum* sums, Operand&& operand, Values<count>& values) {
    Vector<Sum, count> operands[C::operand_count + 1];
    unroll<C::operand_count>([&](auto k) {
      if constexpr (!is_border<k>) operands[k] = operand(k);
    });
    C::Expression::template evaluate<count>(sums, operands, values);
  }

  template <int s, int count, class Index>
  JAXCONV_INLINE void store(const Sum* values, const Run<Index>& run) const {
    ptx::store_global(result<s>() + run.offset, convert_all<Stored<s>, count>(values), run.exists);
  }

  // All but the reductions, for a kernel that loads and stores a run at a time.
  template <int count, class Index>
  JAXCONV_INLINE void finish(const Sum* sums, const Run<Index>& run, Values<count>& values) const {
    evaluate<count>(sums, [&](auto k) { return load<k, count>(run); }, values);
    unroll<C::sink_count>([&](auto s) {
      if constexpr (action<s> == Action::store) store<s, count>(values[s], run);
    });
  }

  template <int count, class T>
  static JAXCONV_INLINE Vector<Sum, count> widened(const T* from, bool exists) {
    return convert_all<Sum, count>(ptx::load_global<Vector<T, count>>(from, exists).at);
  }
};

}  // namespace jaxconv
