// What epilogues and prologues share: the operands of a record, and the functions that its generated C::Expression
// calls. jaxconv/epilogue.py describes those records.
//
// A record works on C::result_elements values of an instance: C::examples examples of pixels of C::channels channels.
// If the config `merges_pixels`, the kernel's own channels are those of several such pixels. C::siblings instances in a
// row share the filter, and the operands and results that have no axis of examples.
#pragma once

#include "common/arguments.cuh"
#include "common/convert.cuh"
#include "common/ptx/math.cuh"
#include "common/ptx/memory.cuh"

#define JAXCONV_EACH _Pragma("unroll") for (int i = 0; i < count; ++i)

namespace jaxconv {

enum class Varies { nothing, channel, example_channel, position, pixel, all, border };

// A border is added to the sums. Of every `period` pixels in a row, it lacks the `gap` that follow the first `kept`.
struct BoundOperand {
  Type type;
  Varies varies;
  int buffer;
  i64 period, kept, gap;
};

template <class C>
concept RecordConfig = requires {
  typename C::Sum;
  typename C::Expression;
  are<const BoundOperand*>(C::operands);
  are<bool>(C::merges_pixels);
  are_counts(C::operand_count, C::siblings, C::examples, C::result_elements, C::channels);
};

// Functions of jaxconv/operations.py that CUDA lacks.
template <class Sum>
JAXCONV_INLINE Sum logistic(Sum x) {
  return ptx::reciprocal(1 + ptx::power_of_two(x * Sum(-1.4426950408889634)));
}
// For 16-bit results: their relative error is under 2^-14. The polynomial is a fit of the logarithm of the rest.
template <class Sum>
JAXCONV_INLINE Sum rough_exp(Sum x) {
  return ptx::power_of_two(x * Sum(1.4426950408889634));
}
template <class Sum>
JAXCONV_INLINE Sum rough_erfc(Sum x) {
  const Sum t = ptx::reciprocal(1 + fabs(x) / 2);
  const Sum rest =
      ((((Sum(0.33007295) * t + Sum(-1.023139)) * t + Sum(0.68453713)) * t + Sum(0.36709332)) * t + Sum(1.4686796)) *
          t +
      Sum(-1.827233);
  const Sum tail = t * ptx::power_of_two(rest - x * x * Sum(1.4426950408889634));
  return x < 0 ? 2 - tail : tail;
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

// Loads runs of a record's operands.
template <class C>
struct RecordOperands {
  using Sum = typename C::Sum;
  template <int k>
  using Loaded = Named<C::operands[k].type>;

  template <int k>
  static constexpr bool lacks_channels =
      C::operands[k].varies == Varies::position || C::operands[k].varies == Varies::pixel;
  template <int k>
  static constexpr bool by_pixel = C::operands[k].varies == Varies::all || lacks_channels<k> ||
                                   (C::operands[k].varies == Varies::example_channel && C::examples > 1);

  const Arguments& arguments;
  i64 instance;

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

  // Where an operand that lacks channels has one of the instance's pixels.
  template <int k, class Index>
  JAXCONV_INLINE i64 pixel_index(Index pixel) const {
    constexpr Index pixels = C::result_elements / C::channels, positions = pixels / C::examples;
    return C::operands[k].varies == Varies::pixel ? instance * pixels + pixel
                                                  : i64(u32(instance) / C::siblings) * positions + pixel % positions;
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
        constexpr int loaded = operand.varies == Varies::nothing || lacks_channels<k> ? 1 : piece;
        // Loads with predicates are not merged, so a channel that does not exist takes the value of the first.
        const u32 existing = run.channel_exists ? channel : 0;
        i64 index = owner;
        if constexpr (operand.varies == Varies::channel) index = owner * C::channels + existing;
        if constexpr (operand.varies == Varies::example_channel) {
          index = (instance * C::examples + (by_pixel<k> ? offset / example_elements : 0)) * C::channels + existing;
        }
        if constexpr (lacks_channels<k>) index = pixel_index<k>(offset / C::channels);
        bool exists = !by_pixel<k> || run.exists;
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

  template <int count, class T>
  static JAXCONV_INLINE Vector<Sum, count> widened(const T* from, bool exists) {
    return convert_all<Sum, count>(ptx::load_global<Vector<T, count>>(from, exists).at);
  }
};

}  // namespace jaxconv
