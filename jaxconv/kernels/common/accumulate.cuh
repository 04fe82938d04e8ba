// mma.sync, with or without its own accumulation.
#pragma once

#include "common/ptx/mma.cuh"

namespace jaxconv {

// The type in which tensor cores add products of T.
template <class T>
using Accumulator = Named<is_same<T, i8>    ? Type::i32
                          : is_same<T, f64> ? Type::f64
                                            : Type::f32>;

// Tensor cores truncate as they add. Where that matters (C::promotes), ordinary additions keep the sums.
template <class C, class Sum>
JAXCONV_INLINE void accumulate_product(Sum (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  Sum product[4] = {};
  ptx::mma<typename C::In>(C::promotes ? product : sums, a, b0, b1);
#pragma unroll
  for (int i = 0; i < (C::promotes ? 4 : 0); ++i) sums[i] += product[i];
}

}  // namespace jaxconv
