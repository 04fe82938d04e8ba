// The operands of the implicit GEMM as matrices that threads gather piece by piece, for the families without TMA.
// jaxconv/kernels/geometry.py has the GEMM of each pass.
#pragma once

#include "common/arguments.cuh"
#include "common/epilogue.cuh"
#include "common/geometry.cuh"
#include "common/mending.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/threads.cuh"
#include "common/reductions.cuh"

namespace jaxconv {

// A load of each operand takes C::first_vector and C::second_vector elements. The second one's type
// is wider than C::In if it is a wide filter. An instance has C::blocks tiles. The source may be C::pieces arrays,
// which hold the channels between the C::piece_starts. The later ones are the buffers from C::piece_buffer on.
//
// If C::shared_taps is above 1, those are all the taps of the last axis, and they share one patch of the source. The
// source's lines then leave those taps out, and its positions run along whole rows of its own. A patch has
// C::patch_positions of them. The first position of a row reads the source from C::patch_start on.
template <class C>
concept GatherConfig = GemmConfig<C> && EpilogueConfig<C> && MendingConfig<C> && requires {
  typename C::Index;
  typename C::SecondIn;
  are_counts(C::rows, C::first_elements, C::second_elements, C::first_vector, C::second_vector);
  are_counts(C::tile_rows, C::tile_columns, C::tile_depth, C::blocks, C::shared_taps, C::patch_positions);
  are_counts(C::patch_start, C::pieces, C::piece_buffer);
  are<const int*>(C::piece_starts);
};

// What a row, a column or a depth index adds to the place of an element. An element is the sum of two such lines.
template <class C>
struct Line {
  typename C::Index offset;
  bool exists;
  int channel;
  u32 at[C::rank];  // Source coordinates. Negative ones wrap, so one comparison finds both kinds of padding.
};

// The lines of one phase. Offsets are within one group of one instance. Those of a source in pieces count pixels.
template <class C>
struct Lines {
  using Index = typename C::Index;
  static constexpr Index source_pitch = Index(C::groups) * C::source_channels;
  static constexpr Index target_pitch = Index(C::groups) * C::columns;
  // Whether the filter's contiguous axis is the depth. ldmatrix cannot transpose bytes, so an int8 one is swapped.
  static constexpr bool along_depth = C::kind == Pass::backward_data || is_same<typename C::In, i8>;
  static constexpr Index filter_pitch = along_depth ? source_pitch : target_pitch;
  static constexpr Index tap_pitch = filter_pitch * (along_depth ? C::columns : C::source_channels);

  static constexpr Index pixel_pitch = C::pieces > 1 ? 1 : source_pitch;
  static constexpr Walk last = C::walks[C::rank - 1];
  static constexpr bool is_shared(int a) { return C::shared_taps > 1 && a == C::rank - 1; }
  static constexpr Index source_positions =
      C::shared_taps > 1 ? Index(C::positions) / last.positions * last.source : C::positions;

  Window<C> window;

  JAXCONV_INLINE Index tap_channels() const { return Index(window.taps()) / C::shared_taps * C::source_channels; }

  // The source's position at which the patch of those from this one on starts. It may be negative.
  static JAXCONV_INLINE Index patch_start(Index position) {
    if constexpr (C::shared_taps == 1) return position;
    return position + position / last.positions * (last.source - last.positions) + C::patch_start;
  }

  // Where in that patch a shared tap reads for the i-th of those positions. It does not exist in the padding.
  struct Place {
    u32 row;
    bool exists;
  };
  static JAXCONV_INLINE Place in_patch(Index first, u32 i, int shared) {
    u32 lines = u32(first % last.positions) + i;
    const int reach = shared * last.tap_distance, at = take_digit(lines, last.positions) + C::patch_start + reach;
    return {i + lines * (last.source - last.positions) + reach, u32(at) < u32(last.source)};
  }

