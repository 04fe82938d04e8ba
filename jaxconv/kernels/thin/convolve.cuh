// The forward and backward-data passes of layers with few channels in a group, on mma.sync.
//
//   rows     the positions of a tile             from the patch, which is loaded once for all taps
//   columns  phases x channels of the target     the filter stays in shared memory, as the registers that mma takes
//   depth    window x channels of the source
//
// A warp takes 16 * warp_down positions by 8 * warp_across columns of one pack at a time. The filter's columns are
// ordered so that each lane ends with runs of neighbouring channels, which it stores as they are.
//
// For reductions, the warps are a multiple of the packs and their column sections, so that each keeps its channels.
//
// Shared memory: `stages` patches, the table of depths, and the filter as [pack, section, slice, warp_across, lane, 2].
#pragma once

#include "common/reductions.cuh"
#include "thin/patch.cuh"

namespace jaxconv {

template <class C>
struct ThinConvolve : PatchBlock<C> {
  using Block = PatchBlock<C>;
  using Fragments = PatchFragments<C, C::warp_down, false>;
  using In = typename C::In;
  static constexpr int slices = ceil_div(C::depth, Block::slice_depth), table_length = slices * Block::slice_depth;
  static constexpr int filter_words = C::packs * C::column_sections * slices * C::warp_across * 64;
  static_assert(C::stages * C::stage_bytes + 4 * (table_length + filter_words) <= C::shared_bytes);

  static constexpr int shares = C::packs * C::column_sections, runs = 2 * C::warp_across / C::target_vector;

  Reductions<C, C::target_vector> reductions[runs] = {};

  JAXCONV_INLINE u32 filter() const { return this->table + 4 * table_length; }

  // The column of the i-th sum that the lanes at this place of a quad hold in a row.
  static JAXCONV_INLINE u32 column_of(u32 section, u32 quad_place, u32 i) {
    constexpr u32 run = greater(C::target_vector, 2);
    return section * 8 * C::warp_across + (i / run * 4 + quad_place) * run + i % run;
  }

  // Where one of this lane's runs of sums lies, but for its position.
  struct Target {
    u32 phase;
    int channel;
    bool exists;
  };
  JAXCONV_INLINE Target target(u32 share, int run) const {
    u32 column = column_of(share % C::column_sections, this->lane % 4, run * C::target_vector);
    const int channel = this->first_column + take_digit(column, C::slice);
    return {column, int(this->first_pack + share / C::column_sections) * Block::pack_columns + channel,
            channel < Block::pack_columns && column < C::phases};
  }

  JAXCONV_INLINE void load_filter() const {
    constexpr int pair = 4 / sizeof(In);
    const In* w = this->arguments.template buffer<const In>(Arguments::second) +
                  this->instance / C::siblings * C::filter_elements;
    share_out<C, filter_words>([&](u32 word) {
      u32 rest = word;
      const u32 half = take_digit(rest, 2), lane = take_digit(rest, 32), across = take_digit(rest, C::warp_across);
      const u32 depth = take_digit(rest, slices) * Block::slice_depth + pair * (4 * half + lane % 4);
      const u32 column = column_of(take_digit(rest, C::column_sections), lane / 8, 2 * across + lane / 4 % 2);
      u32 bits = 0;
#pragma unroll
      for (int e = 0; e < pair; ++e) {
        const auto offset = this->filter_offset(rest, depth + e, column);
        bits |= pair == 1 ? ptx::load_global<u32>(w + offset, offset >= 0)
                          : u32(ptx::load_global<u16>(w + offset, offset >= 0)) << 16 * e;
      }
      ptx::store_shared(filter() + 4 * word, as_operand<C>(bits));
    });
  }

