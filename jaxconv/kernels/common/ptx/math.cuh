// Arithmetic for the activations. In float32 the results are within two units of the last place, or flushed to zero.
#pragma once

#include "common/types.cuh"

namespace jaxconv::ptx {

JAXCONV_INLINE double power_of_two(double x) { return exp2(x); }
JAXCONV_INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JAXCONV_INLINE double reciprocal(double x) { return 1 / x; }
JAXCONV_INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The greater of x and +0. A NaN stays one.
template <class T>
JAXCONV_INLINE T positive_part(T x) {
  if constexpr (sizeof(T) == 4 && __CUDA_ARCH__ >= 800) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
  } else {
    return x <= 0 ? 0 : x;
  }
}

}  // namespace jaxconv::ptx
