// A call's buffers and tensor maps, as its kernels see them.
//
// In a loop, a buffer may be a stack, of which the call takes one slice. The slice's index is in the GPU's memory, so
// the launcher gives the whole stack, and each tensor map of it goes on through all slices along its last axis.
#pragma once

#include "common/parameter.cuh"
#include "common/ptx/memory.cuh"

namespace jaxconv {

// A call on stacks has `added` operands ahead of its further results. The buffer `index` is the first of them.
struct Slicing {
  int index, added;
};

// The generated source defines these. The sizes are those of one instance in one slice, and 0 where there is no stack.
constexpr Slicing slicing();
constexpr i64 slice_bytes(int buffer);
constexpr i64 slice_extent(int map);

struct Arguments {
  static constexpr int first = Parameter::first, second = Parameter::second, result = Parameter::result,
                       workspace = Parameter::workspace;

  const Parameter& given;
  const int& instances = given.instances;
  const TensorMap* maps = given.maps;
  int earlier_instances = slicing().added ? ptx::load_global<int>(given.buffer(slicing().index)) * instances : 0;

  static JAXCONV_INLINE int place(int i) { return i < slicing().index ? i : i + slicing().added; }

  template <class T = void>
  JAXCONV_INLINE T* buffer(int i) const {
    return static_cast<T*>(static_cast<void*>(given.buffer<char>(place(i)) + earlier_instances * slice_bytes(i)));
  }
  JAXCONV_INLINE u64 bytes(int i) const { return slice_bytes(i) ? instances * slice_bytes(i) : given.bytes(place(i)); }

  // A map's last coordinate, from that within the slice.
  JAXCONV_INLINE int outermost(int map, int at) const { return at + earlier_instances * int(slice_extent(map)); }
};

}  // namespace jaxconv
