// Depthwise layers with large 2-D filters, on mma.sync. Every pass slides one small image, the kernel, over a patch:
//
//   pass             patch   kernel                result
//   forward          x       the filter            a tile of y
//   backward-data    y       the filter, flipped   a tile of x
//   weight gradient  x       a tile of y           the taps, summed over the block's tiles
//
// For one row of the kernel that is a product: the patch, moved down by that row, times the banded matrix which has the
// row in each column, one place further down each time. A block takes 8 channels, and each warp one of them.
//
// Shared memory, a plane for each channel: 8 x [patch_rows][patch_pitch], then 8 x [kernel_rows][kernel_pitch] with
// 8 + lead zeros ahead of each row. A finished tile is staged in place of the patch. The patch has `eights` times 8
// columns, and lacks the `skipped` eights before them and those behind them, which are only padding.
#pragma once

#include "common/epilogue.cuh"
#include "common/geometry.cuh"
#include "common/mending.cuh"
#include "common/prologue.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/mma.cuh"
#include "common/ptx/threads.cuh"
#include "common/reductions.cuh"

namespace jaxconv {

// A warp sums C::down x C::across fragments. The first tile's patch starts at C::start in the source.
template <class C>
concept ToeplitzConfig = GemmConfig<C> && EpilogueConfig<C> && MendingConfig<C> && OperandsConfig<C> && requires {
  are<const int*>(C::start);
  are_counts(C::tile_rows, C::tile_columns, C::tiles, C::tile_blocks, C::down, C::across);
  are_counts(C::kernel_rows, C::kernel_pitch, C::lead, C::patch_rows, C::patch_pitch, C::skipped, C::eights);
  are_counts(C::most_loads, C::threads, C::shared_bytes);
};

template <class C>
struct Toeplitz {
  using In = typename C::In;
  using Pixel = Vector<u32, 4>;
  static constexpr bool weight = C::kind == Pass::backward_weight, backward = C::kind == Pass::backward_data;
  static constexpr int source_rows = C::walks[0].source, source_columns = C::walks[1].source;
  static constexpr int rows = C::walks[0].target, columns = C::walks[1].target;
  static constexpr int tap_rows = C::walks[0].taps, tap_columns = C::walks[1].taps;
  static constexpr int bands = C::kernel_pitch / 8 - 1;  // The eights of the patch that 8 columns of the result read.
  static constexpr u32 patch_bytes = 2 * C::patch_rows * C::patch_pitch,
                       kernel_bytes = 2 * C::kernel_rows * C::kernel_pitch;
  static_assert(8 * (patch_bytes + kernel_bytes) <= C::shared_bytes && C::threads == 256);

  const Arguments& arguments;
  u32 work = ptx::block_index();  // The members that follow take its digits in turn.
  int channel = take_digit(work, C::groups / 8) * 8;
  int block = take_digit(work, C::tile_blocks);
  i64 instance = work;
  u32 thread = ptx::thread_index() % C::threads, warp = thread / 32, lane = thread % 32;
  u32 patches = ptx::shared_base(), kernels = patches + 8 * patch_bytes;
  float sums[C::down][C::across][4] = {};
  Reductions<C, 1> reductions = {};

  // Fills planes of height x pitch. pixel_of(row, column) is an element's pixel in the image, or -1 for a zero.
  // The image starts at `start` in an instance of the index-th operand.
  template <int index, int height, int pitch, class PixelOf>
  JAXCONV_INLINE void load_planes(u32 planes, i64 start, PixelOf&& pixel_of) const {
    const Operand<C, index> operand{arguments, index && !weight ? instance / C::siblings : instance};
    constexpr int rounds = ceil_div(height * pitch / 2, C::threads);
    constexpr u32 pairs = height * pitch / 2, batch = ceil_div(rounds, ceil_div(rounds, C::most_loads / 2));
#pragma unroll 1
    for (u32 first = thread; first < pairs; first += batch * C::threads) {
      Pixel pixels[batch][2];
#pragma unroll
      for (u32 i = 0; i < 2 * batch; ++i) {
        const u32 pair = first + i / 2 * C::threads;
        const int pixel = pixel_of(pair / (pitch / 2), pair % (pitch / 2) * 2 + i % 2);
        const Run<i64> run{start + i64(pixel) * C::groups + channel, pair < pairs && pixel >= 0, channel, true};
        const auto loaded = operand.template load<8>(run);
        memcpy(&pixels[i / 2][i % 2], &loaded, sizeof loaded);
      }
#pragma unroll
      for (u32 i = 0; i < 8 * batch; ++i) {
        const u32 pair = first + i / 8 * C::threads, plane = i % 8;
        const u32 both = ptx::halves(pixels[i / 8][0].at[plane / 2], pixels[i / 8][1].at[plane / 2], plane % 2);
        if (pair < pairs) ptx::store_shared(planes + 4 * (plane * pairs + pair), both);
      }
    }
  }

