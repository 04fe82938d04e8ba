// How a pass walks the spatial axes. jaxconv/kernels/geometry.py fills in `Walk` and describes its fields.
#pragma once

#include "common/types.cuh"

namespace jaxconv {

enum class Pass { forward, backward_data, backward_weight };

// The taps that reach one phase of an axis. With its j-th tap, position i reads the source at
// i * step + start + j * tap_distance and the filter at first_tap + j * tap_step. Its target is i * phases + offset.
struct Phase {
  int taps, first_tap, start, offset;
};

struct Walk {
  int source, target, positions, phases, step, taps, tap_step, tap_distance;
  int stride, dilation, low, inverse;

  constexpr Phase forward_phase() const { return {taps, 0, -low, 0}; }

  // Tap r carries y[o] to x[h] when h + low = o * stride + r * dilation. Those r lie `period` apart, and are taken from
  // the last down, so that the source is read upwards.
  constexpr Phase backward_phase(int offset) const {
    const int period = -tap_step, divisor = stride / period, shifted = offset + low;
    const int first = int(i64(shifted / divisor % period + period) * inverse % period);
    if (shifted % divisor != 0 || first >= taps) return {0, 0, 0, offset};
    const int count = (taps - 1 - first) / period + 1, last = first + (count - 1) * period;
    return {count, last, int((i64(shifted) - last * dilation) / stride), offset};
  }
};

template <class C>
concept GemmConfig = requires {
  typename C::In;
  are<Pass>(C::kind);
  are<const Walk*>(C::walks);
  are_counts(C::rank, C::batch, C::groups, C::source_channels, C::columns, C::positions);
};

// One phase of each axis.
template <class C>
struct Window {
  static constexpr int count = [] {
    int product = 1;
    for (const Walk& walk : C::walks) product *= walk.phases;
    return product;
  }();

  static constexpr bool is_dense = [] {
    bool dense = count == 1;
    for (const Walk& walk : C::walks) dense &= walk.positions == walk.target;
    return dense;
  }();

  Phase axes[C::rank];

  JAXCONV_INLINE explicit Window(u32 index) {
    unroll_down<C::rank>([&](auto a) {
      constexpr Walk walk = C::walks[a];
      axes[a] =
          C::kind == Pass::backward_data ? walk.backward_phase(take_digit(index, walk.phases)) : walk.forward_phase();
    });
  }

  JAXCONV_INLINE int taps() const {
    int product = 1;
    unroll<C::rank>([&](auto a) { product *= axes[a].taps; });
    return product;
  }

  // The pixel of the target that a flat position of this phase stands for, or -1 if it lies outside.
  template <class Index>
  JAXCONV_INLINE Index target_pixel(Index position) const {
    bool inside = position < C::positions;
    if constexpr (is_dense) return inside ? position : -1;
    Index pixel = 0, pitch = 1;
    unroll_down<C::rank>([&](auto a) {
      constexpr Walk walk = C::walks[a];
      const int at = take_digit(position, walk.positions) * walk.phases + axes[a].offset;
      if constexpr (i64(walk.positions) * walk.phases > walk.target) inside &= at < walk.target;
      pixel += at * pitch;
      pitch *= walk.target;
    });
    return inside ? pixel + position * pitch : -1;
  }
};

// The part of a sum of `count` steps that falls to one of `splits` blocks.
template <class Index>
struct Share {
  Index first, end;

  JAXCONV_INLINE Share(Index count, int split, int splits)
      : first(splits == 1 ? 0 : Index(i64(count) * split / splits)),
        end(splits == 1 ? count : Index(i64(count) * (split + 1) / splits)) {}
};

}  // namespace jaxconv
