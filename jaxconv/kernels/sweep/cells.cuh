// How a sweep that pools finds its pixels. A thread takes a *cell* at a time: those from one window's start to the
// next one's, which are its own, and the further ones of that window. Without windows a cell is a pixel.
#pragma once

#include "common/epilogue.cuh"

namespace jaxconv {

// So many positions at an end of an axis repeat the pixels `start`, `start + step` and so on.
struct Repeats {
  int count, start, step;
};

// jaxconv/addressing.py describes the first six members. There are so many `cells` along the axis, and a thread takes
// `span` pixels of each. `covers` windows can hold one of those.
struct Tiles {
  int count, taps, stride, low;
  Repeats before, after;
  int cells, span, covers;
};

enum class Pick { none, maximum, minimum, argmax, argmin };

// C::tiles has one for each spatial axis. C::span and C::covers are the products of theirs.
template <class C>
struct Cell {
  using Index = decltype(+Epilogue<C>::no_pixel);
  static constexpr int axes = C::rank - 1;

  // One of an instance's pixels or windows. `code` is what a choice says for it, as in jaxconv/ops/pooling.py.
  struct Spot {
    Index row;
    bool exists, is_repeated;
    int code;
  };

  Index example;
  bool exists;
  int at[C::rank];

  JAXCONV_INLINE Cell(Index index, bool exists) : example(index), exists(exists) {
    unroll_down<axes * C::pools>([&](auto a) {
      constexpr Index cells = C::tiles[a].cells;
      at[a] = example % cells, example /= cells;
    });
  }

  // The place along an axis of the index-th of a cell's pixels, or of the windows over them.
  static constexpr int digit(int index, int axis, int Tiles::* base) {
    for (int a = axes - 1; a > axis; --a) index /= C::tiles[a].*base;
    return index % C::tiles[axis].*base;
  }
  static constexpr bool is_own(int pixel) {
    bool found = true;
    for (int a = 0; a < axes; ++a) found &= digit(pixel, a, &Tiles::span) < C::tiles[a].stride;
    return found;
  }
  // Whether the window that lies so far `back` from the cell's own has the pixel.
  static constexpr bool holds(int back, int pixel) {
    bool found = true;
    for (int a = 0; a < axes; ++a) {
      found &= digit(pixel, a, &Tiles::span) + digit(back, a, &Tiles::covers) * C::tiles[a].stride < C::tiles[a].taps;
    }
    return found;
  }

  // Whether the padding has this pixel of any window.
  static constexpr bool may_miss(int pixel) {
    bool found = false;
    for (int a = 0; a < axes; ++a) {
      const int first = digit(pixel, a, &Tiles::span) - C::tiles[a].low;
      found |= first < 0 || first + i64(C::tiles[a].count - 1) * C::tiles[a].stride >= C::sizes[a];
    }
    return found;
  }

  template <int index>
  JAXCONV_INLINE Spot pixel() const {
    Spot spot{example, exists, false, 0};
    unroll<axes * C::pools>([&](auto a) {
      constexpr Tiles own = C::tiles[a];
      constexpr u32 size = C::sizes[a], tap = digit(index, a, &Tiles::span);
      const u32 padded = at[a] * own.stride + tap;
      u32 place = padded - own.low;
      if constexpr (own.before.count + own.after.count > 0) {
        spot.is_repeated |= place >= size;
        place = padded + 1 <= own.low ? own.before.start + padded * own.before.step
                : place >= size       ? own.after.start + (place - size) * own.after.step
                                      : place;
      }
      spot.row = spot.row * size + place, spot.exists &= place < size;
      spot.code = spot.code * own.taps + padded % own.taps;
    });
    return spot;
  }

  template <int back>
  JAXCONV_INLINE Spot window() const {
    Spot spot{example, exists, false, 0};
    unroll<axes>([&](auto a) {
      constexpr u32 count = C::tiles[a].count, steps = digit(back, a, &Tiles::covers);
      const u32 place = at[a] - steps;
      spot.row = spot.row * count + place, spot.exists &= place < count;
    });
    return spot;
  }
};

// What a sink keeps of one window's runs of values, which it must get in order.
template <class C, int count>
struct Extremes {
  using Sum = typename C::Sum;
  Sum best[count];
  int choices[count];

  template <int s, int tap>
  JAXCONV_INLINE void add(const Sum* values, const typename Cell<C>::Spot& pixel) {
    constexpr Pick pick = C::picks[s];
    constexpr bool is_largest = pick == Pick::maximum || pick == Pick::argmax;
    constexpr bool may_miss = Cell<C>::may_miss(tap);
    const Sum outside = C::has_zeros[s] ? 0 : Sum(from_bits((is_largest ? 0xfffull : 0x7ffull) << 52));
    JAXCONV_EACH {
      const Sum value = !may_miss || pixel.exists ? values[i] : outside;
      if constexpr (tap == 0) {
        best[i] = value, choices[i] = pixel.code;
      } else if constexpr (pick == Pick::maximum || pick == Pick::minimum) {
        best[i] = is_largest ? ptx::maximum(best[i], value) : ptx::minimum(best[i], value);
      } else {
        const bool stays = is_largest ? best[i] >= value : best[i] <= value;
        best[i] = stays ? best[i] : value, choices[i] = stays ? choices[i] : pixel.code;
      }
    }
  }

  template <class Stored>
  JAXCONV_INLINE Vector<Stored, count> result() const {
    if constexpr (is_same<Stored, i8>) {
      Vector<i8, count> all;
      JAXCONV_EACH all.at[i] = choices[i];
      return all;
    } else {
      return convert_all<Stored, count>(best);
    }
  }
};

}  // namespace jaxconv
