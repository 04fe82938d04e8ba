// An implicit GEMM on mma.sync, for all three passes. common/gather.cuh says what the operands are.
//
// A block computes tile_rows x tile_columns sums, and a warp warp_rows x warp_columns of them. cp.async fills a ring of
// stages, and each warp loads the next 32 bytes of depth into registers while it multiplies the last.
//
// If taps share a patch, a step multiplies it once for each. They stand along the depth or, in a weight gradient, along
// the rows.
//
// Shared memory: `stages` times these, and afterwards the staged results.
//   a tile of the first operand, or a patch and 128 bytes of zeros
//   a tile of the second operand, or one of the filter for each shared tap
//   the full-size operands of the prologues
#pragma once

#include "common/accumulate.cuh"
#include "common/gather.cuh"
#include "common/ptx/copy.cuh"
#include "mma/tile.cuh"

namespace jaxconv {

// A warp's copies go through L1 if it `rereads`. A run of results is C::result_vector values.
template <class C>
concept MmaConfig = GatherConfig<C> && OperandsConfig<C> && requires {
  are<bool>(C::rereads, C::promotes, C::in_parts);
  are_counts(C::warp_rows, C::warp_columns, C::stages, C::result_vector, C::threads, C::shared_bytes);
};

template <class C>
struct MmaWarp {
  using Tile = GemmTile<C>;
  using Index = typename C::Index;
  using First = MmaTile<C, typename Tile::Rows, 0>;
  using Second = MmaTile<C, typename Tile::Columns, 1>;
  static constexpr int taps = C::shared_taps, second_tiles = Tile::weight ? 1 : taps;
  static constexpr int tile_slices = C::tile_depth * sizeof(typename C::In) / 32, slices = second_tiles * tile_slices;
  static_assert(tile_slices % 2 == 0);
  static constexpr int down = C::warp_rows / 16, across = C::warp_columns / 16,
                       column_warps = C::tile_columns / C::warp_columns;
  static constexpr u32 second_start = First::bytes + (taps > 1) * 128,
                       further_start = second_start + second_tiles * Second::bytes;
  static constexpr u32 stage_bytes = further_start + First::further_bytes + Second::further_bytes;
  static constexpr u32 staged_pitch = C::tile_columns + 8;
  static_assert(C::stages * stage_bytes <= C::shared_bytes);

  u32 warp = ptx::thread_index() % C::threads / 32, lane = ptx::thread_index() % 32, base = ptx::shared_base();
  u32 row = warp / column_warps * C::warp_rows, column = warp % column_warps * C::warp_columns;
  u32 a[2][down][4], b[2][across][4];
  Accumulator<typename C::In> sums[down][2 * across][4] = {};

  JAXCONV_INLINE First first(const Tile& tile, u32 stage) const {
    return {{tile.arguments, tile.instance, base + stage + further_start}, base + stage};
  }
  JAXCONV_INLINE Second second(const Tile& tile, u32 stage, int tap = 0) const {
    return {{tile.arguments, tile.instance, base + stage + further_start + First::further_bytes},
            base + stage + second_start + tap * Second::bytes};
  }

  // Waits for this thread's copies of a step, and applies the prologues to them.
  JAXCONV_INLINE void land(const Tile& tile, Index step, u32 stage) const {
    ptx::copy_wait<C::stages - 2>();
    if (step >= tile.steps.end) return;
    if constexpr (C::First::has_prologue) tile.fetch_rows(step, first(tile, stage).transformer(tile.first_column == 0));
    if constexpr (C::Second::has_prologue) tile.fetch_columns(step, 0, second(tile, stage).transformer(false));
  }