  static JAXCONV_INLINE int pixel_in(u32 rows, u32 columns, u32 row, u32 column) {
    return row < rows && column < columns ? int(row * columns + column) : -1;
  }

  // Takes each of these rows of the kernel with those that follow it at steps of 16, `count` in all. They meet the
  // same fragments of the patch.
  template <int count>
  JAXCONV_INLINE void multiply_rows(u32 first, u32 end) {
    const u32 patch = patches + warp * patch_bytes + 2 * (lane % 16 * C::patch_pitch + lane / 16 * 8);
    const u32 kernel = kernels + warp * kernel_bytes + 2 * (8 + lane % 4 * 2 - lane / 4);
#pragma unroll(count > 1 ? 1 : 2)
    for (u32 row = first; row < end; ++row) {
      u32 b[count][bands + 2] = {};  // With a zero at either end, since mma takes two eights at a time.
#pragma unroll
      for (int n = 0; n < count * bands; ++n) {
        const u32 at = kernel + 2 * ((row + n / bands * 16) * C::kernel_pitch + n % bands * 8);
        b[n / bands][n % bands + 1] = ptx::halves(ptx::load_shared<u16>(at), ptx::load_shared<u16>(at + 2), false);
      }
#pragma unroll
      for (int eight = 0; eight < C::eights; eight += 2) {
#pragma unroll
        for (int sixteen = 0; sixteen < C::down + count - 1; ++sixteen) {
          u32 a[4];
          ptx::load_matrices<false>(a, patch + 2 * ((row + 16 * sixteen) * C::patch_pitch + 8 * eight));
#pragma unroll
          for (int n = 0; n < count * C::across; ++n) {
            const int k = n / C::across, i = sixteen - k, j = n % C::across, band = C::skipped + eight - j + 1;
            if (i >= 0 && i < C::down && band >= 0 && band <= bands)
              ptx::mma<In>(sums[i][j], a, b[k][band], b[k][band + 1]);
          }
        }
      }
    }
  }

  JAXCONV_INLINE void multiply() {
    constexpr int whole = C::kernel_rows / 16, rest = C::kernel_rows % 16;
    if constexpr (C::down == 1 || whole == 0 || C::kernel_rows > 64) {
      multiply_rows<1>(0, C::kernel_rows);
    } else {
      if constexpr (rest > 0) multiply_rows<whole + 1>(0, rest);
      multiply_rows<whole>(rest, 16);
    }
  }

  // Calls body(row, column, two sums) for the sums of this lane.
  template <class Body>
  JAXCONV_INLINE void for_pairs(Body&& body) {
#pragma unroll
    for (int n = 0; n < 2 * C::down * C::across; ++n) {
      const int i = n / C::across, j = n % C::across;
      body(8 * i + lane / 4, 8 * j + lane % 4 * 2, sums[i / 2][j] + i % 2 * 2);
    }
  }

  // offset_at(row, column) is that of a sum in the instance's result, or -1.
  template <class OffsetAt>
  JAXCONV_INLINE void mend_sums(OffsetAt&& offset_at) {
    mend<C>(arguments, instance, sums, [&](int i) {
      const int e = take_digit(i, 4), j = take_digit(i, C::across);
      return offset_at(16 * i + e / 2 * 8 + lane / 4, 8 * j + lane % 4 * 2 + e % 2);
    });
  }

  // Stores a tile of 16-bit values that is staged in the planes.
  JAXCONV_INLINE void store_tile(void* result, i64 image, int top, int left) const {
#pragma unroll 2
    for (u32 pair = thread; pair < C::tile_rows * C::across * 4; pair += C::threads) {
      const u32 row = pair / (C::across * 4), column = pair % (C::across * 4) * 2;
      u32 planes[8];
#pragma unroll
      for (u32 i = 0; i < 8; ++i)
        planes[i] = ptx::load_shared<u32>(patches + i * patch_bytes + 2 * (row * C::patch_pitch + column));
#pragma unroll
      for (u32 side = 0; side < 2; ++side) {
        Pixel values;
#pragma unroll
        for (u32 i = 0; i < 4; ++i) values.at[i] = ptx::halves(planes[2 * i], planes[2 * i + 1], side);
        const int pixel = pixel_in(rows, columns, top + row, left + column + side);
        ptx::store_global(static_cast<In*>(result) + image + i64(pixel) * C::groups + channel, values, pixel >= 0);
      }
    }
  }

