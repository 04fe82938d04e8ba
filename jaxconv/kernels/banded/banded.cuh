// All three passes of a 16-bit depthwise layer of stride 1, on mma.sync. It has three axes: slices, rows and columns.
//
// A step takes one row of a tile (cursor.cuh), whose 128 pixels make 16 eights. A warp takes C::vector channels, and
// for each of them and each row of the filter it multiplies:
//
//   pass                     rows                columns             depth
//   forward, backward-data   eights              pixels of an eight  the source pixels that an eight reads
//   weight gradient          pixels that x has   pixels of an eight  eights
//
// In the first case the second operand is the filter's row as a banded matrix, and the sums move on by one row of the
// filter each step, until they are whole. In the second each diagonal of the result is the gradient of one tap, and it
// is y that moves on.
//
// A block takes C::slices of the filter's slices: all of them, unless a weight gradient's sums would not fit.
//
// Shared memory: C::stages x [a row of the source for each slice, for the weight gradient a row of y, and the full-size
// operands of the prologues]. Then, for the other passes, 2 x [a row of sums], which threads finish a step later, with
// neighbouring channels.
#pragma once

#include "banded/cursor.cuh"
#include "common/landing.cuh"
#include "common/mending.cuh"
#include "common/ptx/mma.cuh"
#include "common/reductions.cuh"

namespace jaxconv {

// An eight reads C::bands eights of the source. Position 0 of each axis reads the source from C::start on.
template <class C>
concept BandedConfig = GemmConfig<C> && EpilogueConfig<C> && MendingConfig<C> && OperandsConfig<C> && requires {
  are<bool>(C::shares_planes, C::folds_bands);
  are<const int*>(C::start);
  are<Pitches>(C::source_pitches, C::target_pitches);
  are_counts(C::vector, C::block_channels, C::bands, C::line_pixels, C::lines_across, C::period, C::rows, C::shares);
  are_counts(C::slices, C::stages, C::stage_bytes, C::threads, C::shared_bytes);
};

template <class C>
struct Banded {
  using In = typename C::In;
  using Pixel = Vector<u32, C::vector / 2>;
  static constexpr bool weight = C::kind == Pass::backward_weight;
  static constexpr int slices = C::slices, tap_rows = C::walks[1].taps, tap_columns = C::walks[2].taps;
  static constexpr int taps = C::walks[0].taps * tap_rows * tap_columns, pairs = ceil_div(C::bands, 2);
  static constexpr Pitches source = C::source_pitches, target = C::target_pitches;
  using Source = Cursor<C, true, 8>;
  using Target = Cursor<C, false, weight ? 8 : 4>;
  static constexpr u32 source_bytes = Source::slices * source.bytes, target_bytes = target.bytes;
  static constexpr u32 slice_pitch = C::shares_planes ? source.line : source.bytes;
  using FirstLanding = Landing<C, 0, 8, source_bytes / 2>;
  using SecondLanding = Landing<C, 1, 8, target_bytes / 2>;
  static constexpr u32 further_start = source_bytes + weight * target_bytes;
  static_assert(further_start + FirstLanding::further_bytes + SecondLanding::further_bytes == C::stage_bytes);

  const Arguments& arguments;
  u32 work = ptx::block_index();  // The members that follow take its digits in turn.
  int first_channel = take_digit(work, ceil_div(C::groups, C::block_channels)) * C::block_channels;
  int first_slice = take_digit(work, ceil_div(C::walks[0].taps, slices)) * slices;
  int block = take_digit(work, C::shares);
  i64 instance = work;
  u32 warp = ptx::thread_index() / 32, lane = ptx::thread_index() % 32, quad = lane / 4, member = lane % 4;
  int channel = first_channel + warp * C::vector;
  Share<int> share{C::rows, block, C::shares};
  Source sources{first_channel, first_slice, share.first, share.end - share.first + tap_rows - 1};
  Target targets{first_channel, 0, share.first, share.end - share.first};
  Source landed_sources = sources;  // The prologues follow the copies at a distance.
  Target landed_targets = targets;

  // The weight gradient keeps the last rows of y in `held`, and the other passes the filter. With up to 7 taps in a
  // row, each lane has only zeros in one of its two bands, so C::folds_bands keeps both in one register.
  u32 held[weight ? 1 : slices][tap_rows][C::vector][weight ? 2 : C::folds_bands ? 1 : 2 * pairs] = {};
  float sums[weight ? slices : 1][tap_rows][C::vector][weight ? pairs : 1][4] = {};
  Reductions<C, 4> reductions = {};