  JAXCONV_INLINE Line<C> source_position(Index position) const {
    Line<C> line{0, position < source_positions && (C::shared_taps == 1 || position >= 0), 0, {}};
    Index pitch = pixel_pitch;
    unroll_down<C::rank>([&](auto a) {
      constexpr Walk walk = C::walks[a];
      line.at[a] = take_digit(position, is_shared(a) ? walk.source : walk.positions) * walk.step;
      line.offset += Index(line.at[a]) * pitch;
      pitch *= walk.source;
    });
    line.offset += position * pitch;
    return line;
  }

  JAXCONV_INLINE Line<C> source_tap(Index index) const {
    const bool exists = index < tap_channels();
    const int channel = take_digit(index, C::source_channels);
    Line<C> line{C::pieces > 1 ? 0 : channel, exists, channel, {}};
    Index pitch = pixel_pitch;
    unroll_down<C::rank>([&](auto a) {
      constexpr Walk walk = C::walks[a];
      const int at = is_shared(a) ? 0 : window.axes[a].start + take_tap(index, a) * walk.tap_distance;
      line.at[a] = at;
      line.offset += at * pitch;
      pitch *= walk.source;
    });
    return line;
  }

  JAXCONV_INLINE int take_tap(Index& index, int a) const { return take_digit(index, greater(window.axes[a].taps, 1)); }

  // An index of taps and channels, with one of the shared taps put in.
  static JAXCONV_INLINE Index with_tap(Index index, int shared) {
    return index + (index / C::source_channels * (C::shared_taps - 1) + shared) * C::source_channels;
  }

  JAXCONV_INLINE Line<C> filter_tap(Index index, int shared) const {
    const bool exists = index < tap_channels();
    if constexpr (!along_depth) return {with_tap(index, shared) * filter_pitch, exists, 0, {}};
    Line<C> line{take_digit(index, C::source_channels), exists, 0, {}};
    Index pitch = tap_pitch;
    unroll_down<C::rank>([&](auto a) {
      constexpr Walk walk = C::walks[a];
      line.offset += (window.axes[a].first_tap + (is_shared(a) ? shared : take_tap(index, a)) * walk.tap_step) * pitch;
      pitch *= walk.taps;
    });
    return line;
  }

  JAXCONV_INLINE Line<C> target_position(Index position) const {
    return {position * target_pitch, position < C::positions, 0, {}};
  }

  // The first operand is the source. The second is the filter or, for the weight gradient, y.
  static constexpr bool weight = C::kind == Pass::backward_weight;
  JAXCONV_INLINE Line<C> row(Index first, int i) const {
    return weight ? source_tap(first / C::shared_taps + i) : source_position(patch_start(first) + i);
  }
  JAXCONV_INLINE Line<C> first_depth(Index first, int i) const {
    return weight ? source_position(patch_start(first) + i) : source_tap(first + i);
  }
  JAXCONV_INLINE Line<C> second_depth(Index i, int shared) const {
    return weight ? target_position(i) : filter_tap(i, shared);
  }
  JAXCONV_INLINE Line<C> column(Index i) const {
    return {i * (along_depth ? filter_pitch : 1), i < C::columns, int(i), {}};
  }
};

// One thread's share of a tile of `breadth` x `depth` elements, in vectors along the contiguous dimension.
template <class C, class T, int breadth, int depth, bool is_depth_contiguous, int width, bool padded>
struct Gather {
  static constexpr int vector = width, elements = breadth * depth;
  using Element = T;
  using Piece = Vector<T, vector>;
  static constexpr bool depth_contiguous = is_depth_contiguous;
  static constexpr int vectors = (depth_contiguous ? depth : breadth) / vector;
  static constexpr int outers = depth_contiguous ? breadth : depth;
  // Threads lie only 8 across if that keeps them all busy, so that each has few lines to work out.
  static constexpr int across = [] {
    int count = vectors & -vectors;
    while (count > 8 && count * outers > C::threads) count /= 2;
    return count;
  }();
  static constexpr int down = C::threads / across, inner_rounds = vectors / across,
                       outer_rounds = ceil_div(outers, down);
  static constexpr int count = inner_rounds * outer_rounds;
  static_assert(C::threads % across == 0);

