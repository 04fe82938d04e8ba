// Keeps a NaN or an Inf out of the results whose sums do not hold it.
//
// To fill tensor cores, kernels and rewrites multiply zeros that are not in the mathematical sum, and zero times NaN or
// Inf is NaN. So a kernel with such zeros computes each sum that came out as NaN again, by a plain loop over its own
// terms, before the epilogue sees it. A loop ends as soon as its sum is NaN.
#pragma once

#include "common/geometry.cuh"
#include "common/prologue.cuh"

namespace jaxconv {

// If C::Mending `is_needed`, it is a GemmConfig and an OperandsConfig. jaxconv/kernels/mending.py describes the rest.
template <class C>
concept MendingConfig = requires { are<bool>(C::Mending::is_needed); };

// The i-th of some registers.
template <class T, int count>
JAXCONV_INLINE T picked(const T (&values)[count], int i) {
  T value = values[0];
#pragma unroll
  for (int j = 1; j < count; ++j) value = i == j ? values[j] : value;
  return value;
}

template <class M>
struct PlainSum {
  using Sum = typename M::Sum;
  using Index = typename M::Index;
  static constexpr int last = M::rank - 1, channels = M::source_channels;
  static constexpr Index source_pitch = Index(M::groups) * channels, target_pitch = Index(M::groups) * M::columns;

  const Arguments& arguments;
  i64 instance;

  // Adds term(i, whether i < count) for each i. The loads of a `batch` are under way together.
  template <Index count, int batch, class Term>
  static JAXCONV_INLINE Sum total(Term&& term) {
    Named<(count > 1024 || sizeof(Sum) == 8) ? Type::f64 : Type::f32> sum = 0;
#pragma unroll 1
    for (Index first = 0; first < count && sum == sum; first += batch) {
      Sum some = 0;
#pragma unroll
      for (int i = 0; i < lesser<Index>(batch, count); ++i) some += term(first + i, first + i < count);
      sum += some;
    }
    return Sum(sum);
  }

  template <int index>
  JAXCONV_INLINE Sum load(Index offset, int channel, bool exists) const {
    const Operand<M, index> operand{arguments, index ? instance / M::siblings : instance};
    return convert_all<Sum, 1>(operand.template load<1>(Run<Index>{offset, exists, channel, true}).at).at[0];
  }