  // `image` is the offset of the example in its instance.
  JAXCONV_INLINE void finish_tile(i64 image, int top, int left) {
    const Epilogue<C> epilogue{arguments, instance};
    const auto run = [&](u32 row, u32 column) {
      const int pixel =
          row < C::tile_rows && column < C::tile_columns ? pixel_in(rows, columns, top + row, left + column) : -1;
      return Run<i64>{image + i64(pixel) * C::groups + channel + warp, pixel >= 0, int(channel + warp), true};
    };
    mend_sums([&](u32 row, u32 column) { return offset_if_any(run(row, column)); });
    // Each sink evaluates the expression for itself, and the compiler keeps what they share.
    const auto for_values = [&](auto&& body) {
      for_pairs([&](u32 row, u32 column, const float* pair) {
        typename Epilogue<C>::template Values<2> values;
        const auto operand = [&](auto k) {
          return Vector<float, 2>{epilogue.template load<k, 1>(run(row, column)).at[0],
                                  epilogue.template load<k, 1>(run(row, column + 1)).at[0]};
        };
        Epilogue<C>::template evaluate<2>(pair, operand, values);
        body(row, column, values);
      });
    };
    for_sinks<C, Action::store>([&](auto s) {
      using Out = typename Epilogue<C>::template Stored<s>;
      s == 0 ? ptx::sync_warp() : ptx::sync_block();  // The planes may still be read.
      for_values([&](u32 row, u32 column, const auto& values) {
        if constexpr (sizeof(Out) == 2) {
          ptx::store_shared(patches + warp * patch_bytes + 2 * (row * C::patch_pitch + column),
                            convert_all<Out, 2>(values[s]));
        } else {
          epilogue.template store<decltype(s){}, 1>(values[s], run(row, column));
          epilogue.template store<decltype(s){}, 1>(values[s] + 1, run(row, column + 1));
        }
      });
      if constexpr (sizeof(Out) == 2) ptx::sync_block(), store_tile(epilogue.template result<s>(), image, top, left);
    });
    reductions.add([&](auto&& take) {
      for_values([&](u32 row, u32 column, const auto& values) {
#pragma unroll
        for (u32 side = 0; side < 2; ++side) {
          float one[C::sink_count][1];
#pragma unroll
          for (int s = 0; s < C::sink_count; ++s) one[s][0] = values[s][side];
          take(one, run(row, column + side).exists);
        }
      });
    });
    for_pairs([](u32, u32, float* pair) { pair[0] = pair[1] = 0; });
  }

  JAXCONV_INLINE void run() {
    constexpr i64 source_elements = i64(source_rows) * source_columns * C::groups,
                  target_elements = i64(rows) * columns * C::groups;
    if constexpr (!weight) {
      load_planes<1, C::kernel_rows, C::kernel_pitch>(kernels, 0, [](int i, int j) {
        j -= 8 + C::lead;
        return pixel_in(tap_rows, tap_columns, backward ? tap_rows - 1 - i : i, backward ? tap_columns - 1 - j : j);
      });
    }
#pragma unroll 1
    for (u32 tile = block; tile < C::tiles; tile += C::tile_blocks) {
      u32 example = tile;
      const int left = take_digit(example, ceil_div(columns, C::tile_columns)) * C::tile_columns;
      const int top = take_digit(example, ceil_div(rows, C::tile_rows)) * C::tile_rows;
      load_planes<0, C::patch_rows, C::patch_pitch>(patches, example * source_elements, [&](int i, int j) {
        return pixel_in(source_rows, source_columns, top + i + C::start[0], left + j + C::start[1]);
      });
      if constexpr (weight) {
        load_planes<1, C::kernel_rows, C::kernel_pitch>(kernels, example * target_elements, [&](int i, int j) {
          j -= 8 + C::lead;
          return u32(j) < C::tile_columns ? pixel_in(rows, columns, top + i, left + j) : -1;
        });
      }
      ptx::sync_block();
      multiply();
      if constexpr (!weight) finish_tile(example * target_elements, top, left);
      ptx::sync_block();
    }
    if constexpr (C::partials > 0) {
      reductions.template publish<8, 32>(arguments, instance, i64(block) * C::groups + channel + warp, 1, warp, lane);
    }
    if constexpr (weight) {
      mend_sums([&](u32 row, u32 column) {
        const int tap = pixel_in(tap_rows, tap_columns, row, column);
        return tap < 0 ? -1 : i64(tap) * C::groups + channel + warp;
      });
      auto* result = Epilogue<C>{arguments, instance, block}.result() + channel + warp;
      for_pairs([&](u32 row, u32 column, const float* pair) {
        for (u32 side = 0; side < 2; ++side) {
          const int tap = pixel_in(tap_rows, tap_columns, row, column + side);
          ptx::store_global(result + i64(tap) * C::groups,
                            convert_all<typename Epilogue<C>::template Stored<0>, 1>(pair + side), tap >= 0);
        }
      });
    }
  }
};

template <ToeplitzConfig C>
JAXCONV_INLINE void toeplitz(const Arguments& arguments) {
  Toeplitz<C>{arguments}.run();
}

}  // namespace jaxconv
