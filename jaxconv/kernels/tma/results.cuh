// A consumer's results on their way out: through the epilogue, into shared memory, and from there to the tensor.
//
// They leave in patches of patch_rows x patch_columns, through a ring of buffers. A patch is row-major, in swizzled
// panels of patch_row_bytes, as a TMA store takes it.
//
// Shared memory: the buffers and, if the results scatter, a table with the pixel of each row.
#pragma once

#include "common/epilogue.cuh"
#include "common/moments.cuh"
#include "tma/consumer.cuh"

namespace jaxconv {

template <class C>
struct Results {
  using Out = typename C::Out;
  static constexpr int panel_columns = C::patch_row_bytes / sizeof(Out);
  static constexpr u32 panel_bytes = C::patch_rows * C::patch_row_bytes;
  static constexpr u32 patch_bytes = C::patch_rows * C::patch_columns * sizeof(Out);
  static constexpr u32 table_bytes = C::scatters ? round_up(C::group_rows * 4, 1024) : 0;
  static constexpr u32 bytes = C::patch_buffers * patch_bytes + table_bytes;
  // Those of one lane's sums.
  static constexpr int channels = C::group_columns / (C::swapped ? 32 : 4),
                       pixels = C::group_rows / (C::swapped ? 4 : 32);

  Consumer<C>& consumer;
  u32 patches, thread = ptx::thread_index() % 128;
  int next_buffer = 0;
  Moments<C, channels> moments = {};

  // The offset of an element in a patch. `coarse_row` is a multiple of 8, so the swizzle does not see it.
  static JAXCONV_INLINE u32 staged(int coarse_row, int row, int column) {
    const u32 within = u32(column) % panel_columns * sizeof(Out);
    return u32(column) / panel_columns * panel_bytes + coarse_row * C::patch_row_bytes +
           swizzled(row * C::patch_row_bytes + within, C::patch_row_bytes);
  }