  const T* tensor;
  int first_channel;
  Line<C> lines[depth_contiguous ? outer_rounds : inner_rounds];

  // Calls body(index, index in `lines`, place along the breadth, place along the depth) for each of the thread's
  // pieces.
  template <class Body>
  static JAXCONV_INLINE void each(Body&& body) {
    const u32 thread = ptx::thread_index() % C::threads;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int inner_round = i % inner_rounds, outer_round = i / inner_rounds;
      const int inner = (thread % across + inner_round * across) * vector, outer = thread / across + outer_round * down;
      if ((outer_round + 1) * down > outers && outer >= outers) continue;
      depth_contiguous ? body(i, outer_round, outer, inner) : body(i, inner_round, inner, outer);
    }
  }

  template <class LineOf>
  JAXCONV_INLINE Gather(const T* start, int first_channel, LineOf&& line_of)
      : tensor(start + first_channel), first_channel(first_channel), lines{} {
    each([&](int, int line, int place, int) {
      lines[line] = line_of(place);
      // A line that does not exist is moved far into the padding, which saves its flag a register.
      if constexpr (padded)
        lines[line].at[0] = lines[line].exists ? lines[line].at[0] : 1u << 31, lines[line].exists = true;
    });
  }

  // Calls copy(index, place along the breadth, place along the depth, address, run) for each piece. Those that lie
  // in the padding or past an end do not exist.
  template <class DepthOf, class Copy>
  JAXCONV_INLINE void fetch(DepthOf&& depth_of, Copy&& copy) const {
    each([&](int i, int line, int place, int depth_place) {
      const Line<C> other = depth_of(depth_place);
      bool exists = lines[line].exists && other.exists;
      if constexpr (padded) {
        unroll<greater(1, C::rank - (C::shared_taps > 1))>(
            [&](auto a) { exists &= lines[line].at[a] + other.at[a] < u32(Constant<C::walks[a].source>()); });
      }
      // Without padding, the lines' offsets differ by constants, which the second form lets the compiler see.
      const auto offset = lines[line].offset;
      const Line<C>& inner = depth_contiguous ? other : lines[line];
      const Run<typename C::Index> run{first_channel + other.offset + offset, exists, first_channel + inner.channel,
                                       padded || inner.exists};
      copy(i, place, depth_place, padded ? tensor + (other.offset + offset) : tensor + other.offset + offset, run);
    });
  }
};

// One block's tile of the GEMM: its steps, where its operands come from, and where its sums go.
template <class C>
struct GemmTile {
  using Index = typename C::Index;
  using In = typename C::In;
  static constexpr bool weight = Lines<C>::weight, along_depth = Lines<C>::along_depth;
  using Rows = Gather<C, In, weight ? C::tile_rows / C::shared_taps : C::patch_positions,
                      weight ? C::patch_positions : C::tile_depth, !weight, C::first_vector, true>;
  using Columns = Gather<C, typename C::SecondIn, C::tile_columns, C::tile_depth, along_depth, C::second_vector, false>;
  static constexpr i64 row_tiles = ceil_div<i64>(C::rows, C::tile_rows);

  const Arguments& arguments;
  u64 work;  // The members that follow take its digits in turn.
  Index first_column = take_digit(work, ceil_div(C::columns, C::tile_columns)) * C::tile_columns;
  Index group = take_digit(work, C::groups);
  int phase = take_digit(work, Window<C>::count);
  Lines<C> lines{Window<C>(phase)};
  Index first_row = Index(work % row_tiles) * C::tile_rows;
  int split = work / row_tiles % C::splits;
  i64 instance = work / row_tiles / C::splits;

