// Loads and stores. Shared memory is one dynamic buffer, named by 32-bit addresses.
#pragma once

#include "common/types.cuh"

namespace jaxconv::ptx {

// The start of the buffer, which is aligned for any swizzle.
JAXCONV_INLINE u32 shared_base() {
  extern __shared__ __align__(1024) char buffer[];
  return u32(__cvta_generic_to_shared(buffer));
}

// The registers that hold a T. Accesses move up to 16 bytes of them at a time.
template <class T>
struct Words {
  static_assert(sizeof(T) % 16 == 0 || 16 % sizeof(T) == 0);
  u16 half = 0;
  u32 at[ceil_div<int>(sizeof(T), 4)] = {};

  Words() = default;
  JAXCONV_INLINE explicit Words(const T& value) { memcpy(data(), &value, sizeof(T)); }
  JAXCONV_INLINE void* data() { return sizeof(T) <= 2 ? static_cast<void*>(&half) : at; }
  JAXCONV_INLINE T value() {
    T result;
    memcpy(&result, data(), sizeof(T));
    return result;
  }
};

// Calls issue(type, data operands, address operand, flag operand, data) for each access. With inline PTX, the assembler
// folds the constant part of an address into the instruction.
#define JAXCONV_ACCESS(qualifier, issue)                                                                             \
  _Pragma("unroll") for (int byte = 0; byte < int(sizeof(T)); byte += 16) {                                          \
    u32* const w = words.at + byte / 4;                                                                              \
    if constexpr (sizeof(T) == 1) issue("u8", "%0", "%1", "%2", qualifier "h"(words.half));                          \
    if constexpr (sizeof(T) == 2) issue("b16", "%0", "%1", "%2", qualifier "h"(words.half));                         \
    if constexpr (sizeof(T) == 4) issue("b32", "%0", "%1", "%2", qualifier "r"(w[0]));                               \
    if constexpr (sizeof(T) == 8) issue("v2.b32", "{%0, %1}", "%2", "%3", qualifier "r"(w[0]), qualifier "r"(w[1])); \
    if constexpr (sizeof(T) >= 16) {                                                                                 \
      issue("v4.b32", "{%0, %1, %2, %3}", "%4", "%5", qualifier "r"(w[0]), qualifier "r"(w[1]), qualifier "r"(w[2]), \
            qualifier "r"(w[3]));                                                                                    \
    }                                                                                                                \
  }
#define JAXCONV_IF(flag, instruction) "{ .reg .pred p; setp.ne.b32 p, " flag ", 0; @p " instruction "; }"

template <class T>
JAXCONV_INLINE T load_shared(u32 address) {
  Words<T> words;
#define JAXCONV_ISSUE(type, data, place, flag, ...) \
  asm volatile("ld.shared." type " " data ", [" place "];" : __VA_ARGS__ : "r"(address + byte))
  JAXCONV_ACCESS("=", JAXCONV_ISSUE)
#undef JAXCONV_ISSUE
  return words.value();
}

template <class T>
JAXCONV_INLINE void store_shared(u32 address, const T& value) {
  Words<T> words(value);
#define JAXCONV_ISSUE(type, data, place, flag, ...) \
  asm volatile("st.shared." type " [" place "], " data ";" ::__VA_ARGS__, "r"(address + byte))
  JAXCONV_ACCESS("", JAXCONV_ISSUE)
#undef JAXCONV_ISSUE
}

// A predicate in place of a branch lets the compiler work on the values of several stores at once.
template <class T>
JAXCONV_INLINE void store_shared(u32 address, const T& value, bool wanted) {
  Words<T> words(value);
#define JAXCONV_ISSUE(type, data, place, flag, ...)                                                         \
  asm volatile(JAXCONV_IF(flag, "st.shared." type " [" place "], " data)::__VA_ARGS__, "r"(address + byte), \
               "r"(u32(wanted)))
  JAXCONV_ACCESS("", JAXCONV_ISSUE)
#undef JAXCONV_ISSUE
}

// A load that the compiler may merge with others or drop. It cannot come before the `settled` that gave its address.
JAXCONV_INLINE u32 settled(u32 address) {
  asm volatile("" : "+r"(address)::"memory");
  return address;
}
JAXCONV_INLINE int load_settled(u32 address) {
  int value;
  asm("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address));
  return value;
}

// Zero, unless the element exists. It is for memory that the kernel never writes, so it may move past any store.
template <class T>
JAXCONV_INLINE T load_global(const void* address, bool exists = true) {
  Words<T> words;
#define JAXCONV_ISSUE(type, data, place, flag, ...)                   \
  asm(JAXCONV_IF(flag, "ld.global.nc." type " " data ", [" place "]") \
      : __VA_ARGS__                                                   \
      : "l"(static_cast<const char*>(address) + byte), "r"(u32(exists)))
  JAXCONV_ACCESS("+", JAXCONV_ISSUE)
#undef JAXCONV_ISSUE
  return words.value();
}

// Brings the line at this address into L2, if wanted.
JAXCONV_INLINE void prefetch_global(const void* address, bool wanted) {
  asm volatile(JAXCONV_IF("%1", "prefetch.global.L2 [%0]")::"l"(address), "r"(u32(wanted)));
}

// A load as above, for memory that the kernel may write. It keeps its place among the thread's stores.
// After a load that `is_last`, the caches drop the element before any other.
template <class T, bool is_last = false>
JAXCONV_INLINE T load_in_order(const void* address, bool exists = true) {
  Words<T> words;
#define JAXCONV_LOAD(kind, type, data, place, flag, ...)            \
  asm volatile(JAXCONV_IF(flag, kind type " " data ", [" place "]") \
               : __VA_ARGS__                                        \
               : "l"(static_cast<const char*>(address) + byte), "r"(u32(exists)))
#define JAXCONV_ISSUE(...)                      \
  if constexpr (is_last) {                      \
    JAXCONV_LOAD("ld.global.cs.", __VA_ARGS__); \
  } else                                        \
    JAXCONV_LOAD("ld.global.", __VA_ARGS__)
  JAXCONV_ACCESS("+", JAXCONV_ISSUE)
#undef JAXCONV_ISSUE
#undef JAXCONV_LOAD
  return words.value();
}

// A predicate in place of a branch lets the compiler start the loads that feed many stores together.
template <class T>
JAXCONV_INLINE void store_global(void* address, const T& value, bool wanted = true) {
  Words<T> words(value);
#define JAXCONV_ISSUE(type, data, place, flag, ...)                                    \
  asm volatile(JAXCONV_IF(flag, "st.global." type " [" place "], " data)::__VA_ARGS__, \
               "l"(static_cast<char*>(address) + byte), "r"(u32(wanted)))
  JAXCONV_ACCESS("", JAXCONV_ISSUE)
#undef JAXCONV_ISSUE
}

#undef JAXCONV_IF
#undef JAXCONV_ACCESS

}  // namespace jaxconv::ptx
