// One consumer warpgroup: its accumulators, the wgmmas that add to them, and their way out through shared memory.
//
// It owns group_rows x group_columns of a tile. One of the two is wgmma's N, and the other is M, in blocks of 64. Rows
// are M unless the tiling is `swapped`.
//
// Results leave in patches of patch_rows x patch_columns, through a ring of buffers. A patch is row-major, in swizzled
// panels of patch_row_bytes, as a TMA store takes it.
#pragma once

#include "common/epilogue.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/threads.cuh"
#include "common/ptx/wgmma.cuh"
#include "tma/slab.cuh"

namespace jaxconv {

template <class C>
struct Consumer {
  using Out = typename C::Out;
  static constexpr int blocks = (C::swapped ? C::group_columns : C::group_rows) / 64;
  static constexpr int n = C::swapped ? C::group_rows : C::group_columns;
  static constexpr int panel_columns = C::patch_row_bytes / sizeof(Out);
  static constexpr u32 panel_bytes = C::patch_rows * C::patch_row_bytes;
  static constexpr u32 patch_bytes = C::patch_rows * C::patch_columns * sizeof(Out);
  static constexpr u32 table_bytes = C::scatters ? round_up(C::group_rows * 4, 1024) : 0;
  static constexpr u32 bytes = C::patch_buffers * patch_bytes + table_bytes;

  // Named barriers: 1 and 2 give the teams their turns, 3 and 4 join a team, and the rest join one warpgroup each.
  static constexpr int turn_barriers = 1, team_barriers = 3, group_barriers = 5;
  static constexpr int team_groups = C::row_groups * C::column_groups;

  // Tensor cores truncate as they add. For exact float32 they add one step only, and ordinary additions do the rest.
  static constexpr bool promotes = C::parts == 3;
  static constexpr int sum_registers = (1 + promotes) * blocks * n / 2;

  int index, warp, lane, team, first_row, first_column, next_buffer = 0;
  u32 patches;
  float sums[blocks][n / 2], totals[blocks][n / 2];

  JAXCONV_INLINE Consumer(int block_warp, u32 staging)
      : index(u32(block_warp) / 4),
        warp(u32(block_warp) % 4),
        lane(ptx::thread_index() % 32),
        team(C::teams > 1 ? index / team_groups : 0),
        first_row(index % C::row_groups * C::group_rows),
        first_column(index / C::row_groups % C::column_groups * C::group_columns),
        patches(staging + index * bytes) {}

  JAXCONV_INLINE void sync() const { ptx::sync_named(group_barriers + index, 128); }
  JAXCONV_INLINE void sync_team() const { ptx::sync_named(team_barriers + team, 128 * team_groups); }
  JAXCONV_INLINE bool leads() const { return warp == 0 && ptx::elect_one(); }

  template <class Body>
  JAXCONV_INLINE void for_sums(Body&& body) {
#pragma unroll
    for (int i = 0; i < blocks * n / 2; ++i) body(sums[i / (n / 2)][i % (n / 2)], totals[i / (n / 2)][i % (n / 2)]);
  }

  // A tile's first wgmma overwrites the sums, so they need zeros only if it may have none.
  JAXCONV_INLINE void begin() {
    if constexpr (promotes || C::may_be_empty) for_sums([](float& sum, float& total) { (promotes ? total : sum) = 0; });
  }
  JAXCONV_INLINE void fence() {
    for_sums([](float& sum, float&) { ptx::pin(sum); });
    ptx::wgmma_fence();
  }
  JAXCONV_INLINE void wait() {
    ptx::wgmma_wait<0>();
    for_sums([](float& sum, float&) { ptx::pin(sum); });
  }
  JAXCONV_INLINE void promote() {
    for_sums([](float& sum, float& total) { total += sum; });
  }

  // Issues the products of the slabs at these addresses.
  JAXCONV_INLINE void multiply(u32 row_address, u32 column_address, bool accumulate) {
    using In = typename C::In;
    constexpr Slab rows = C::row_slab, columns = C::column_slab;
    constexpr Slab a = C::swapped ? columns : rows, b = C::swapped ? rows : columns;
    row_address += rows.breadth_offset(first_row, sizeof(In));
    column_address += columns.breadth_offset(first_column, sizeof(In));
    const u64 a_start = a.descriptor(C::swapped ? column_address : row_address);
    const u64 b_start = b.descriptor(C::swapped ? row_address : column_address);
#pragma unroll
    for (int k = 0; k < C::depth * int(sizeof(In)) / 32; ++k) {
#pragma unroll
      for (int block = 0; block < blocks; ++block) {
        ptx::wgmma<In, n, a.k_major, b.k_major>(
            sums[block], a_start + (a.breadth_offset(64 * block, sizeof(In)) + a.depth_offset(k)) / 16,
            b_start + b.depth_offset(k) / 16, accumulate || k > 0);
      }
    }
  }