  // One channel of two pixels.
  static JAXCONV_INLINE u32 paired(const Pixel& first, const Pixel& second, int channel) {
    return ptx::halves(first.at[channel / 2], second.at[channel / 2], channel % 2);
  }

  // The offset in a row in shared memory of one of the tile's 8 sixteens of pixels.
  template <Pitches pitches>
  static JAXCONV_INLINE u32 sixteen(u32 index) {
    return pitches.of(index / (C::line_pixels / 16), index % (C::line_pixels / 16) * 16);
  }

  JAXCONV_INLINE void load_filter() {
    const In* filter = arguments.buffer<const In>(Arguments::second) + instance / C::siblings * taps * C::groups;
#pragma unroll
    for (int i = 0; i < slices * tap_rows * C::bands; ++i) {
      const int row = i / C::bands, band = i % C::bands;
      Pixel both[2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int column = 8 * band + 2 * member + side - quad, tap = row * tap_columns + column;
        const i64 offset = i64(C::kind == Pass::backward_data ? taps - 1 - tap : tap) * C::groups + channel;
        both[side] = ptx::load_global<Pixel>(filter + offset, u32(column) < tap_columns && channel < C::groups);
      }
#pragma unroll
      for (int c = 0; c < C::vector; ++c)
        held[row / tap_rows][row % tap_rows][c][C::folds_bands ? 0 : band] |= paired(both[0], both[1], c);
    }
  }

  // Calls body(offset in the row's shared memory, run) for each of the thread's runs in the next row.
  template <Pitches pitches, class Rows, class Body>
  static JAXCONV_INLINE void take_row(Rows& rows, Body&& body) {
    rows.template for_runs<pitches>(true, [&](int slice, u32 place, i64 offset, bool exists) {
      body(slice * Constant<pitches.bytes>() + place + 16 * rows.lane,
           Run<i64>{offset, exists, rows.channel, rows.channel < C::groups});
    });
    rows.advance();
  }

  JAXCONV_INLINE FirstLanding first(u32 stage) const { return {arguments, instance, stage + further_start}; }
  JAXCONV_INLINE SecondLanding second(u32 stage) const {
    return {arguments, instance, stage + further_start + FirstLanding::further_bytes};
  }

  template <class Rows>
  JAXCONV_INLINE const In* image(int buffer) const {
    constexpr i64 elements = i64(C::batch) * Rows::extent(0) * Rows::extent(1) * Rows::extent(2) * C::groups;
    return arguments.buffer<const In>(buffer) + instance * elements;
  }

  JAXCONV_INLINE void load(u32 stage) {
    take_row<source>(sources, [&](u32 at, const Run<i64>& run) {
      first(stage).copy(stage + at, at / 2, image<Source>(Arguments::first) + run.offset, run);
    });
    if constexpr (weight) {
      take_row<target>(targets, [&](u32 at, const Run<i64>& run) {
        second(stage).copy(stage + source_bytes + at, at / 2, image<Target>(Arguments::second) + run.offset, run);
      });
    }
    ptx::copy_commit();
  }

  JAXCONV_INLINE void land([[maybe_unused]] u32 stage) {
    ptx::copy_wait<C::stages - 2>();
    if constexpr (C::First::has_prologue) {
      take_row<source>(landed_sources,
                       [&](u32 at, const auto& run) { first(stage).transform(stage + at, at / 2, run, false); });
    }
    if constexpr (C::Second::has_prologue) {
      take_row<target>(landed_targets, [&](u32 at, const auto& run) {
        second(stage).transform(stage + source_bytes + at, at / 2, run, false);
      });
    }
  }

