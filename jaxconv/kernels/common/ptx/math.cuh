// Arithmetic for the epilogue. Approximations are within two units of the last place, or flushed to zero.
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

// Adds x to `sum` and its square to `squares`, if wanted. A predicate saves the selection that a condition would cost.
template <class T>
JAXCONV_INLINE void add_with_square(T& sum, T& squares, T x, bool wanted) {
  if constexpr (sizeof(T) == 4) {
    asm("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p add.f32 %0, %0, %2; @p fma.rn.f32 %1, %2, %2, %1; }"
        : "+f"(sum), "+f"(squares)
        : "f"(x), "r"(u32(wanted)));
  } else if (wanted) {
    sum += x, squares += x * x;
  }
}

}  // namespace jaxconv::ptx