  // The offset of an element in a patch. `coarse_row` is a multiple of 8, so the swizzle does not see it.
  static JAXCONV_INLINE u32 staged(int coarse_row, int row, int column) {
    const u32 within = u32(column) % panel_columns * sizeof(Out);
    return u32(column) / panel_columns * panel_bytes + coarse_row * C::patch_row_bytes +
           swizzled(row * C::patch_row_bytes + within, C::patch_row_bytes);
  }

  // Writes a warp's 16 x 16 fragment, which starts at (m, n) of the patch.
  JAXCONV_INLINE void stage_fragment(u32 patch, int m_start, int n_start, const float* values) const {
    if constexpr (sizeof(Out) == 2) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = ptx::pack<Out>(values[2 * i], values[2 * i + 1]);
      const int m = m_start + (lane & 8), n = lane / 16 * 8;
      const u32 offset = C::swapped ? staged(n_start, n + lane % 8, m) : staged(m, lane % 8, n_start + n);
      ptx::store_matrices<C::swapped>(patch + offset, pairs);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int m = m_start + i % 2 * 8, n = n_start + i / 2 * 8;
        if constexpr (C::swapped) {
          ptx::store_shared(patch + staged(n, lane % 4 * 2, m + lane / 4), values[2 * i]);
          ptx::store_shared(patch + staged(n, lane % 4 * 2 + 1, m + lane / 4), values[2 * i + 1]);
        } else {
          ptx::store_shared(patch + staged(m, lane / 4, n + lane % 4 * 2), convert_all<Out, 2>(values + 2 * i));
        }
      }
    }
  }

  // Stages each patch, then calls drain(address, row, column) with its place in the warpgroup's part of the tile.
  template <class Drain>
  JAXCONV_INLINE void for_patches(Drain&& drain) {
    constexpr int patch_m = C::swapped ? C::patch_columns : C::patch_rows;
    constexpr int patch_n = C::swapped ? C::patch_rows : C::patch_columns;
#pragma unroll
    for (int m_start = 0; m_start < 64 * blocks; m_start += patch_m) {
#pragma unroll
      for (int n_start = 0; n_start < n; n_start += patch_n) {
        const u32 patch = patches + next_buffer * patch_bytes;
        next_buffer = next_buffer + 1 == C::patch_buffers ? 0 : next_buffer + 1;
        // Scattered patches need no wait here: with two buffers, the barrier of the last patch followed all reads.
        if constexpr (!C::scatters) {
          if (leads()) ptx::tma_store_wait<C::patch_buffers - 1>();
          sync();
        }
#pragma unroll
        for (int m = 0; m < patch_m; m += 64) {
#pragma unroll
          for (int j = 0; j < patch_n; j += 16) {
            stage_fragment(patch, m + 16 * warp, j, &(promotes ? totals : sums)[(m_start + m) / 64][(n_start + j) / 2]);
          }
        }
        if constexpr (!C::scatters) ptx::fence_async_proxy();
        sync();
        drain(patch, C::swapped ? n_start : m_start, C::swapped ? m_start : n_start);
      }
    }
  }

  // Stores through TMA. Calls store(address, row, column) for each box of `box_rows`, with its place in the tile.
  template <int box_rows, class Store>
  JAXCONV_INLINE void store_boxes(Store&& store) {
    for_patches([&](u32 patch, int patch_row, int patch_column) {
      if (!leads()) return;
#pragma unroll
      for (int column = 0; column < C::patch_columns; column += panel_columns) {
#pragma unroll
        for (int row = 0; row < C::patch_rows; row += box_rows) {
          store(patch + staged(row, 0, column), first_row + patch_row + row, first_column + patch_column + column);
        }
      }
      ptx::tma_store_commit();
    });
  }

  // Stores 16 bytes a thread, for results whose rows are not evenly spaced. pixel_of(row of the tile) is the row of
  // `result`, or -1 for none. `result` starts at the tile's first column, and `columns` of it exist.
  template <class PixelOf>
  JAXCONV_INLINE void scatter(Out* result, int pitch, int columns, PixelOf&& pixel_of) {
    static_assert(C::patch_buffers >= 2);
    constexpr int vector = 16 / sizeof(Out), across = C::patch_columns / vector;
    using Piece = Vector<u32, 4>;
    const u32 thread = ptx::thread_index() % 128;
    const u32 table = patches + C::patch_buffers * patch_bytes;
    sync();  // The last tile's table may still be in use.
#pragma unroll
    for (int down = 0; down < C::group_rows; down += 128) {
      ptx::store_shared<int>(table + 4 * (down + thread), pixel_of(first_row + down + thread));
    }
    for_patches([&](u32 patch, int patch_row, int patch_column) {
      const int row = thread / across, column = thread % across * vector;
      const int tile_column = first_column + patch_column + column;
#pragma unroll
      for (int down = 0; down < C::patch_rows; down += 128 / across) {
        const int pixel = ptx::load_shared<int>(table + 4 * (patch_row + down + row));
        const Piece piece = ptx::load_shared<Piece>(patch + staged(down, row, column));
        ptx::store_global(result + tile_column + i64(pixel) * pitch, piece, pixel >= 0 && tile_column < columns);
      }
    });
  }
};

}  // namespace jaxconv
