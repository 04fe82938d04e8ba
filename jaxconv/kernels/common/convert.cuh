// Conversions of several values at once.
#pragma once

#include "common/ptx/convert.cuh"
#include "common/types.cuh"

namespace jaxconv {

// Rounds once, if `To` is the narrower type. 16-bit values go in pairs, as registers hold them.
template <class To, int count, class From>
JAXCONV_INLINE Vector<To, count> convert_all(const From* values) {
  Vector<To, count> converted;
#pragma unroll
  for (int i = 0; i < count; ++i) {
    constexpr int pair_bytes = count > 1 ? 4 : 2;
    if constexpr (sizeof(From) == 2) {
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

}  // namespace jaxconv
