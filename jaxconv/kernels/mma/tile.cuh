// How an operand of mma/mma.cuh lies in a stage of shared memory, and how warps read their fragments from it.
#pragma once

#include "common/accumulate.cuh"
#include "common/landing.cuh"
#include "common/ptx/mma.cuh"
#include "common/ptx/threads.cuh"

namespace jaxconv {

// One operand's tile in shared memory. Rows follow its contiguous dimension, cut into swizzled panels.
template <class C, class Gather, int index>
struct MmaTile : Landing<C, index, Gather::vector, Gather::elements, C::rereads> {
  using In = typename C::In;
  static constexpr bool k_major = Gather::depth_contiguous;
  static constexpr u32 itemsize = sizeof(typename Gather::Element), bytes = Gather::elements * itemsize;
  static constexpr u32 inner_bytes = bytes / Gather::outers, row_bytes = lesser(inner_bytes & -inner_bytes, 128u);
  // ldmatrix neither transposes 32-bit values nor keeps 64-bit ones whole. Lanes read those one by one, from rows
  // ordered to fall in different banks.
  static constexpr bool by_element = itemsize == 8 || (!k_major && sizeof(In) == 4);

  u32 start;

  static JAXCONV_INLINE u32 reordered(u32 row) { return by_element ? row % 4 * 2 + row / 4 % 2 : row % 8; }

  // The offset of `within`, which is in the first 8 rows or the first 32 bytes, moved on by `row` and `byte`.
  static JAXCONV_INLINE u32 offset(u32 row, u32 byte, u32 within) {
    return (byte / row_bytes * Gather::outers + row) * row_bytes + (swizzled(within, row_bytes) ^ byte % row_bytes);
  }

  static JAXCONV_INLINE u32 piece(u32 place, u32 depth) {
    const u32 row = k_major ? place : depth;
    return offset(row / 8 * 8, (k_major ? depth : place) * itemsize, reordered(row) * row_bytes);
  }

  static JAXCONV_INLINE u32 element(u32 place, u32 depth) {
    constexpr u32 inner = Gather::elements / Gather::outers;
    return k_major ? place * inner + depth : depth * inner + place;
  }

  // Two things to do with each of a thread's pieces.
  JAXCONV_INLINE auto copier() const {
    return [*this](int, u32 place, u32 depth, const auto* from, const auto& run) {
      this->copy(start + piece(place, depth), element(place, depth), from, run);
    };
  }
  JAXCONV_INLINE auto transformer(bool stores) const {
    return [*this, stores](int, u32 place, u32 depth, const void*, const auto& run) {
      this->transform(start + piece(place, depth), element(place, depth), run, stores);
    };
  }

  // The k-th 32 bytes of depth of 16 places. mma takes the first operand's registers along the places first, and the
  // second operand's along the depth.
  template <bool places_first>
  static JAXCONV_INLINE void load(u32 (&fragment)[4], u32 tile, u32 place, u32 k) {
    const u32 lane = ptx::thread_index() % 32;
    const auto far_place = [](u32 i) { return places_first ? i % 2 : i / 2; };
    const auto far_depth = [](u32 i) { return places_first ? i / 2 : i % 2; };
    if constexpr (itemsize > sizeof(In)) {  // A wide filter is rounded here.
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 coarse_place = place + 8 * far_place(i), depth = 16 * k + 8 * far_depth(i);
        Vector<float, 2> pair;
        if constexpr (k_major) {
          pair = ptx::load_shared<decltype(pair)>(tile +
                                                  offset(coarse_place, 4 * depth, lane / 4 * row_bytes + lane % 4 * 8));
        } else {
#pragma unroll
          for (u32 e = 0; e < 2; ++e) {
            const u32 within = (lane % 4 * 2 + e) * row_bytes + lane / 4 * 4;
            pair.at[e] = ptx::load_shared<float>(tile + offset(depth, 4 * coarse_place, within));
          }
        }
        fragment[i] = ptx::pack<In>(pair.at[0], pair.at[1]);
      }
    } else if constexpr (itemsize == 8) {
#pragma unroll
      for (u32 i = 0; i < 2; ++i) {
        const u32 at =
            k_major ? offset(place + 8 * i, 32 * k, reordered(lane / 4) * row_bytes + lane % 4 * 8)
                    : offset(k / 2 * 8, (place + 8 * i) * 8, reordered(4 * k + lane % 4) * row_bytes + lane / 4 * 8);
        const auto halves = ptx::load_shared<Vector<u32, 2>>(tile + at);
        fragment[2 * i] = halves.at[0], fragment[2 * i + 1] = halves.at[1];
      }
    } else if constexpr (by_element) {
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 within = (lane % 4 * 2 + far_depth(i)) * row_bytes + lane / 4 * 4;
        fragment[i] = ptx::load_shared<u32>(tile + offset(8 * k, (place + 8 * far_place(i)) * 4, within));
      }
    } else {
      const u32 down = k_major ? far_place(lane / 8) : far_depth(lane / 8);
      const u32 across = k_major ? far_depth(lane / 8) : far_place(lane / 8);
      const u32 within = (8 * down + lane % 8) * row_bytes + 16 * across;
      ptx::load_matrices<!k_major>(
          fragment, tile + (k_major ? offset(place, 32 * k, within) : offset(16 * k, 2 * place, within)));
    }
#pragma unroll
    for (u32& bits : fragment) bits = as_operand<C>(bits);
  }

  // The same for a patch, after which come 128 bytes of zeros. in_patch(i) is the row for the i-th position.
  template <class InPatch>
  static JAXCONV_INLINE void load_from_patch(u32 (&fragment)[4], u32 tile, u32 place, u32 k, InPatch&& in_patch) {
    const u32 lane = ptx::thread_index() % 32;
    const auto at = [&](u32 position, u32 byte) {
      const auto [row, exists] = in_patch(position);
      const u32 own =
          by_element ? offset(row / 8 * 8, byte, reordered(row) * row_bytes) : offset(0, byte, row * row_bytes);
      return exists ? own : bytes + own % 128;  // It keeps its banks.
    };
    if constexpr (k_major) {
      ptx::load_matrices<false>(fragment, tile + (at(place + lane % 16, lane / 16 * 16) ^ 32 * k));
    } else if constexpr (by_element) {
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        fragment[i] =
            ptx::load_shared<u32>(tile + at(8 * k + i / 2 * 4 + lane % 4, 4 * (place + i % 2 * 8 + lane / 4)));
      }
    } else {
      ptx::load_matrices<true>(fragment, tile + at(16 * k + lane / 16 * 8 + lane % 8, 2 * place + lane / 8 % 2 * 16));
    }
#pragma unroll
    for (u32& bits : fragment) bits = as_operand<C>(bits);
  }
};

}  // namespace jaxconv
