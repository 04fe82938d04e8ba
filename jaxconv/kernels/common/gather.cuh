// The operands of the implicit GEMM as matrices that threads gather element by element, and the registers that carry
// one tile of them towards shared memory. jaxconv/kernels/geometry.py has the GEMM of each pass.
#pragma once

#include "common/geometry.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/threads.cuh"

namespace jaxconv {

// What a row, a column or a depth index adds to the place of an element. An element is the sum of two such lines.
template <class C>
struct Line {
  typename C::Index offset;
  bool exists;
  u32 at[C::rank];  // Source coordinates. Negative ones wrap, so one comparison finds both kinds of padding.
};

// The lines of one phase. Offsets are within one group of one instance.
template <class C>
struct Lines {
  using Index = typename C::Index;
  static constexpr Index source_pitch = Index(C::groups) * C::source_channels;
  static constexpr Index target_pitch = Index(C::groups) * C::columns;
  static constexpr bool backward = C::pass == Pass::backward_data;
  static constexpr Index filter_pitch = backward ? source_pitch : target_pitch;
  static constexpr Index tap_pitch = filter_pitch * (backward ? C::columns : C::source_channels);

  Window<C> window;

  JAXCONV_INLINE Index tap_channels() const { return Index(window.taps()) * C::source_channels; }

  JAXCONV_INLINE Line<C> source_position(Index position) const {
    Line<C> line{0, position < C::positions, {}};
    Index pitch = source_pitch;
    unroll_down<C::rank>([&](auto a) {
      constexpr Walk walk = C::walks[a];
      line.at[a] = take_digit(position, walk.positions) * walk.step;
      line.offset += Index(line.at[a]) * pitch;
      pitch *= walk.source;
    });
    line.offset += position * pitch;
    return line;
  }

  JAXCONV_INLINE Line<C> source_tap(Index index) const {
    const bool exists = index < tap_channels();
    Line<C> line{take_digit(index, C::source_channels), exists, {}};
    Index pitch = source_pitch;
    unroll_down<C::rank>([&](auto a) {
      constexpr Walk walk = C::walks[a];
      const int at = window.axes[a].start + take_digit(index, greater(window.axes[a].taps, 1)) * walk.tap_distance;
      line.at[a] = at;
      line.offset += at * pitch;
      pitch *= walk.source;
    });
    return line;
  }

  JAXCONV_INLINE Line<C> filter_tap(Index index) const {
    const bool exists = index < tap_channels();
    Line<C> line{take_digit(index, C::source_channels) * (backward ? 1 : filter_pitch), exists, {}};
    Index pitch = tap_pitch;
    unroll_down<C::rank>([&](auto a) {
      constexpr Walk walk = C::walks[a];
      const Phase& phase = window.axes[a];
      line.offset += (phase.first_tap + take_digit(index, greater(phase.taps, 1)) * walk.tap_step) * pitch;
      pitch *= walk.taps;
    });
    return line;
  }

  JAXCONV_INLINE Line<C> target_position(Index position) const {
    return {position * target_pitch, position < C::positions, {}};
  }

  // The first operand is the source. The second is the filter or, for the weight gradient, y.
  static constexpr bool weight = C::pass == Pass::backward_weight;
  JAXCONV_INLINE Line<C> row(Index i) const { return weight ? source_tap(i) : source_position(i); }
  JAXCONV_INLINE Line<C> first_depth(Index i) const { return weight ? source_position(i) : source_tap(i); }
  JAXCONV_INLINE Line<C> second_depth(Index i) const { return weight ? target_position(i) : filter_tap(i); }
  JAXCONV_INLINE Line<C> column(Index i) const { return {i * (backward ? filter_pitch : 1), i < C::columns, {}}; }
};

// One thread's share of a tile of `breadth` x C::tile_depth elements, in vectors along the contiguous dimension.
template <class C, int breadth, bool depth_contiguous, int vector, bool padded>
struct Gather {
  using Piece = Vector<typename C::In, vector>;
  static constexpr int across = (depth_contiguous ? C::tile_depth : breadth) / vector;
  static constexpr int total = breadth * C::tile_depth / vector, count = ceil_div(total, C::threads);

  Line<C> lines[count];
  Piece pieces[count];

  // Calls body(i, place along the breadth, place along the depth) for each of this thread's pieces.
  template <class Body>
  static JAXCONV_INLINE void each(Body&& body) {
    const int thread = ptx::thread_index();
    static_assert(C::threads % across == 0);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int inner = thread % across * vector, outer = thread / across + i * (C::threads / across);
      if (total % C::threads == 0 || thread + i * C::threads < total) {
        body(i, depth_contiguous ? outer : inner, depth_contiguous ? inner : outer);
      }
    }
  }

  template <class LineOf>
  JAXCONV_INLINE explicit Gather(LineOf&& line_of) : lines{} {
    each([&](int i, int place, int) { lines[i] = line_of(place); });
  }

  // Elements that do not exist, or lie in the padding, are zero.
  template <class DepthOf>
  JAXCONV_INLINE void fetch(const typename C::In* tensor, DepthOf&& depth_of) {
    each([&](int i, int, int place) {
      const Line<C> depth = depth_of(place);
      bool exists = lines[i].exists && depth.exists;
      if constexpr (padded) {
        unroll<C::rank>([&](auto a) { exists &= lines[i].at[a] + depth.at[a] < u32(Constant<C::walks[a].source>()); });
      }
      pieces[i] = exists ? ptx::load_global<Piece>(tensor + (lines[i].offset + depth.offset)) : Piece{};
    });
  }
};

}  // namespace jaxconv
