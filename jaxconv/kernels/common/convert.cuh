// Conversions of several values at once.
#pragma once

#include "common/ptx/convert.cuh"
#include "common/types.cuh"

namespace jaxconv {

// Rounds once, if `To` is the narrower type, and saturates to int8. 16-bit values go in pairs, as registers hold them.
template <class To, int count, class From>
JAXCONV_INLINE Vector<To, count> convert_all(const From* values) {
  Vector<To, count> converted;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    constexpr int pair_bytes = count > 1 ? 4 : 2;
    if constexpr (is_same<From, boolean>) {
      converted.at[i] = To(values[i].bits != 0);
    } else if constexpr (is_same<To, boolean>) {
      converted.at[i].bits = values[i] != 0;
    } else if constexpr (is_same<To, i8> && is_same<From, i32>) {
      converted.at[i] = i8(lesser(greater(values[i], -128), 127));
    } else if constexpr (is_same<To, i8>) {  // As XLA does it: towards zero, and NaN becomes 0.
      converted.at[i] = i8(values[i] >= -128 ? lesser<From>(values[i], 127) : values[i] < -128 ? -128 : 0);
    } else if constexpr (sizeof(From) == 2) {
      u32 pair = 0;
      memcpy(&pair, values + i / 2 * 2, pair_bytes);
      converted.at[i] = ptx::unpack<From>(pair, i % 2);
    } else if constexpr (sizeof(To) == 2) {
      if (i % 2) continue;
      const u32 pair = ptx::pack<To>(float(values[i]), count > 1 ? float(values[i + 1]) : 0);
      memcpy(converted.at + i, &pair, pair_bytes);
    } else {
      converted.at[i] = To(values[i]);
    }
  }
  return converted;
}

// The i-th of `count` values, after rounding to T. It is converted with its neighbour, as a store would do it.
template <class T, int count, class Sum>
JAXCONV_INLINE Sum rounded(const Sum* values, int i) {
  constexpr int pair = count > 1 ? 2 : 1;
  return convert_all<Sum, pair>(convert_all<T, pair>(values + i / pair * pair).at).at[i % pair];
}

}  // namespace jaxconv
