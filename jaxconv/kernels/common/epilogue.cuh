// What every family does to a finished sum on its way to memory.
#pragma once

#include "common/ptx/convert.cuh"
#include "common/types.cuh"

namespace jaxconv {

// Rounds once, if `To` is the narrower type.
template <class To, class From>
JAXCONV_INLINE To convert(From value) {
  if constexpr (is_same<To, From>) {
    return value;
  } else if constexpr (sizeof(From) == 2) {
    return convert<To>(ptx::widen(value));
  } else if constexpr (sizeof(To) == 2) {
    return To{u16(ptx::pack<To>(float(value), 0))};
  } else {
    return To(value);
  }
}

template <class To, int count, class From>
JAXCONV_INLINE Vector<To, count> convert_all(const From* values) {
  Vector<To, count> converted;
#pragma unroll
  for (int i = 0; i < count; ++i) converted.at[i] = convert<To>(values[i]);
  return converted;
}

}  // namespace jaxconv
