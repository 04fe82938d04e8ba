// Conversions between the float types. Narrowing rounds to nearest, ties to even.
#pragma once

#include "common/types.cuh"

namespace jaxconv::ptx {

// One of the two 16-bit values in a register.
template <class T>
JAXCONV_INLINE float unpack(u32 pair, bool high) {
  if constexpr (is_same<T, bf16>) return __uint_as_float(high ? pair & 0xffff0000 : pair << 16);
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(high ? pair >> 16 : pair)));
  return wide;
}

// The low halves of two registers, or their high ones.
JAXCONV_INLINE u32 halves(u32 first, u32 second, bool high) {
  return __byte_perm(first, second, high ? 0x7632 : 0x5410);
}

// Two 16-bit values in one register, `low` at the lower address.
template <class T>
JAXCONV_INLINE u32 pack(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#else
  if constexpr (is_same<T, bf16>) {
    const auto round = [](float value) {
      const u32 bits = __float_as_uint(value);
      return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    pair = round(low) | round(high) << 16;
  } else {
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
  }
#endif
  return pair;
}

// As pack<bf16>, but values beyond the type's range, infinities too, become its largest.
JAXCONV_INLINE u32 pack_finite(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace jaxconv::ptx
