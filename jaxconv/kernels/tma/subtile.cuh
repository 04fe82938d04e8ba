// A warpgroup's sums meet the tensors in subtiles of C::subtile_rows x C::subtile_columns.
//
// In shared memory a subtile is row-major, in swizzled panels of up to 128 bytes a row, as TMA takes it. In registers
// it is fragments of 16 x 16. A lane has 8 values of each: i / 2 % 2 counts along wgmma's M, and i % 2 and i / 4 along
// N.
#pragma once

#include "common/convert.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/mma.cuh"
#include "common/ptx/wgmma.cuh"

namespace jaxconv {

// A row and a column of the tile, of a warpgroup's share of it, or of a subtile.
struct Spot {
  int row, column;

  constexpr Spot operator+(Spot other) const { return {row + other.row, column + other.column}; }
};

template <class C>
struct Subtiles {
  static constexpr int down = C::warpgroup_rows / C::subtile_rows, across = C::warpgroup_columns / C::subtile_columns;
  static constexpr int count = down * across;

  // They go along wgmma's N first.
  static constexpr Spot start(u32 i) {
    return {int(C::swapped ? i % down : i / across) * C::subtile_rows,
            int(C::swapped ? i / down : i % across) * C::subtile_columns};
  }

  static constexpr Spot spot(int m, int n) { return C::swapped ? Spot{n, m} : Spot{m, n}; }

  // Where a lane's i-th value is in its fragment.
  static constexpr Spot own(u32 lane, int i) {
    return spot(i / 2 % 2 * 8 + lane / 4, i / 4 * 8 + lane % 4 * 2 + i % 2);
  }
};

template <class C, class T>
struct Subtile {
  static constexpr u32 row_bytes = lesser<u32>(C::subtile_columns * sizeof(T), 128);
  static constexpr int panel_columns = row_bytes / sizeof(T);
  static constexpr u32 bytes = C::subtile_rows * C::subtile_columns * sizeof(T);
  static constexpr int run = C::swapped ? 1 : 2;  // A lane's values that are neighbours in memory.

  u32 start;

  // `coarse_row` is a multiple of 8, so the swizzle does not see it.
  JAXCONV_INLINE u32 address(int coarse_row, Spot spot) const {
    const u32 within = u32(spot.column) % panel_columns * sizeof(T);
    return start + (u32(spot.column) / panel_columns * C::subtile_rows + coarse_row) * row_bytes +
           swizzled(spot.row * row_bytes + within, row_bytes);
  }

  // The row of a fragment's four matrices that this lane names.
  JAXCONV_INLINE u32 matrix_row(Spot fragment, int lane) const {
    const Spot matrix = Subtiles<C>::spot(lane & 8, lane / 16 * 8);
    return address(fragment.row, {matrix.row + lane % 8, fragment.column + matrix.column});
  }

  JAXCONV_INLINE u32 own_address(Spot fragment, int lane, int i) const {
    const Spot coarse = Subtiles<C>::own(0, i / 2 * 2), fine = Subtiles<C>::own(lane, i % 2);
    return address(fragment.row + coarse.row, {fine.row, fragment.column + coarse.column + fine.column});
  }

  template <class Sum>
  JAXCONV_INLINE void write(Spot fragment, int lane, const Sum* values) const {
    if constexpr (sizeof(T) == 2) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = ptx::pack<T>(values[2 * i], values[2 * i + 1]);
      ptx::store_matrices<C::swapped>(matrix_row(fragment, lane), pairs);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i += run)
        ptx::store_shared(own_address(fragment, lane, i), convert_all<T, run>(values + i));
    }
  }

  JAXCONV_INLINE Vector<float, 8> read(Spot fragment, int lane) const {
    Vector<float, 8> values;
    if constexpr (sizeof(T) == 2) {
      u32 pairs[4];
      ptx::load_matrices<C::swapped>(pairs, matrix_row(fragment, lane));
#pragma unroll
      for (int i = 0; i < 8; ++i) values.at[i] = ptx::unpack<T>(pairs[i / 2], i % 2);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i += run) {
        const auto some = convert_all<float, run>(ptx::load_shared<Vector<T, run>>(own_address(fragment, lane, i)).at);
#pragma unroll
        for (int e = 0; e < run; ++e) values.at[i + e] = some.at[e];
      }
    }
    return values;
  }
};

}  // namespace jaxconv
