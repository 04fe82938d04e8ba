// The one parameter of every kernel, shared with the launcher in ffi/.
//
// Exported programs carry a copy of this file, so the layout may only grow at its end.
#pragma once

namespace jaxconv {

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

struct Arguments {
  static constexpr int max_buffers = 8, max_maps = 4;
  enum Buffer { first, second, result, workspace };

  void* buffers[max_buffers];  // Those four, any further operands, and any further results.
  unsigned long long bytes[max_buffers];
  int instances;
  TensorMap maps[max_maps];
};

}  // namespace jaxconv
