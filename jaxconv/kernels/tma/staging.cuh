// A consumer's results on their way out: into shared memory a subtile at a time, and from there to the tensor.
//
// Shared memory: a ring of C::staging_buffers and, if the results scatter, a table with the pixel of each row.
#pragma once

#include "tma/consumer.cuh"
#include "tma/subtile.cuh"

namespace jaxconv {

template <class C>
struct Staging {
  static constexpr u32 table_bytes = C::scatters ? round_up(C::warpgroup_rows * 4, 1024) : 0;
  static constexpr u32 bytes = C::staging_buffers * C::staging_bytes + table_bytes;

  const Consumer<C>& consumer;
  u32 buffers, thread = ptx::thread_index() % 128;
  int next_buffer = 0;

  // The next buffer, once it is free.
  template <class T>
  JAXCONV_INLINE Subtile<C, T> acquire() {
    const u32 buffer = buffers + next_buffer * C::staging_bytes;
    next_buffer = next_buffer + 1 == C::staging_buffers ? 0 : next_buffer + 1;
    // Scattered subtiles need no wait: with two buffers, the barrier of the last one followed all reads.
    if constexpr (!C::scatters) {
      if (consumer.leads()) ptx::tma_store_wait<C::staging_buffers - 1>();
      consumer.sync();
    }
    return {buffer};
  }

  // Stores a subtile through TMA. Calls store(address, spot in the subtile) for each box of `box_rows`.
  template <int box_rows, class T, class Store>
  JAXCONV_INLINE void store_boxes(Subtile<C, T> subtile, Store&& store) const {
    ptx::fence_async_proxy();
    consumer.sync();
    if (!consumer.leads()) return;
#pragma unroll
    for (int column = 0; column < C::subtile_columns; column += subtile.panel_columns) {
#pragma unroll
      for (int row = 0; row < C::subtile_rows; row += box_rows)
        store(subtile.address(row, {0, column}), Spot{row, column});
    }
    ptx::tma_store_commit();
  }

  // Stores a subtile 16 bytes a thread, for results whose rows are not evenly spaced. run_at(spot) is its place.
  template <class T, class RunAt>
  JAXCONV_INLINE void scatter(Subtile<C, T> subtile, T* result, RunAt&& run_at) const {
    constexpr int vector = 16 / sizeof(T), across = C::subtile_columns / vector;
    static_assert(C::subtile_rows % (128 / across) == 0);
    const Spot own{int(thread / across), int(thread % across * vector)};
    consumer.sync();
#pragma unroll
    for (int down = 0; down < C::subtile_rows; down += 128 / across) {
      const auto run = run_at(own + Spot{down, 0});
      ptx::store_global(result + run.offset, ptx::load_shared<Vector<u32, 4>>(subtile.address(down, own)), run.exists);
    }
  }

  // pixel_of(row of the tile) is the row of the result, or -1 for none. Returns the table's address for load_settled.
  template <class PixelOf>
  JAXCONV_INLINE u32 write_table(PixelOf&& pixel_of) const {
    static_assert(C::staging_buffers >= 2);
    const u32 table = buffers + C::staging_buffers * C::staging_bytes;
    consumer.sync();  // The last tile's table may still be in use.
#pragma unroll
    for (int down = 0; down < C::warpgroup_rows; down += 128) {
      ptx::store_shared<int>(table + 4 * (down + thread), pixel_of(consumer.first_row + down + thread));
    }
    consumer.sync();
    return ptx::settled(table);
  }
};

}  // namespace jaxconv
