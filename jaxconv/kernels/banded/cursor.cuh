// Where the rows that a block streams lie in the images.
//
// A line is C::line_pixels of one row of the target, a dilation apart. In the source it goes on for the filter's reach.
// A tile is 128 pixels of lines, from any examples, and it moves down the rows, again a dilation at a time. The rows of
// all tiles lie end to end, C::period to a tile, so that the zeros below one tile serve as those above the next.
//
// If C::shares_planes, a tile's lines lie one behind the other in neighbouring planes. The source then has one line for
// each plane that they read, where it otherwise has a whole row for each slice of the filter.
#pragma once

#include "common/geometry.cuh"
#include "common/ptx/threads.cuh"

namespace jaxconv {

// A row of a tile in shared memory. The gaps after each pixel and each 16 pixels keep fragments free of bank conflicts.
struct Pitches {
  int pixel, sixteen, line, bytes;

  constexpr u32 of(u32 line_index, u32 place) const { return line_index * line + place * pixel + place / 16 * sixteen; }
};

// A thread's share of one row after another. It takes `vector` channels of a few pixels.
template <class C, bool is_source, int vector>
struct Cursor {
  static constexpr int lanes = C::block_channels / vector, slots = C::threads / lanes,
                       tile_lines = 128 / C::line_pixels;
  static constexpr int lines = tile_lines + (is_source && C::shares_planes ? C::slices - 1 : 0);
  static constexpr int line_pixels = C::line_pixels + is_source * 8 * (C::bands - 1);
  static constexpr int rounds = ceil_div(lines * line_pixels, slots),
                       slices = is_source && !C::shares_planes ? C::slices : 1;

  static constexpr int extent(int a) { return is_source ? C::walks[a].source : C::walks[a].target; }
  static constexpr int start(int a) { return is_source ? C::start[a] : 0; }
  static constexpr int residues(int a) { return lesser(C::walks[a].dilation, C::walks[a].target); }
  // Source pixels beyond the last window count as padding, so that a NaN there reaches nothing.
  static constexpr int end(int a) {
    return lesser(extent(a), start(a) + C::walks[a].target + is_source * (C::walks[a].taps - 1) * C::walks[a].dilation);
  }

  u32 lane = ptx::thread_index() % lanes, slot = ptx::thread_index() % C::threads / lanes;
  int channel, first_plane, rows_left, tile, row, top;
  int pixels[slices][rounds];  // In the first row of their image, or -1.

  JAXCONV_INLINE Cursor(int first_channel, int first_slice, int first_row, int rows)
      : channel(first_channel + lane * vector),
        first_plane(first_slice * Constant<C::walks[0].dilation>() + Constant<start(0)>()),
        rows_left(rows),
        tile(first_row / C::period),
        row(first_row % C::period) {
    locate();
  }

  JAXCONV_INLINE void advance() {
    --rows_left;
    if (++row == C::period) row = 0, ++tile, locate();
  }

  JAXCONV_INLINE void locate() {
    u32 group = tile;
    top = take_digit(group, Constant<residues(1)>()) + Constant<start(1)>();
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      u32 rest = round * slots + slot;
      const int place = take_digit(rest, line_pixels);
      const int line = rest;
      rest = C::shares_planes ? group : group * lines + line;
      const int position = take_digit(rest, C::lines_across) * C::line_pixels + place;
      const u32 column = position * Constant<C::walks[2].dilation>() + take_digit(rest, Constant<residues(2)>()) +
                         Constant<start(2)>();
      constexpr int together = C::shares_planes ? tile_lines : 1;
      const int front = take_digit(rest, Constant<ceil_div(C::walks[0].target, together)>()) * together +
                        C::shares_planes * line + first_plane;
      const bool exists = rest < C::batch && channel < C::groups && column < u32(Constant<greater(end(2), 0)>());
#pragma unroll
      for (int slice = 0; slice < slices; ++slice) {
        const u32 depth = front + slice * Constant<C::walks[0].dilation>();
        const u32 pixel = (rest * Constant<extent(0)>() + depth) * Constant<extent(1) * extent(2)>() + column;
        pixels[slice][round] = exists && depth < u32(Constant<greater(end(0), 0)>()) ? int(pixel) : -1;
      }
    }
  }

  // Calls body(slice, offset in shared memory, offset in the tensor, exists) for each of the thread's runs.
  // They may be those of a row that is so many `ahead` in the same image.
  template <Pitches pitches, int ahead = 0, class Body>
  JAXCONV_INLINE void for_runs(bool wanted, Body&& body) const {
    const u32 at = top + (row + ahead) * Constant<C::walks[1].dilation>();
    wanted &= rows_left > 0 && at < u32(Constant<greater(end(1), 0)>());
    const i64 row_offset = i64(at) * Constant<extent(2)>() * C::groups + channel;
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const u32 index = round * slots + slot;
      if ((round + 1) * slots > lines * line_pixels && index >= lines * line_pixels) continue;
#pragma unroll
      for (int slice = 0; slice < slices; ++slice) {
        const int pixel = pixels[slice][round];
        body(slice, pitches.of(index / line_pixels, index % line_pixels), i64(pixel) * C::groups + row_offset,
             wanted && pixel >= 0);
      }
    }
  }
};

}  // namespace jaxconv