  // Writes a warp's 16 x 16 fragment, which starts at (m, n) of the patch.
  JAXCONV_INLINE void stage_fragment(u32 patch, int m_start, int n_start, const float* values) const {
    const int lane = consumer.lane;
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

  // Calls body(values, m, n) for each of the warp's fragments in the patch at (row, column) of the warpgroup's sums.
  template <class Body>
  JAXCONV_INLINE void for_fragments(int row, int column, Body&& body) {
    const int m_start = C::swapped ? column : row, n_start = C::swapped ? row : column;
#pragma unroll
    for (int m = 0; m < (C::swapped ? C::patch_columns : C::patch_rows); m += 64) {
#pragma unroll
      for (int n = 0; n < (C::swapped ? C::patch_rows : C::patch_columns); n += 16) {
        auto& sums = Consumer<C>::promotes ? consumer.totals : consumer.sums;
        body(&sums[(m_start + m) / 64][(n_start + n) / 2], m + 16 * consumer.warp, n);
      }
    }
  }

  // Calls body(row, column) for each patch.
  template <class Body>
  static JAXCONV_INLINE void for_patches(Body&& body) {
    constexpr int down = C::group_rows / C::patch_rows, across = C::group_columns / C::patch_columns;
#pragma unroll
    for (int i = 0; i < down * across; ++i) {
      body((C::swapped ? i % down : i / across) * C::patch_rows,
           (C::swapped ? i / down : i % across) * C::patch_columns);
    }
  }

  // Calls body(values, row, column) for each run of this lane's sums in a patch: pairs, unless `swapped`.
  template <class Body>
  JAXCONV_INLINE void for_runs(int row, int column, Body&& body) {
    for_fragments(row, column, [&](float* values, int m, int n) {
#pragma unroll
      for (int i = 0; i < 8; i += C::swapped ? 1 : 2) {
        const int own_m = m + i / 2 % 2 * 8 + consumer.lane / 4, own_n = n + i / 4 * 8 + consumer.lane % 4 * 2 + i % 2;
        body(values + i, row + (C::swapped ? own_n : own_m), column + (C::swapped ? own_m : own_n));
      }
    });
  }

  // Writes a patch to the next buffer, and returns that.
  JAXCONV_INLINE u32 stage(int row, int column) {
    const u32 patch = patches + next_buffer * patch_bytes;
    next_buffer = next_buffer + 1 == C::patch_buffers ? 0 : next_buffer + 1;
    // Scattered patches need no wait here: with two buffers, the barrier of the last patch followed all reads.
    if constexpr (!C::scatters) {
      if (consumer.leads()) ptx::tma_store_wait<C::patch_buffers - 1>();
      consumer.sync();
    }
    for_fragments(row, column, [&](const float* values, int m, int n) { stage_fragment(patch, m, n, values); });
    if constexpr (!C::scatters) ptx::fence_async_proxy();
    consumer.sync();
    return patch;
  }

  // Stores a patch through TMA. Calls store(address, row, column) for each box of `box_rows`, with its place in the
  // tile.
  template <int box_rows, class Store>
  JAXCONV_INLINE void store_boxes(u32 patch, int patch_row, int patch_column, Store&& store) const {
    if (!consumer.leads()) return;
#pragma unroll
    for (int column = 0; column < C::patch_columns; column += panel_columns) {
#pragma unroll
      for (int row = 0; row < C::patch_rows; row += box_rows) {
        store(patch + staged(row, 0, column), consumer.first_row + patch_row + row,
              consumer.first_column + patch_column + column);
      }
    }
    ptx::tma_store_commit();
  }

  // pixel_of(row of the tile) is the row of the result, or -1 for none.
  template <class PixelOf>
  JAXCONV_INLINE void write_table(PixelOf&& pixel_of) const {
    static_assert(C::patch_buffers >= 2);
    consumer.sync();  // The last tile's table may still be in use.
#pragma unroll
    for (int down = 0; down < C::group_rows; down += 128) {
      ptx::store_shared<int>(table(down + thread), pixel_of(consumer.first_row + down + thread));
    }
  }
  JAXCONV_INLINE u32 table(int row) const { return patches + C::patch_buffers * patch_bytes + 4 * row; }

  // Stores a patch 16 bytes a thread, for results whose rows are not evenly spaced. run_at(row, column) is its place.
  template <class RunAt>
  JAXCONV_INLINE void scatter(u32 patch, int patch_row, int patch_column, Out* result, RunAt&& run_at) const {
    constexpr int vector = 16 / sizeof(Out), across = C::patch_columns / vector;
    const int row = thread / across, column = thread % across * vector;
#pragma unroll
    for (int down = 0; down < C::patch_rows; down += 128 / across) {
      const auto run = run_at(patch_row + down + row, patch_column + column);
      ptx::store_global(result + run.offset, ptx::load_shared<Vector<u32, 4>>(patch + staged(down, row, column)),
                        run.exists);
    }
  }

  // The i-th of the places that this lane's sums have along wgmma's N, or along its M.
  JAXCONV_INLINE int own_place(bool along_n, int i) const {
    return along_n ? i / 2 * 8 + i % 2 + consumer.lane % 4 * 2
                   : i / 2 * 64 + i % 2 * 8 + consumer.warp * 16 + consumer.lane / 4;
  }

  // Unless the results scatter, the warpgroup's first `rows` rows exist.
  JAXCONV_INLINE void gather_moments(int rows) {
    constexpr bool all_exist = C::positions % (C::cluster_rows * C::row_groups * C::group_rows) == 0;
    const int own_row = own_place(C::swapped, 0), own_rows = rows - own_row;
    auto& sums = Consumer<C>::promotes ? consumer.totals : consumer.sums;
    const auto first_pixels = [&](int count) {
      return [&, count](auto&& take) {
#pragma unroll
        for (int i = 0; i < count; ++i) {
          float values[channels];
#pragma unroll
          for (int j = 0; j < channels; ++j) {
            const int m = C::swapped ? j : i, n = C::swapped ? i : j;
            values[j] = Epilogue<C>::template as_stored<2>(&sums[m / 2][n / 2 * 4 + m % 2 * 2]).at[n % 2];
          }
          const int down = C::swapped ? i / 2 * 8 + i % 2 : i / 2 * 64 + i % 2 * 8;
          take(values,
               C::scatters ? ptx::load_shared<int>(table(own_row) + 4 * down) >= 0 : all_exist || down < own_rows);
        }
      };
    };
    moments.add(first_pixels(pixels), first_pixels(C::scatters ? pixels : 1));
  }

  // `record` is that of the tile's first column, and `columns` of them exist. No store may be under way.
  JAXCONV_INLINE void publish_moments(const Arguments& arguments, int instance, i64 record, int columns) const {
    const auto record_of = [&](int j) {
      const int column = consumer.first_column + own_place(!C::swapped, j);
      return column < columns ? record + column : -1;
    };
    moments.template publish<C::swapped ? 32 : 4, C::swapped ? 4 : 32, bytes>(
        arguments, instance, C::swapped ? thread / 4 : thread % 4, C::swapped ? thread % 4 : thread / 4, record_of,
        patches, [&] { consumer.sync(); });
  }
};

}  // namespace jaxconv
