// Loads and stores. Shared memory is one dynamic buffer, named by 32-bit addresses.
#pragma once

#include "common/types.cuh"

namespace jaxconv::ptx {

// The start of the buffer, which is aligned for any swizzle.
JAXCONV_INLINE u32 shared_base() {
  extern __shared__ __align__(1024) char buffer[];
  return u32(__cvta_generic_to_shared(buffer));
}

template <class T>
JAXCONV_INLINE T load_shared(u32 address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}
template <class T>
JAXCONV_INLINE void store_shared(u32 address, const T& value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

template <class T>
JAXCONV_INLINE T load_global(const void* address) {
  __builtin_assume(__isGlobal(address));
  return *static_cast<const T*>(address);
}
template <class T>
JAXCONV_INLINE void store_global(void* address, const T& value) {
  __builtin_assume(__isGlobal(address));
  *static_cast<T*>(address) = value;
}

}  // namespace jaxconv::ptx