  JAXCONV_INLINE void load(const Tile& tile, Index step, u32 stage, int slice) {
    const int tap = slice / tile_slices, k = slice % tile_slices;
#pragma unroll
    for (int i = 0; i < down; ++i) {
      if constexpr (taps == 1) {
        First::template load<true>(a[k % 2][i], base + stage, row + 16 * i, k);
      } else if constexpr (Tile::weight) {
        First::load_from_patch(a[k % 2][i], base + stage, row / taps + i / taps * 16, k,
                               [&](u32 at) { return Lines<C>::in_patch(step * C::tile_depth, at, i % taps); });
      } else {
        First::load_from_patch(a[k % 2][i], base + stage, row + 16 * i, k,
                               [&](u32 at) { return Lines<C>::in_patch(tile.first_row, at, tap); });
      }
    }
#pragma unroll
    for (int j = 0; j < across; ++j) {
      Second::template load<false>(b[k % 2][j], second(tile, stage, tap).start, column + 16 * j, k);
    }
  }

  // The order turns back at each row, so that neighbouring instructions always share an operand.
  JAXCONV_INLINE void multiply(int k) {
#pragma unroll
    for (int n = 0; n < 2 * down * across; ++n) {
      const int i = n / (2 * across), j = i % 2 ? 2 * across - 1 - n % (2 * across) : n % (2 * across);
      accumulate_product<C>(sums[i][j], a[k % 2][i], b[k % 2][j / 2][j % 2 * 2], b[k % 2][j / 2][j % 2 * 2 + 1]);
    }
  }

  // No warp is spare to load the epilogue's full-size operands ahead, but L2 can hold them by then.
  JAXCONV_INLINE void prefetch_operands([[maybe_unused]] const Tile& tile) const {
    unroll<C::operand_count>([&](auto k) {
      if constexpr (C::operands[k].varies == Varies::all) {
        using T = Named<C::operands[k].type>;
        constexpr u32 line = 128 / sizeof(T), lines = ceil_div<u32>(C::tile_columns, line);
        const T* start = tile.arguments.template buffer<const T>(Constant<C::operands[k].buffer>());
#pragma unroll 1
        for (u32 i = 32 * warp + lane; i < C::tile_rows * lines; i += C::threads) {
          const auto run = tile.run(i / lines, i % lines * line);
          ptx::prefetch_global(start + tile.instance * C::result_elements + run.offset, run.exists);
        }
      }
    });
  }

  JAXCONV_INLINE void accumulate(const Tile& tile) {
#pragma unroll 1
    for (int ahead = 0; ahead < C::stages - 1; ++ahead) {
      tile.fetch_rows(tile.steps.first + ahead, first(tile, ahead * stage_bytes).copier());
#pragma unroll
      for (int tap = 0; tap < second_tiles; ++tap) {
        tile.fetch_columns(tile.steps.first + ahead, tap, second(tile, ahead * stage_bytes, tap).copier());
      }
      ptx::copy_commit();
    }
    if (taps > 1 && warp == 0) {
      for (int i = 0; i < C::stages; ++i) ptx::store_shared(base + i * stage_bytes + First::bytes + 4 * lane, 0u);
    }
    prefetch_operands(tile);
    u32 stage = 0, free_stage = (C::stages - 1) * stage_bytes;
    land(tile, tile.steps.first, stage);
    ptx::sync_block();
    load(tile, tile.steps.first, stage, 0);
#pragma unroll 1
    for (auto step = tile.steps.first; step < tile.steps.end; ++step) {
#pragma unroll
      for (int k = 0; k < slices; ++k) {
        // The last slice is in registers, so this barrier both publishes the next stage and frees the present one.
        if (k == slices - 1) {
          ptx::copy_commit();
          free_stage = stage;
          stage = stage == (C::stages - 1) * stage_bytes ? 0 : stage + stage_bytes;
          land(tile, step + 1, stage);
          ptx::sync_block();
        }
        load(tile, step + (k == slices - 1), stage, (k + 1) % slices);
        if (k == 0) tile.fetch_rows(step + C::stages - 1, first(tile, free_stage).copier());
        if (const int tap = k - tile_slices / 4; tap >= 0 && tap < second_tiles) {
          tile.fetch_columns(step + C::stages - 1, tap, second(tile, free_stage, tap).copier());
        }
        multiply(k);
      }
    }
    ptx::copy_wait<0>();
    ptx::sync_block();
  }

  template <class T>
  JAXCONV_INLINE u32 staged(u32 row, u32 column) const {
    return base + (row * staged_pitch + column) * u32(sizeof(T));
  }