  Share<Index> steps{ceil_div<Index>(weight ? Index(C::positions) : lines.tap_channels(), C::tile_depth), split,
                     C::splits};
  Rows rows{arguments.buffer<const In>(Arguments::first) + instance * C::first_elements,
            int(group * C::source_channels), [&](int i) { return lines.row(first_row, i); }};
  Columns columns{
      arguments.buffer<const typename C::SecondIn>(Arguments::second) + instance / C::siblings * C::second_elements,
      int(group * (along_depth ? C::source_channels : C::columns)),
      [&](int i) { return lines.column(first_column + i); }};

  // Nothing exists in a step past the last.
  JAXCONV_INLINE Line<C> within(Index step, Line<C> line) const { return line.exists &= step < steps.end, line; }

  template <class Copy>
  JAXCONV_INLINE void fetch_rows(Index step, Copy&& copy) const {
    rows.fetch([&](int i) { return within(step, lines.first_depth(step * C::tile_depth, i)); },
               [&](int i, int place, int depth, const In* from, const Run<Index>& run) {
                 copy(i, place, depth, C::pieces > 1 ? in_piece(run) : from, run);
               });
  }
  template <class Copy>
  JAXCONV_INLINE void fetch_columns(Index step, int shared_tap, Copy&& copy) const {
    columns.fetch([&](int i) { return within(step, lines.second_depth(step * C::tile_depth + i, shared_tap)); }, copy);
  }

  JAXCONV_INLINE const In* in_piece(const Run<Index>& run) const {
    const In* start = nullptr;
    Index width = 0;
    unroll<C::pieces>([&](auto p) {
      constexpr int first = C::piece_starts[p], count = C::piece_starts[p + 1] - first;
      const In* own = arguments.buffer<const In>(p ? C::piece_buffer + p - 1 : Arguments::first);
      if (p == 0 || run.channel >= first) {
        start = own + instance * (C::first_elements / C::source_channels * count) - first, width = count;
      }
    });
    return start + run.channel + run.offset * width;
  }

  // Where a weight gradient's taps share a patch, they take turns along the tile's rows, with 16 rows each.
  JAXCONV_INLINE Index filter_row(int tile_row) const {
    if constexpr (C::shared_taps == 1) return first_row + tile_row < C::rows ? first_row + tile_row : -1;
    const Index index = first_row / C::shared_taps + tile_row / (16 * C::shared_taps) * 16 + tile_row % 16;
    return index < C::rows / C::shared_taps ? lines.with_tap(index, tile_row / 16 % C::shared_taps) : -1;
  }

  JAXCONV_INLINE Epilogue<C> epilogue() const { return {arguments, instance, split}; }

  // The run of the result that starts at this place in the tile.
  JAXCONV_INLINE Run<Index> run(int tile_row, int tile_column) const {
    const Index column = first_column + tile_column;
    const Index row = weight ? filter_row(tile_row) : lines.window.target_pixel(first_row + tile_row);
    const Index channel = group * C::columns + column;
    return {row * lines.target_pitch + channel, row >= 0 && column < C::columns, int(channel), column < C::columns};
  }

  // Each tile gives one partial result for each of its columns.
  template <int lanes, int slots, int width>
  JAXCONV_INLINE void publish(const Reductions<C, width>& reductions, int tile_column, int lane, int slot) const {
    if constexpr (C::partials > 0) {
      const Index column = first_column + tile_column;
      const i64 partial = i64(first_row / C::tile_rows) * Window<C>::count + phase;
      reductions.template publish<lanes, slots>(
          arguments, instance, (partial * C::groups + group) * C::columns + column, C::columns - column, lane, slot);
      ptx::sync_block();
    }
  }
};

// Calls body(tile) for each of this block's tiles. There is only one, unless the grid would be too large.
template <class C, class Body>
JAXCONV_INLINE void for_gemm_tiles(const Arguments& arguments, Body&& body) {
  for (u64 work = ptx::block_index(); work < u64(C::blocks) * instance_count<C>(arguments);
       work += ptx::block_count()) {
    body(GemmTile<C>{arguments, work});
  }
}

}  // namespace jaxconv