  // A rewrite's own zeros in an operand are +0, and those that it was given are -0.
  static JAXCONV_INLINE bool is_filler(Sum value) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof value);
    return bits == 0;
  }
  static JAXCONV_INLINE Sum product(Sum first, Sum second) {
    return (M::first_has_filler && is_filler(first)) || (M::second_has_filler && is_filler(second)) ? 0
                                                                                                    : first * second;
  }

  static constexpr int most_taps(int a) { return ceil_div(M::walks[a].taps, greater(-M::walks[a].tap_step, 1)); }

  // One element of the forward or the backward-data pass.
  JAXCONV_INLINE Sum of_image(Index offset) const {
    const int column = take_digit(offset, M::columns), group = take_digit(offset, M::groups);
    Phase phases[M::rank];
    unroll_down<M::rank>([&](auto a) {
      constexpr Walk walk = M::walks[a];
      const int at = take_digit(offset, walk.target);
      phases[a] = M::kind == Pass::forward ? walk.forward_phase() : walk.backward_phase(at % walk.stride);
      phases[a].start += M::kind == Pass::forward ? at * walk.step : at / walk.stride;
    });
    // Takes the j-th tap along one more axis. Returns whether that meets a pixel.
    const auto step = [&](auto a, int j, Index& pixel, Index& tap) {
      constexpr Walk walk = M::walks[a];
      const int at = phases[a].start + j * walk.tap_distance;
      pixel = pixel * walk.source + at, tap = tap * walk.taps + phases[a].first_tap + j * walk.tap_step;
      return j < phases[a].taps && u32(at) < u32(walk.source);
    };
    constexpr Index rows = M::rank == 1 ? 1 : M::rank == 2 ? most_taps(0) : most_taps(0) * most_taps(last / 2);
    return total<rows, 1>([&](Index row, bool has_row) {
      Index row_pixel = offset, row_tap = 0;
      unroll<last>([&](auto a) { has_row &= step(a, take_digit(row, Constant<most_taps(a)>()), row_pixel, row_tap); });
      if (!has_row) return Sum(0);
      return total<Index(most_taps(last)) * channels, 8>([&](Index i, bool exists) {
        const int channel = take_digit(i, channels), own = group * channels + channel;
        Index pixel = row_pixel, tap = row_tap;
        exists &= step(Constant<last>(), i, pixel, tap);
        const Index in_filter = M::filter_is_k_major
                                    ? (tap * M::columns + column) * source_pitch + own
                                    : (tap * channels + channel) * target_pitch + group * M::columns + column;
        return product(load<0>(pixel * source_pitch + own, own, exists), load<1>(in_filter, 0, exists));
      });
    });
  }

  // Whether a channel of x or of y has a non-finite stray: a pixel that the tap pairs with none of the other image.
  // `starts` has the pixel of x that the tap pairs with the first of y.
  template <int index>
  JAXCONV_INLINE bool has_stray(const int (&starts)[M::rank], int channel) const {
    bool found = false;
    unroll<M::rank>([&](auto a) {
      constexpr Walk walk = M::walks[a];
      constexpr int most = index ? M::target_strays[a] : M::source_strays[a];
      if constexpr (most > 0) {
        const int low = index ? ceil_div(-starts[a], walk.step) : starts[a];
        const int high = index ? ceil_div(walk.source - starts[a], walk.step) : low + (walk.target - 1) * walk.step + 1;
        const int before = greater(low, 0), paired = greater(high - before, 0);
        constexpr Index pitch = index ? target_pitch : source_pitch;
        constexpr Index lines = Operand<M, index>::P::result_elements / pitch / (index ? walk.target : walk.source);
        const auto zero_times_stray = [&](Index i, bool exists) {
          Index pixel = 0, pixels = 1;
          unroll_down<M::rank>([&](auto b) {
            constexpr int size = index ? M::walks[b].target : M::walks[b].source;
            int at = take_digit(i, b == a ? most : size);
            if (b == a) at += at < before ? 0 : paired, exists &= at < size;
            pixel += at * pixels, pixels *= size;
          });
          return 0 * load<index>((pixel + i * pixels) * pitch + channel, channel, exists);
        };
        found = found || total<lines * most, 8>(zero_times_stray) != 0;
      }
    });
    return found;
  }

  // One element of the weight gradient. Its sum is long, but without filler only a stray can have spoilt it. Those are
  // few, so they are searched first.
  JAXCONV_INLINE Sum of_filter(Index offset) const {
    const int feature = take_digit(offset, target_pitch);
    const int channel = feature / M::columns * channels + take_digit(offset, channels);
    int starts[M::rank];
    unroll_down<M::rank>([&](auto a) {
      constexpr Walk walk = M::walks[a];
      starts[a] = take_digit(offset, walk.taps) * walk.tap_distance - walk.low;
    });
    if constexpr (!M::first_has_filler && !M::second_has_filler) {
      if (!has_stray<0>(starts, channel) && !has_stray<1>(starts, feature)) return Sum(from_bits(~0ull));  // NaN.
    }
    return total<M::positions, 8>([&](Index position, bool exists) {
      Index rest = position, pixel = 0, pixels = 1;
      unroll_down<M::rank>([&](auto a) {
        constexpr Walk walk = M::walks[a];
        const int at = take_digit(rest, walk.target) * walk.step + starts[a];
        exists &= u32(at) < u32(walk.source);
        pixel += at * pixels, pixels *= walk.source;
      });
      return product(load<0>((pixel + rest * pixels) * source_pitch + channel, channel, exists),
                     load<1>(position * target_pitch + feature, feature, exists));
    });
  }
};

// `array` has a thread's finished sums, with any number of axes. offset_of(i) is where the i-th of them lies in the
// instance's result, or -1 if nowhere.
template <class C, class Array, class OffsetOf>
JAXCONV_INLINE void mend([[maybe_unused]] const Arguments& arguments, [[maybe_unused]] i64 instance,
                         [[maybe_unused]] Array& array, [[maybe_unused]] OffsetOf&& offset_of) {
  using M = typename C::Mending;
  if constexpr (M::is_needed) {
    using Sum = typename M::Sum;
    constexpr int bytes = sizeof(Array), count = bytes / sizeof(Sum);
    Sum* const sums = reinterpret_cast<Sum*>(&array);
    bool has_nan = false;
#pragma unroll
    for (int i = 0; i < count; ++i) has_nan |= sums[i] != sums[i];
    if (!has_nan) [[likely]]
      return;

    // Registers cannot be indexed, so the loop reads a mask and writes by selection.
    u32 spoilt[ceil_div(count, 32)] = {};
#pragma unroll
    for (int i = 0; i < count; ++i) spoilt[i / 32] |= u32(sums[i] != sums[i]) << i % 32;
    const PlainSum<M> plain{arguments, instance};
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      if (!(picked(spoilt, i / 32) >> i % 32 & 1)) continue;
      const i64 offset = offset_of(i);
      if (offset < 0) continue;
      Sum sum;
      if constexpr (M::kind == Pass::backward_weight) {
        sum = plain.of_filter(offset);
      } else {
        sum = plain.of_image(offset);
      }
      if (sum != sum) continue;
#pragma unroll
      for (int j = 0; j < count; ++j) sums[j] = i == j ? sum : sums[j];
    }
  }
}

template <class Index>
JAXCONV_INLINE i64 offset_if_any(const Run<Index>& run) {
  return run.exists ? i64(run.offset) : -1;
}

}  // namespace jaxconv
