// Casts several float32 arrays. Each has its own blocks, and a thread takes one run of it.
#pragma once

#include "common/arguments.cuh"
#include "common/convert.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/threads.cuh"

namespace jaxconv {

struct Cast {
  Type to;
  int source, target, size, first_block, blocks;
};

template <class C>
concept CastsConfig = requires {
  are<const Cast*>(C::casts);
  are_counts(C::count, C::vector, C::threads);
};

template <CastsConfig C>
JAXCONV_INLINE void casts(const Arguments& arguments) {
  unroll<C::count>([&](auto k) {
    constexpr Cast cast = C::casts[k];
    using To = Named<cast.to>;
    const u32 block = ptx::block_index() - cast.first_block;
    if (block >= cast.blocks) return;
    constexpr int source = cast.source, target = cast.target;
    const auto move = [&](int at, auto count) {
      const auto loaded =
          ptx::load_global<Vector<float, decltype(count){}>>(arguments.buffer<const float>(source) + at);
      ptx::store_global(arguments.buffer<To>(target) + at, convert_all<To, decltype(count){}>(loaded.at));
    };
    const int first = (block * C::threads + ptx::thread_index()) * C::vector;
    if (first + C::vector <= cast.size) return move(first, Constant<C::vector>());
#pragma unroll 1
    for (int at = first; at < cast.size; ++at) move(at, Constant<1>());
  });
}

}  // namespace jaxconv
