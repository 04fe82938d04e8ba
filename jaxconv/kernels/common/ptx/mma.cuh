// A warp's matrix instructions. In their terms, lane l has row l / 4 of each 8 rows, and the (l % 4)-th 4 bytes of each
// 16 bytes of depth.
#pragma once

#include "common/types.cuh"

namespace jaxconv::ptx {

// Loads four 8 x 8 matrices of 16-bit values. Lane l names row l % 8 of matrix l / 8.
template <bool transposed>
JAXCONV_INLINE void load_matrices(u32 (&m)[4], u32 row) {
  if constexpr (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row));
  }
}

// A register of T as `mma` should get it. A float is rounded to TF32, which `mma` would do by truncation.
template <class T>
JAXCONV_INLINE u32 mma_operand(u32 bits) {
#if __CUDA_ARCH__ >= 900  // Ties go to even, in one instruction. The other form takes two.
  if constexpr (is_same<T, float>) asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  if constexpr (is_same<T, float>) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

// d (16 x 8) += a (16 x k) * b (k x 8), where k is 32 bytes of T. a's registers go down the rows first, and then along
// the depth. d holds columns 2 * (l % 4) and the next, of the upper 8 rows and then of the lower.
template <class T>
JAXCONV_INLINE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define JAXCONV_MMA(text)                                       \
  asm volatile(text                                             \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define JAXCONV_FORM(depth, type, operands)                                                       \
  "mma.sync.aligned.m16n8" depth ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " operands \
  ", {%0, %1, %2, "                                                                               \
  "%3};"
  if constexpr (__CUDA_ARCH__ < 800) {
    static_assert(is_same<T, f16>);
    JAXCONV_MMA(JAXCONV_FORM("k8", "f16", "{%4, %5}, {%8}") JAXCONV_FORM("k8", "f16", "{%6, %7}, {%9}"));
  } else if constexpr (is_same<T, f16>) {
    JAXCONV_MMA(JAXCONV_FORM("k16", "f16", "{%4, %5, %6, %7}, {%8, %9}"));
  } else if constexpr (is_same<T, bf16>) {
    JAXCONV_MMA(JAXCONV_FORM("k16", "bf16", "{%4, %5, %6, %7}, {%8, %9}"));
  } else {
    JAXCONV_MMA(JAXCONV_FORM("k8", "tf32", "{%4, %5, %6, %7}, {%8, %9}"));
  }
#undef JAXCONV_FORM
#undef JAXCONV_MMA
}

template <class T>
  requires is_same<T, i8>
JAXCONV_INLINE void mma(i32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Two registers in a row are one double, and lane l has the (l % 4)-th of the four along the depth.
template <class T>
  requires is_same<T, f64>
JAXCONV_INLINE void mma(f64 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const f64 rows[] = {__hiloint2double(a[1], a[0]), __hiloint2double(a[3], a[2])}, column = __hiloint2double(b1, b0);
  if constexpr (__CUDA_ARCH__ >= 900) {
    asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
                 : "d"(rows[0]), "d"(rows[1]), "d"(column));
  } else {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                   : "+d"(d[2 * i]), "+d"(d[2 * i + 1])
                   : "d"(rows[i]), "d"(column));
    }
  }
}

}  // namespace jaxconv::ptx