  // Adds a row of the source to the rows of the target that it reaches. A quad of lanes has two neighbouring eights.
  JAXCONV_INLINE void convolve(u32 stage) {
    const u32 own = stage + sixteen<source>(quad) + 2 * member * Constant<source.pixel>() + warp * sizeof(Pixel);
    // If the compiler could see that this never changes, it would keep both bands after all.
    [[maybe_unused]] const u32 first_band = C::folds_bands ? ptx::settled(2 * member + 1 >= quad ? ~0u : 0) : 0;
#pragma unroll
    for (int i = tap_rows * C::vector * 4 - 1; i >= 0; --i) {
      const int row = i / 4 / C::vector, c = i / 4 % C::vector;
      sums[0][row][c][0][i % 4] = row ? sums[0][greater(row - 1, 0)][c][0][i % 4] : 0;
    }
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
      Pixel pixels[2 * pairs + 1][2] = {};
      unroll<2 * (C::bands + 1)>([&](auto i) {
        constexpr u32 place = source.of(0, i / 2 * 8 + i % 2);
        pixels[i / 2][i % 2] = ptx::load_shared<Pixel>(own + slice * slice_pitch + place);
      });
#pragma unroll
      for (int i = 0; i < pairs * C::vector; ++i) {
        const int band = i / C::vector * 2, c = i % C::vector;
        const auto eight = [&](int index) { return paired(pixels[index][0], pixels[index][1], c); };
        const bool has_both = band + 1 < C::bands;
        const u32 a[] = {eight(band), eight(band + 1), has_both ? eight(band + 1) : 0, eight(band + 2)};
#pragma unroll
        for (int row = tap_rows - 1; row >= 0; --row) {
          const auto& bands = held[slice][row][c];
          if constexpr (C::folds_bands) {
            ptx::mma<In>(sums[0][row][c][0], a, bands[0] & first_band, bands[0] & ~first_band);
          } else {
            ptx::mma<In>(sums[0][row][c][0], a, bands[band], bands[band + 1]);
          }
        }
      }
    }
  }

  JAXCONV_INLINE void stage_sums(u32 to) const {
    to += sixteen<target>(quad) + 2 * member * Constant<target.pixel>() + warp * C::vector * sizeof(float);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Vector<float, C::vector> pixel;
#pragma unroll
      for (int c = 0; c < C::vector; ++c) pixel.at[c] = sums[0][tap_rows - 1][c][0][i];
      ptx::store_shared(to + (i / 2 * 8 + i % 2) * Constant<target.pixel>(), pixel);
    }
  }

  // A block would otherwise wait for memory in each step, as the epilogue loads its operands.
  template <int ahead>
  JAXCONV_INLINE void prefetch_operands() const {
    unroll<C::operand_count>([&](auto k) {
      if constexpr (C::operands[k].varies == Varies::all) {
        const auto* from = arguments.buffer<const Named<C::operands[k].type>>(Constant<C::operands[k].buffer>());
        targets.template for_runs<target, ahead>(targets.lane % 4 == 0, [&](int, u32, i64 offset, bool exists) {
          ptx::prefetch_global(from + instance * C::result_elements + offset, exists);
        });
      }
    });
  }

  JAXCONV_INLINE void finish_row(u32 staged, bool is_whole) {
    typename Epilogue<C>::template Values<4> values[Target::rounds];
    Vector<float, 4> own[Target::rounds] = {};
    i64 offsets[Target::rounds] = {};
    bool exist[Target::rounds] = {};
    int round = 0;
    targets.template for_runs<target>(is_whole, [&](int, u32 place, i64 offset, bool exists) {
      own[round] = ptx::load_shared<Vector<float, 4>>(staged + place + 16 * targets.lane);
      offsets[round] = offset, exist[round++] = exists;
    });
    mend<C>(arguments, instance, own,
            [&](int i) { return picked(exist, i / 4) ? picked(offsets, i / 4) + i % 4 : -1; });
#pragma unroll
    for (int i = 0; i < Target::rounds; ++i) {
      const Run<i64> run{offsets[i], exist[i], targets.channel, targets.channel < C::groups};
      Epilogue<C>{arguments, instance}.template finish<4>(own[i].at, run, values[i]);
    }
    reductions.add([&](auto&& take) {
#pragma unroll
      for (int i = 0; i < Target::rounds; ++i) take(values[i], exist[i]);
    });
  }

  // Adds the products of a row of x with the rows of y that read it. A lane has two sixteens, and a pixel of each
  // eight.
  JAXCONV_INLINE void correlate(u32 stage) {
    const auto eights = [&]<Pitches pitches, int count>(u32 row, Pixel(&pixels)[2][2 * pairs + 1]) {
      unroll<2 * count>([&](auto i) {
        constexpr u32 place = pitches.of(0, i % count * 8);
        const u32 own = sixteen<pitches>(member + i / count * 4) + quad * Constant<pitches.pixel>();
        pixels[i / count][i % count] = ptx::load_shared<Pixel>(row + own + warp * sizeof(Pixel) + place);
      });
    };
    Pixel y[2][2 * pairs + 1];
    eights.template operator()<target, 2>(stage + source_bytes, y);
#pragma unroll
    for (int i = tap_rows * C::vector * 2 - 1; i >= 0; --i) {
      const int row = i / 2 / C::vector, c = i / 2 % C::vector, half = i % 2;
      held[0][row][c][half] = row ? held[0][greater(row - 1, 0)][c][half] : paired(y[half][0], y[half][1], c);
    }
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
      Pixel x[2][2 * pairs + 1] = {};
      eights.template operator()<source, C::bands + 1>(stage + slice * slice_pitch, x);
#pragma unroll
      for (int i = 0; i < pairs * C::vector; ++i) {
        const int pair = i / C::vector, c = i % C::vector;
        const auto eight = [&](int half, int band) { return paired(x[half][band], x[half][band + 1], c); };
        const u32 a[] = {eight(0, 2 * pair), eight(0, 2 * pair + 1), eight(1, 2 * pair), eight(1, 2 * pair + 1)};
#pragma unroll
        for (int row = 0; row < tap_rows; ++row) {
          ptx::mma<In>(sums[slice][row][c][pair], a, held[0][row][c][0], held[0][row][c][1]);
        }
      }
    }
  }

  // A quad adds up the diagonal that starts in its row of an eight. The column-th element of that lies `column` rows
  // down.
  JAXCONV_INLINE void store_taps() const {
    using Result = Epilogue<C>;
    constexpr int eights = ceil_div(tap_columns, 8), count = slices * tap_rows * eights;
    float all[count][C::vector] = {};
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int row = i / eights, eight = i % eights;
      auto& totals = all[i];
#pragma unroll
      for (int c = 0; c < C::vector; ++c) {
        const auto& own = sums[row / tap_rows][row % tap_rows][c];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const auto of_eight = [&](int index) { return own[index / 2][index % 2 * 2 + side]; };
          const u32 column = 2 * member + side;
          const float sent = quad < column ? of_eight(lesser(eight + 1, C::bands - 1)) : of_eight(eight);
          totals[c] += ptx::exchange(sent, 4 * (quad ^ (quad + column) % 8));
        }
        totals[c] += ptx::exchange(totals[c], 1);
        totals[c] += ptx::exchange(totals[c], 2);
      }
    }
    const auto offset_of = [&](int i) {
      const int column = i % eights * 8 + quad, tap = (first_slice * tap_rows + i / eights) * tap_columns + column;
      const bool exists = member == 0 && column < tap_columns && tap < taps && channel < C::groups;
      return exists ? i64(tap) * C::groups + channel : -i64(C::vector);
    };
    mend<C>(arguments, instance, all, [&](int i) { return offset_of(i / C::vector) + i % C::vector; });
