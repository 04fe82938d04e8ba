// mma.sync, with or without its own accumulation.
#pragma once

#include "common/ptx/mma.cuh"

namespace jaxconv {

// Tensor cores truncate as they add. Where that matters (C::promotes), ordinary additions keep the sums.
template <class C>
JAXCONV_INLINE void accumulate_product(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  float product[4] = {};
  ptx::mma<typename C::In>(C::promotes ? product : sums, a, b0, b1);
#pragma unroll
  for (int i = 0; i < (C::promotes ? 4 : 0); ++i) sums[i] += product[i];
}

}  // namespace jaxconv
