// What every family does to a finished sum on its way to memory: activation(sum + bias + residual), rounded once.
// jaxconv/kernels/epilogue.py fills in its part of the config.
#pragma once

#include "common/arguments.cuh"
#include "common/convert.cuh"
#include "common/ptx/math.cuh"
#include "common/ptx/memory.cuh"

namespace jaxconv {

enum class Activation { identity, relu, leaky_relu, gelu, silu };

// Where one part of an instance's sums goes: to the result or, if the sum is split, to the workspace.
template <class C>
JAXCONV_INLINE typename C::Out* sums_buffer(const Arguments& arguments, i64 instance, int split) {
  void* buffer = arguments.buffers[C::splits > 1 ? Arguments::workspace : Arguments::result];
  return static_cast<typename C::Out*>(buffer) + (instance * C::splits + split) * C::result_elements;
}

// A run of neighbouring values in an instance's result. Its channel may exist where its pixel does not.
template <class Index>
struct Run {
  Index offset;
  bool exists;
  int channel;
  bool channel_exists;
};

template <class C>
struct Epilogue {
  using Sum = typename C::Sum;
  using Out = typename C::Out;
  static constexpr bool adds = C::bias_buffer || C::residual_buffer;
  static constexpr bool keeps_sum = C::kept_buffer;  // The sum before the activation is a second result.

  const Arguments& arguments;
  i64 instance;
  int split = 0;

  JAXCONV_INLINE Out* result() const { return sums_buffer<C>(arguments, instance, split); }
  JAXCONV_INLINE Out* kept() const { return buffer<Out>(C::kept_buffer, C::result_elements); }

  // A run that is not within one pixel's channels goes on with those of the next.
  template <int count, class Index>
  JAXCONV_INLINE void add(Sum* values, const Run<Index>& run) const {
    if constexpr (C::bias_buffer > 0) {
      constexpr int piece = C::channels % count == 0 ? count : 1;
      const auto* bias = buffer<typename C::Bias>(C::bias_buffer, C::channels);
#pragma unroll
      for (u32 i = 0; i < count; i += piece) {
        const u32 channel = C::merges_pixels || piece < count ? (run.channel + i) % C::channels : run.channel;
        add_loaded<piece>(values + i, bias + channel, run.channel_exists);
      }
    }
    if constexpr (C::residual_buffer > 0) {
      add_loaded<count>(values, buffer<typename C::Residual>(C::residual_buffer, C::result_elements) + run.offset,
                        run.exists);
    }
  }

  // leaky_relu gives -0 only for a negative sum, because the backward pass reads its slope from the sign.
  static JAXCONV_INLINE Sum activated(Sum x) {
    constexpr double log2_e = 1.4426950408889634, gelu_scale = 2 * 0.7978845608028654 * log2_e;
    const auto gated = [&](Sum exponent) { return x * ptx::reciprocal(1 + ptx::power_of_two(exponent)); };
    if constexpr (C::activation == Activation::relu) return ptx::positive_part(x);
    if constexpr (C::activation == Activation::leaky_relu) return x < 0 ? x * Sum(0.01) : ptx::positive_part(x);
    if constexpr (C::activation == Activation::gelu)
      return gated(x * (x * x * Sum(-0.044715 * gelu_scale) - Sum(gelu_scale)));
    if constexpr (C::activation == Activation::silu) return gated(x * Sum(-log2_e));
    return x;
  }

  template <int count>
  static JAXCONV_INLINE void activate(Sum* values) {
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] = activated(values[i]);
  }

  // The statistics are those of the values as they are stored.
  template <int count>
  static JAXCONV_INLINE Vector<Sum, count> as_stored(const Sum* values) {
    return convert_all<Sum, count>(convert_all<Out, count>(values).at);
  }

  // The whole epilogue, for a kernel that stores from registers. It leaves the values as they are stored.
  template <int count, class Index>
  JAXCONV_INLINE void finish(Sum* values, const Run<Index>& run) const {
    add<count>(values, run);
    if constexpr (keeps_sum) ptx::store_global(kept() + run.offset, convert_all<Out, count>(values), run.exists);
    activate<count>(values);
    ptx::store_global(result() + run.offset, convert_all<Out, count>(values), run.exists);
    const auto stored = as_stored<count>(values);
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] = stored.at[i];
  }

  template <class T>
  JAXCONV_INLINE T* buffer(int index, i64 elements) const {
    return static_cast<T*>(arguments.buffers[index]) + instance * elements;
  }

  template <int count, class T>
  static JAXCONV_INLINE void add_loaded(Sum* values, const T* from, bool exists) {
    const auto loaded = convert_all<Sum, count>(ptx::load_global<Vector<T, count>>(from, exists).at);
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] += loaded.at[i];
  }
};

}  // namespace jaxconv