#pragma unroll
    for (int i = 0; i < count; ++i) {
      ptx::store_global(Result{arguments, instance, block}.result() + offset_of(i),
                        convert_all<typename Result::template Stored<0>, C::vector>(all[i]), offset_of(i) >= 0);
    }
  }

  JAXCONV_INLINE void run() {
    const auto stage_at = [](u32 index) { return ptx::shared_base() + index * C::stage_bytes; };
#pragma unroll 1
    for (int stage = 0; stage < C::stages - 1; ++stage) load(stage_at(stage));
    if constexpr (!weight) load_filter();
    u32 stage = 0, spent = C::stages - 1;
#pragma unroll 1
    for (int step = 0; step < share.end - share.first + tap_rows - weight; ++step) {
      land(stage_at(stage));
      ptx::sync_block();
      load(stage_at(spent));
      if constexpr (weight) {
        correlate(stage_at(stage));
      } else {
        prefetch_operands<3>();
        convolve(stage_at(stage));
        finish_row(stage_at(C::stages) + (step + 1) % 2 * target_bytes, step >= tap_rows);
        stage_sums(stage_at(C::stages) + step % 2 * target_bytes);
        if (step >= tap_rows) targets.advance();
      }
      spent = stage, stage = stage + 1 < C::stages ? stage + 1 : 0;
    }
    ptx::copy_wait<0>();
    if constexpr (weight) store_taps();
    if constexpr (C::partials > 0) {
      const int wanted = targets.channel < C::groups ? 4 : 0;
      reductions.template publish<Target::lanes, Target::slots>(
          arguments, instance, i64(block) * C::groups + targets.channel, wanted, targets.lane, targets.slot);
    }
  }
};

template <BandedConfig C>
JAXCONV_INLINE void banded(const Arguments& arguments) {
  Banded<C>{arguments}.run();
}

}  // namespace jaxconv