  // Stages the upper or the lower 8 of every 16 rows. Each 16 are `spacing` rows further down, from `start` on.
  template <class T>
  JAXCONV_INLINE void stage_half(int half, u32 start, u32 spacing) const {
#pragma unroll
    for (int i = 0; i < down * 2 * across; ++i) {
      const u32 own_row = start + (row / 16 + i / (2 * across)) * spacing + lane / 4;
      ptx::store_shared(staged<T>(own_row, column + i % (2 * across) * 8 + lane % 4 * 2),
                        convert_all<T, 2>(sums[i / (2 * across)][i % (2 * across)] + 2 * half));
    }
  }

  JAXCONV_INLINE void store(const GemmTile<C>& tile) const {
    using Out = typename Epilogue<C>::template Stored<0>;
    static_assert(C::tile_rows * staged_pitch * sizeof(Out) <= C::shared_bytes);
    stage_half<Out>(0, 0, 16), stage_half<Out>(1, 8, 16);
    ptx::sync_block();
    constexpr u32 vectors = C::tile_columns / C::result_vector;
    Out* result = tile.epilogue().result();
#pragma unroll 4
    for (u32 piece = 32 * warp + lane; piece < C::tile_rows * vectors; piece += C::threads) {
      const u32 i = piece / vectors, j = piece % vectors * C::result_vector;
      const auto run = tile.run(i, j);
      ptx::store_global(result + run.offset, ptx::load_shared<Vector<Out, C::result_vector>>(staged<Out>(i, j)),
                        run.exists);
    }
    ptx::sync_block();
  }

  // The epilogue gets runs of channels, so that it loads and stores whole sectors. A thread keeps to one run's columns.
  JAXCONV_INLINE void finish(const GemmTile<C>& tile) const {
    using Sum = typename C::Sum;
    constexpr int count = C::result_vector, rows = C::tile_rows / 2;
    constexpr int lanes = C::tile_columns / count, slots = C::threads / lanes;
    constexpr int batch =
        lesser(ceil_div(rows, slots), C::operand_count + C::sink_count > 6 ? 1 : 16 / greater(count, 2));
    static_assert(rows * staged_pitch * sizeof(Sum) <= C::shared_bytes);
    const u32 own = (32 * warp + lane) % lanes, slot = (32 * warp + lane) / lanes;
    Reductions<C, count> reductions;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      stage_half<Sum>(half, 0, 8);
      ptx::sync_block();
#pragma unroll 1
      for (u32 first = slot < slots ? slot : rows; first < rows; first += batch * slots) {
        typename Epilogue<C>::template Values<count> values[batch];
        bool exists[batch];
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          const u32 at = lesser<u32>(first + i * slots, rows - 1);
          auto run = tile.run(at / 8 * 16 + 8 * half + at % 8, own * count);
          exists[i] = run.exists &= first + i * slots < rows;
          const auto loaded = ptx::load_shared<Vector<Sum, count>>(staged<Sum>(at, own * count));
          tile.epilogue().template finish<count>(loaded.at, run, values[i]);
        }
        reductions.add([&](auto&& take) {
#pragma unroll
          for (int i = 0; i < batch; ++i) take(values[i], exists[i]);
        });
      }
      ptx::sync_block();
    }
    tile.template publish<lanes, slots>(reductions, own * count, own, slot);
  }
};

template <MmaConfig C>
JAXCONV_INLINE void mma(const Arguments& arguments) {
  for_gemm_tiles<C>(arguments, [](const GemmTile<C>& tile) {
    MmaWarp<C> warp;
    warp.accumulate(tile);
    mend<C>(tile.arguments, tile.instance, warp.sums, [&](int i) {
      const int e = take_digit(i, 4), j = take_digit(i, 2 * warp.across);
      return offset_if_any(
          tile.run(warp.row + 16 * i + e / 2 * 8 + warp.lane / 4, warp.column + 8 * j + warp.lane % 4 * 2 + e % 2));
    });
    if constexpr (C::is_plain) {
      warp.store(tile);
    } else {
      warp.finish(tile);
    }
  });
}

}  // namespace jaxconv
