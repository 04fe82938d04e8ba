// An implicit GEMM on FMAs, for all three passes and any shape. common/gather.cuh says what the operands are.
//
// A block computes tile_rows x tile_columns sums, and a thread thread_rows x thread_columns of them, in strips of up to
// four. While one step is multiplied, the next one is on its way through registers.
//
// Shared memory, in the type of the sums, twice over:
//   first  [tile_depth][tile_rows + 4]
//   second [tile_depth][tile_columns + 4]
#pragma once

#include "common/arguments.cuh"
#include "common/epilogue.cuh"
#include "common/gather.cuh"

namespace jaxconv {

// One operand's tile in shared memory, and the strips of it that this thread multiplies.
template <class C, int breadth, int per_thread>
struct SimtTile {
  using Sum = typename C::Sum;
  static constexpr int strip = lesser(per_thread, 4), threads = breadth / per_thread, pitch = breadth + 4;
  static constexpr u32 bytes = round_up<u32>(C::tile_depth * pitch * sizeof(Sum), 16);

  static JAXCONV_INLINE int place(int thread, int i) { return (i / strip * threads + thread) * strip + i % strip; }
  static JAXCONV_INLINE u32 address(u32 tile, int place, int depth) {
    return tile + (depth * pitch + place) * sizeof(Sum);
  }

  template <bool depth_contiguous, int vector, bool padded>
  static JAXCONV_INLINE void write(u32 tile, const Gather<C, breadth, depth_contiguous, vector, padded>& gather) {
    constexpr int run = depth_contiguous ? 1 : lesser(vector, 4);
    gather.each([&](int i, int place, int depth) {
#pragma unroll
      for (int e = 0; e < vector; e += run) {
        ptx::store_shared(depth_contiguous ? address(tile, place, depth + e) : address(tile, place + e, depth),
                          convert_all<Sum, run>(gather.pieces[i].at + e));
      }
    });
  }

  static JAXCONV_INLINE void read(u32 tile, int thread, int depth, Sum (&values)[per_thread]) {
#pragma unroll
    for (int i = 0; i < per_thread; i += strip) {
      const auto loaded = ptx::load_shared<Vector<Sum, strip>>(address(tile, place(thread, i), depth));
#pragma unroll
      for (int e = 0; e < strip; ++e) values[i + e] = loaded.at[e];
    }
  }
};

template <class C>
JAXCONV_INLINE void simt_tile(const Arguments& arguments, u64 work) {
  using Index = typename C::Index;
  using In = typename C::In;
  using Sum = typename C::Sum;
  using First = SimtTile<C, C::tile_rows, C::thread_rows>;
  using Second = SimtTile<C, C::tile_columns, C::thread_columns>;
  constexpr bool weight = C::pass == Pass::backward_weight, backward = C::pass == Pass::backward_data;
  constexpr u32 stage_bytes = First::bytes + Second::bytes;
  static_assert(2 * stage_bytes <= C::shared_bytes && First::threads * Second::threads == C::threads);

  const Index first_column = take_digit(work, ceil_div(C::columns, C::tile_columns)) * C::tile_columns;
  const int group = take_digit(work, C::groups);
  const Lines<C> lines{Window<C>(take_digit(work, Window<C>::count))};
  constexpr i64 row_tiles = ceil_div<i64>(C::rows, C::tile_rows);
  const Index first_row = Index(work % row_tiles) * C::tile_rows;
  work /= row_tiles;
  const int split = take_digit(work, C::splits);
  const i64 instance = work;

  const In* first = static_cast<const In*>(arguments.buffers[Arguments::first]) + instance * C::first_elements +
                    Index(group) * C::source_channels;
  const In* second = static_cast<const In*>(arguments.buffers[Arguments::second]) + instance * C::second_elements +
                     Index(group) * (backward ? C::source_channels : C::columns);
  Gather<C, C::tile_rows, !weight, C::first_vector, true> rows([&](int i) { return lines.row(first_row + i); });
  Gather<C, C::tile_columns, backward, C::second_vector, false> columns(
      [&](int i) { return lines.column(first_column + i); });
  const auto fetch = [&](Index step) {
    rows.fetch(first, [&](int i) { return lines.first_depth(step * C::tile_depth + i); });
    columns.fetch(second, [&](int i) { return lines.second_depth(step * C::tile_depth + i); });
  };

  const int thread_row = ptx::thread_index() / Second::threads, thread_column = ptx::thread_index() % Second::threads;
  const Index depth = weight ? Index(C::positions) : lines.tap_channels();
  const Share<Index> steps(ceil_div<Index>(depth, C::tile_depth), split, C::splits);
  Sum sums[C::thread_rows][C::thread_columns] = {};
  // Round `step` fetches that step, multiplies the one before, and then writes. One barrier a round is enough, because
  // the stage that it writes was last read a round earlier.
#pragma unroll 1
  for (Index step = steps.first; step <= steps.end; ++step) {
    if (step < steps.end) fetch(step);
    if (step > steps.first) {
      const u32 stage = ptx::shared_base() + (~step & 1) * stage_bytes;
#pragma unroll
      for (int k = 0; k < C::tile_depth; ++k) {
        Sum a[C::thread_rows], b[C::thread_columns];
        First::read(stage, thread_row, k, a);
        Second::read(stage + First::bytes, thread_column, k, b);
#pragma unroll
        for (int i = 0; i < C::thread_rows; ++i) {
#pragma unroll
          for (int j = 0; j < C::thread_columns; ++j) sums[i][j] += a[i] * b[j];
        }
      }
    }
    if (step < steps.end) {
      const u32 stage = ptx::shared_base() + (step & 1) * stage_bytes;
      First::write(stage, rows);
      Second::write(stage + First::bytes, columns);
    }
    ptx::sync_block();
  }

  using Out = typename C::Out;
  Out* result = static_cast<Out*>(arguments.buffers[C::splits > 1 ? Arguments::workspace : Arguments::result]) +
                (instance * C::splits + split) * C::result_elements + Index(group) * C::columns;
#pragma unroll
  for (int i = 0; i < C::thread_rows; ++i) {
    Index row = first_row + First::place(thread_row, i);
    row = weight ? (row < C::rows ? row : -1) : lines.window.target_pixel(row);
#pragma unroll
    for (int j = 0; j < C::thread_columns; j += C::result_vector) {
      const Index column = first_column + Second::place(thread_column, j);
      ptx::store_global(result + (row * lines.target_pitch + column), convert_all<Out, C::result_vector>(sums[i] + j),
                        row >= 0 && column < C::columns);
    }
  }
}

template <class C>
JAXCONV_INLINE void simt(const Arguments& arguments) {
  for (i64 work = ptx::block_index(); work < i64(C::blocks) * arguments.instances; work += ptx::block_count()) {
    simt_tile<C>(arguments, work);
  }
}

}  // namespace jaxconv
