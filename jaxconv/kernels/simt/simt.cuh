// An implicit GEMM on FMAs, for all three passes and any shape. common/gather.cuh says what the operands are.
//
// A block computes tile_rows x tile_columns sums, and a thread thread_rows x thread_columns of them, in strips of up to
// four. While one step is multiplied, the next one is on its way through registers.
//
// Shared memory, in the type of the sums, twice over:
//   first  [tile_depth][tile_rows + 4]
//   second [tile_depth][tile_columns + 4]
#pragma once

#include "common/gather.cuh"
#include "common/prologue.cuh"

namespace jaxconv {

template <class C>
concept SimtConfig = GatherConfig<C> && OperandsConfig<C> && requires {
  are_counts(C::thread_rows, C::thread_columns, C::result_vector, C::threads, C::shared_bytes);
};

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

  template <class Gather>
  static JAXCONV_INLINE void write(u32 tile, const typename Gather::Piece (&pieces)[Gather::count]) {
    constexpr int vector = sizeof(pieces[0]) / sizeof(typename C::In);
    constexpr int run = Gather::depth_contiguous ? 1 : lesser(vector, 4);
    Gather::each([&](int i, int, int place, int depth) {
#pragma unroll
      for (int e = 0; e < vector; e += run) {
        ptx::store_shared(Gather::depth_contiguous ? address(tile, place, depth + e) : address(tile, place + e, depth),
                          convert_all<Sum, run>(pieces[i].at + e));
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
JAXCONV_INLINE void simt_tile(const GemmTile<C>& tile) {
  using Sum = typename C::Sum;
  using Rows = typename GemmTile<C>::Rows;
  using Columns = typename GemmTile<C>::Columns;
  using First = SimtTile<C, C::tile_rows, C::thread_rows>;
  using Second = SimtTile<C, C::tile_columns, C::thread_columns>;
  constexpr u32 stage_bytes = First::bytes + Second::bytes;
  static_assert(2 * stage_bytes <= C::shared_bytes && First::threads * Second::threads == C::threads);

  typename Rows::Piece rows[Rows::count] = {};
  typename Columns::Piece columns[Columns::count] = {};
  const auto load_into = [&]<class Piece>(Piece* pieces, auto index) {
    const Operand<C, decltype(index){}> operand{tile.arguments, tile.instance};
    return [=](int i, int, int, const typename C::In* from, const auto& run) {
      pieces[i] = operand.template load<sizeof(Piece) / sizeof(*from)>(from, run.exists);
    };
  };

  const int thread_row = ptx::thread_index() / Second::threads, thread_column = ptx::thread_index() % Second::threads;
  Sum sums[C::thread_rows][C::thread_columns] = {};
  // Round `step` fetches that step, multiplies the one before, and then writes. One barrier a round is enough, because
  // the stage that it writes was last read a round earlier.
#pragma unroll 1
  for (auto step = tile.steps.first; step <= tile.steps.end; ++step) {
    if (step < tile.steps.end) {
      tile.fetch_rows(step, load_into(rows, Constant<0>()));
      tile.fetch_columns(step, 0, load_into(columns, Constant<1>()));
    }
    if (step > tile.steps.first) {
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
    if (step < tile.steps.end) {
      const u32 stage = ptx::shared_base() + (step & 1) * stage_bytes;
      First::template write<Rows>(stage, rows);
      Second::template write<Columns>(stage + First::bytes, columns);
    }
    ptx::sync_block();
  }

  mend<C>(tile.arguments, tile.instance, sums, [&](int i) {
    const int j = take_digit(i, C::thread_columns);
    return offset_if_any(tile.run(First::place(thread_row, i), Second::place(thread_column, j)));
  });
#pragma unroll
  for (int j = 0; j < C::thread_columns; j += C::result_vector) {
    const auto run = [&](int i) { return tile.run(First::place(thread_row, i), Second::place(thread_column, j)); };
    typename Epilogue<C>::template Values<C::result_vector> values[C::thread_rows];
#pragma unroll
    for (int i = 0; i < C::thread_rows; ++i)
      tile.epilogue().template finish<C::result_vector>(sums[i] + j, run(i), values[i]);
    Reductions<C, C::result_vector> reductions;
    reductions.add([&](auto&& take) {
#pragma unroll
      for (int i = 0; i < C::thread_rows; ++i) take(values[i], run(i).exists);
    });
    tile.template publish<Second::threads, First::threads>(reductions, Second::place(thread_column, j), thread_column,
                                                           thread_row);
  }
}

template <SimtConfig C>
JAXCONV_INLINE void simt(const Arguments& arguments) {
  for_gemm_tiles<C>(arguments, [](const GemmTile<C>& tile) { simt_tile(tile); });
}

}  // namespace jaxconv
