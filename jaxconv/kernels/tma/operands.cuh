// The epilogue's full-size operands on their way to a consumer, while it still multiplies.
//
// Each consumer has a ring of C::operand_stages, which a warp of the producer's warpgroup fills. A stage is one subtile
// of every operand that has a map in C::operand_maps.
#pragma once

#include "common/epilogue.cuh"
#include "tma/ring.cuh"
#include "tma/subtile.cuh"

namespace jaxconv {

template <class C>
struct OperandRing : Ring<C::operand_stages, C::fetched_bytes, 1> {
  template <int k>
  static constexpr int map = C::operand_maps[k];
  template <int k>
  using Own = Subtile<C, typename Epilogue<C>::template Loaded<k>>;

  template <int k>
  static constexpr u32 offset() {
    if constexpr (k > 0) return offset<k - 1>() + (map<k - 1> ? Own<k - 1>::bytes : 0);
    return 0;
  }

  template <int k>
  JAXCONV_INLINE Own<k> subtile() const {
    return {this->buffer() + Constant<offset<k>()>()};
  }

  // Calls copy(address, map, spot) for each box of the i-th subtile.
  template <class Copy>
  JAXCONV_INLINE void for_boxes(u32 i, Copy&& copy) const {
    unroll<C::operand_count>([&](auto k) {
      if constexpr (map<k> > 0) {
#pragma unroll
        for (int column = 0; column < C::subtile_columns; column += Own<k>::panel_columns) {
          copy(subtile<k>().address(0, {0, column}), map<k>, Subtiles<C>::start(i) + Spot{0, column});
        }
      }
    });
  }

  // Loads one tile's subtiles as stages come free. Those that must wait for the epilogue to begin go to L2 meanwhile.
  template <class Load, class Prefetch>
  JAXCONV_INLINE void fill(Load&& load, Prefetch&& prefetch) {
#pragma unroll 1
    for (u32 i = 0; i < Subtiles<C>::count; ++i, this->advance()) {
      if (i == C::operand_stages) {
#pragma unroll 1
        for (u32 later = i; later < Subtiles<C>::count; ++later) for_boxes(later, prefetch);
      }
      this->wait_until_empty();
      ptx::barrier_arrive_expecting(this->full(), C::fetched_bytes);
      for_boxes(i, load);
    }
  }
};

}  // namespace jaxconv