  JAXCONV_INLINE void compute(u32 patch, const typename Block::Tile& tile, u32 item) {
    const u32 share = take_digit(item, shares), pack = share / C::column_sections;
    const u32 first_row = item * 16 * C::warp_down, lane = this->lane;
    const Fragments rows(patch + (this->skew(tile) + pack * Block::pack_channels) * Block::itemsize, first_row);
    const u32 columns = filter() + (share * slices * C::warp_across * 32 + lane) * 8;
    float sums[C::warp_down][C::warp_across][4] = {};
#pragma unroll C::unrolled
    for (int slice = 0; slice < slices; ++slice) {
      u32 a[C::warp_down][4];
      rows.load(a, 0, this->table, slice);
#pragma unroll
      for (int j = 0; j < C::warp_across; ++j) {
        const auto b = ptx::load_shared<Vector<u32, 2>>(columns + (slice * C::warp_across + j) * 256);
#pragma unroll
        for (int i = 0; i < C::warp_down; ++i) accumulate_product<C>(sums[i][j], a[i], b.at[0], b.at[1]);
      }
    }

    mend<C>(this->arguments, this->instance, sums, [&](int i) {
      const int e = take_digit(i, 4), j = 2 * take_digit(i, C::warp_across) + e % 2;
      const auto position = tile.position(first_row + 16 * i + e / 2 * 8 + lane / 4);
      const Target at = target(share, j / C::target_vector);
      const auto phase = Block::Place::phase(at.phase);
      const bool exists = at.exists && position.exists_with(phase);
      return exists ? i64(position.offset) + phase.offset + at.channel + j % C::target_vector : -1;
    });
    const Epilogue<C> epilogue{this->arguments, this->instance};
    typename Epilogue<C>::template Values<C::target_vector> values[2 * C::warp_down][runs];
    bool exists[2 * C::warp_down][runs];
#pragma unroll
    for (int i = 0; i < 2 * C::warp_down; ++i) {
      const auto position = tile.position(first_row + 8 * i + lane / 4);
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        const Target at = target(share, run);
        const auto phase = Block::Place::phase(at.phase);
        float own[C::target_vector];
#pragma unroll
        for (int e = 0; e < C::target_vector; ++e) {
          const int j = run * C::target_vector + e;
          own[e] = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        }
        exists[i][run] = at.exists && position.exists_with(phase);
        const Run<typename C::Index> place{position.offset + (phase.offset + at.channel), exists[i][run], at.channel,
                                           at.exists};
        epilogue.template finish<C::target_vector>(own, place, values[i][run]);
      }
    }
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      reductions[run].add([&](auto&& take) {
#pragma unroll
        for (int i = 0; i < 2 * C::warp_down; ++i) take(values[i][run], exists[i][run]);
      });
    }
  }

  // Each phase of each block gives one partial result.
  JAXCONV_INLINE void publish() const {
    constexpr int warps = C::threads / 32;
    static_assert(warps % shares == 0);
    const u32 share = this->warp % shares;
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      const Target at = target(share, run);
      const i64 partial = i64(this->block) * C::phases + at.phase;
      reductions[run].template publish<4 * shares, 8 * warps / shares>(
          this->arguments, this->instance, partial * C::groups * C::columns + at.channel, at.exists * C::target_vector,
          4 * share + this->lane % 4, this->warp / shares * 8 + this->lane / 4);
    }
  }

  JAXCONV_INLINE void run() {
    constexpr u32 items = shares * ceil_div(C::positions, 16 * C::warp_down);
    this->for_tiles([&](u32 stage, const auto& tile) { this->template load_patch<0>(stage, tile); },
                    [&] { Fragments::template write_table<table_length>(this->table), load_filter(); },
                    [&](u32 stage, const auto& tile) {
#pragma unroll 1
                      for (u32 item = this->warp; item < items; item += C::threads / 32) compute(stage, tile, item);
                    });
    if constexpr (C::partials > 0) publish();
  }
};

template <ThinConfig C>
JAXCONV_INLINE void thin_convolve(const Arguments& arguments) {
  ThinConvolve<C>{{arguments}}.run();
}

}  // namespace jaxconv
