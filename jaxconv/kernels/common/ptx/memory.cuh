// Loads and stores. Shared memory is one dynamic buffer, named by 32-bit addresses.
#pragma once

#include "common/types.cuh"

namespace jaxconv::ptx {

// The start of the buffer, which is aligned for any swizzle.
JAXCONV_INLINE u32 shared_base() {
  extern __shared__ __align__(1024) char buffer[];
  return u32(__cvta_generic_to_shared(buffer));
}

// The compiler splits a struct's copy into its members, so accesses go through the built-in type of the same size.
template <int bytes>
JAXCONV_INLINE auto word_of_size() {
  if constexpr (bytes == 2) return u16();
  if constexpr (bytes == 4) return u32();
  if constexpr (bytes == 8) return uint2();
  if constexpr (bytes >= 16) return uint4();
}
template <class T>
using Word = decltype(word_of_size<sizeof(T)>());

template <class T>
JAXCONV_INLINE T load(const void* address) {
  Word<T> words[sizeof(T) / sizeof(Word<T>)];
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / sizeof(Word<T>)); ++i) words[i] = static_cast<const Word<T>*>(address)[i];
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

template <class T>
JAXCONV_INLINE T load_shared(u32 address) {
  return load<T>(__cvta_shared_to_generic(address));
}

template <class T>
JAXCONV_INLINE void store_shared(u32 address, const T& value) {
  Word<T> words[sizeof(T) / sizeof(Word<T>)];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / sizeof(Word<T>)); ++i) {
    static_cast<Word<T>*>(__cvta_shared_to_generic(address))[i] = words[i];
  }
}

template <class T>
JAXCONV_INLINE T load_global(const void* address) {
  return load<T>(address);
}

// A predicate in place of a branch lets the compiler start the loads that feed many stores together.
template <class T>
JAXCONV_INLINE void store_global(void* address, const T& value, bool wanted = true) {
  Word<T> words[sizeof(T) / sizeof(Word<T>)];
  memcpy(words, &value, sizeof(T));
#define JAXCONV_STORE(form, ...)                                          \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global." form \
               "; }" ::"l"(static_cast<Word<T>*>(address) + i),           \
               "r"(u32(wanted)), __VA_ARGS__)
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / sizeof(Word<T>)); ++i) {
    const Word<T> word = words[i];
    if constexpr (sizeof(T) == 2) JAXCONV_STORE("b16 [%0], %2", "h"(word));
    if constexpr (sizeof(T) == 4) JAXCONV_STORE("b32 [%0], %2", "r"(word));
    if constexpr (sizeof(T) == 8) JAXCONV_STORE("v2.b32 [%0], {%2, %3}", "r"(word.x), "r"(word.y));
    if constexpr (sizeof(T) >= 16) {
      JAXCONV_STORE("v4.b32 [%0], {%2, %3, %4, %5}", "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
    }
  }
#undef JAXCONV_STORE
}

}  // namespace jaxconv::ptx
