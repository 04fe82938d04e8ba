// mma.sync, with or without its own accumulation, and on the bfloat16 parts of exact float32.
#pragma once

#include "common/ptx/convert.cuh"
#include "common/ptx/mma.cuh"

namespace jaxconv {

// Takes the next bfloat16 part off two values. Three parts hold all 24 bits of a significand, and two hold 16.
//
// Only the last part may be infinite. It meets only the first part of the other operand, which has that operand's sign
// and is not zero by chance.
JAXCONV_INLINE u32 take_part(float& low, float& high, bool is_last) {
  const u32 pair = is_last ? ptx::pack<bf16>(low, high) : ptx::pack_finite(low, high);
  low -= ptx::unpack<bf16>(pair, false), high -= ptx::unpack<bf16>(pair, true);
  return pair;
}

// A register of an operand as `accumulate_product` takes it.
template <class C>
JAXCONV_INLINE u32 as_operand(u32 bits) {
  return C::in_parts ? bits : ptx::mma_operand<typename C::In>(bits);
}

// The parts of a lane's two values along the depth.
struct Parts {
  u32 at[3];

  JAXCONV_INLINE Parts(u32 near, u32 far) {
    float low, high;
    memcpy(&low, &near, 4), memcpy(&high, &far, 4);
#pragma unroll
    for (int part = 0; part < 3; ++part) at[part] = take_part(low, high, part == 2);
  }
};

// Six products of parts matter. Each instruction takes two of them, one in each half of its depth, the smallest first.
// The compiler splits a fragment only once for all the products that share it.
template <class Sum>
JAXCONV_INLINE void multiply_in_parts(Sum (&product)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const Parts upper(a[0], a[2]), lower(a[1], a[3]), column(b0, b1);
  const auto add = [&](int row_part, int column_part, int other_row_part, int other_column_part) {
    const u32 rows[] = {upper.at[row_part], lower.at[row_part], upper.at[other_row_part], lower.at[other_row_part]};
    ptx::mma<bf16>(product, rows, column.at[column_part], column.at[other_column_part]);
  };
  add(0, 2, 2, 0), add(0, 1, 1, 1), add(0, 0, 1, 0);
}

// Tensor cores truncate as they add. Where that matters (C::promotes), ordinary additions keep the sums.
template <class C, class Sum>
JAXCONV_INLINE void accumulate_product(Sum (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  Sum product[4] = {};
  if constexpr (C::in_parts) {
    static_assert(C::promotes);
    multiply_in_parts(product, a, b0, b1);
  } else {
    ptx::mma<typename C::In>(C::promotes ? product : sums, a, b0, b1);
  }
#pragma unroll
  for (int i = 0; i < (C::promotes ? 4 : 0); ++i) sums[i] += product[i];
}

}  // namespace jaxconv
