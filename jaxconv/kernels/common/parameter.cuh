// The one parameter of every kernel, shared with the launcher in ffi/.
//
// Exported programs carry a copy of this file, so the layout may only grow at its end.
#pragma once

namespace jaxconv {

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

struct Parameter {
  static constexpr int early_buffers = 8, max_buffers = 32, max_maps = 12;
  enum Buffer { first, second, result, workspace };  // The epilogue's operands follow, and then its further results.

  // Plans of version 1 know the members up to the fourth map.
  void* early_starts[early_buffers];
  unsigned long long early_sizes[early_buffers];
  int instances;
  TensorMap maps[max_maps];
  void* late_starts[max_buffers - early_buffers];
  unsigned long long late_sizes[max_buffers - early_buffers];

  template <class T = void>
  constexpr T* buffer(int i) const {
    return static_cast<T*>(i < early_buffers ? early_starts[i] : late_starts[i - early_buffers]);
  }
  constexpr unsigned long long bytes(int i) const {
    return i < early_buffers ? early_sizes[i] : late_sizes[i - early_buffers];
  }
  constexpr void set(int i, void* start, unsigned long long size) {
    (i < early_buffers ? early_starts[i] : late_starts[i - early_buffers]) = start;
    (i < early_buffers ? early_sizes[i] : late_sizes[i - early_buffers]) = size;
  }
};

}  // namespace jaxconv
