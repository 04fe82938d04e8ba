// A pass's first or second operand as the pass multiplies it: with its prologue applied, if it has one.
//
// A prologue is a record that gets a run of an image in the place of the sums, and has one sink.
#pragma once

#include "common/record.cuh"

namespace jaxconv {

// Each says whether it `has_prologue`. If so it is a RecordConfig, and else it has only the `result_elements` of one.
// A prologue's `stored_buffer` is 0, or the result to which the kernel also writes what it multiplies.
template <class C>
concept OperandsConfig = requires {
  typename C::First;
  typename C::Second;
};

template <class C, int index>
constexpr auto operand_config() {
  if constexpr (index == 0) {
    return typename C::First{};
  } else {
    return typename C::Second{};
  }
}

template <class C, int index>
struct Operand {
  using In = typename C::In;
  using P = decltype(operand_config<C, index>());
  static constexpr bool has_prologue = P::has_prologue;
  static_assert(!has_prologue || RecordConfig<P>);

  const Arguments& arguments;
  i64 instance;

  JAXCONV_INLINE const In* start() const { return arguments.buffer<const In>(index) + instance * P::result_elements; }

  // operand(k) gives the run of the prologue's k-th operand.
  template <int count, class Further>
  static JAXCONV_INLINE Vector<In, count> apply(const Vector<In, count>& raw, Further&& operand) {
    using Sum = typename P::Sum;
    Vector<Sum, count> operands[P::operand_count + 1];
    unroll<P::operand_count>([&](auto k) { operands[k] = operand(k); });
    Sum values[1][count];
    P::Expression::template evaluate<count>(convert_all<Sum, count>(raw.at).at, operands, values);
    return convert_all<In, count>(values[0]);
  }

  // Zeros, unless the run exists.
  template <int count, class Index>
  JAXCONV_INLINE Vector<In, count> load(const Run<Index>& run) const {
    const auto raw = ptx::load_global<Vector<In, count>>(start() + run.offset, run.exists);
    if constexpr (has_prologue) {
      const RecordOperands<P> operands{arguments, instance};
      return kept_if(run.exists, apply(raw, [&](auto k) { return operands.template load<k, count>(run); }));
    } else {
      return raw;
    }
  }

  template <int count>
  JAXCONV_INLINE Vector<In, count> load(const In* from, bool exists) const {
    if constexpr (has_prologue) {
      const i64 offset = exists ? from - start() : 0;
      return load<count>(Run<i64>{offset, exists, int(offset % P::channels), true});
    } else {
      return ptx::load_global<Vector<In, count>>(from, exists);
    }
  }

  template <class T>
  static JAXCONV_INLINE T kept_if(bool exists, T value) {
    u32 words[ceil_div<int>(sizeof(T), 4)] = {};
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (u32& word : words) word = exists ? word : 0;
    memcpy(&value, words, sizeof(T));
    return value;
  }
};

}  // namespace jaxconv
