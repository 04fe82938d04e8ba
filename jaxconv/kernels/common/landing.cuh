// Copies runs of an operand to shared memory with cp.async, and applies its prologue there.
//
// A thread transforms the runs that it copied itself, once they have landed, so that takes no barrier of its own.
// The prologue's full-size operands are copied too. Each gets room for a tile's `elements`, from `further` on.
#pragma once

#include "common/prologue.cuh"
#include "common/ptx/copy.cuh"

namespace jaxconv {

template <class C, int index, int count, u32 elements, bool reread = false>
struct Landing {
  using Own = Operand<C, index>;
  using P = typename Own::P;

  // The room for the full-size ones among the prologue's first operands.
  template <int operands>
  static constexpr u32 room() {
    if constexpr (operands == 0) {
      return 0;
    } else {
      constexpr BoundOperand last = P::operands[operands - 1];
      return room<operands - 1>() + (last.varies == Varies::all ? elements * sizeof(Named<last.type>) : 0);
    }
  }
  static constexpr u32 further_bytes = [] {
    if constexpr (Own::has_prologue) return room<P::operand_count>();
    return 0u;
  }();

  const Arguments& arguments;
  i64 instance;
  u32 further;

  template <int k>
  JAXCONV_INLINE u32 image(u32 element) const {
    return further + room<k>() + element * sizeof(Named<P::operands[k].type>);
  }

  // `element` is the run's index in the tile, in any order.
  template <class T, class Index>
  JAXCONV_INLINE void copy(u32 to, [[maybe_unused]] u32 element, const T* from, const Run<Index>& run) const {
    ptx::copy_async<count * sizeof(T), reread>(to, from, run.exists);
    if constexpr (further_bytes > 0) {
      unroll<P::operand_count>([&](auto k) {
        if constexpr (P::operands[k].varies == Varies::all) copy_image<k>(element, run);
      });
    }
  }

  template <int k, class Index>
  JAXCONV_INLINE void copy_image(u32 element, const Run<Index>& run) const {
    using T = Named<P::operands[k].type>;
    constexpr int some = lesser<int>(count, 16 / sizeof(T));
    const T* from = arguments.buffer<const T>(Constant<P::operands[k].buffer>()) + instance * P::result_elements;
#pragma unroll
    for (int i = 0; i < count; i += some) {
      ptx::copy_async<some * sizeof(T), reread>(image<k>(element + i), from + run.offset + i, run.exists);
    }
  }

  // What does not exist stays zero. If it `stores`, a stored prologue's values also go to their result.
  template <class Index>
  JAXCONV_INLINE void transform(u32 at, u32 element, const Run<Index>& run, [[maybe_unused]] bool stores) const {
    const auto values = Own::apply(ptx::load_shared<Vector<typename C::In, count>>(at), [&](auto k) {
      if constexpr (P::operands[k].varies == Varies::all) {
        using Loaded = Vector<Named<P::operands[k].type>, count>;
        return convert_all<typename P::Sum, count>(ptx::load_shared<Loaded>(image<k>(element)).at);
      } else {
        return RecordOperands<P>{arguments, instance}.template load<k, count>(run);
      }
    });
    ptx::store_shared(at, values, run.exists);
    if constexpr (P::stored_buffer > 0) {
      auto* result = arguments.buffer<typename C::In>(P::stored_buffer) + instance * P::result_elements;
      ptx::store_global(result + run.offset, values, run.exists && stores);
    }
  }
};

}  // namespace jaxconv
