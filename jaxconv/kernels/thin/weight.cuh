// The weight gradient of layers with few channels in a group, on mma.sync.
//
//   rows     window x channels of the source     from the patch. The source is x or, if `backward`, y.
//   columns  phases x channels of the target     a tile of the other image
//   depth    positions
//
// The whole gradient of a block's packs stays in registers over all its tiles: a warp has 16 * warp_down rows by
// 8 * warp_across columns of one pack. Where that leaves too few warps, `teams` of them take turns along the depth.
// They add up their sums at the end, and each phase of each block is one split of the whole sum.
//
// Shared memory: `stages` times a patch and the target as [positions][target_pitch], then the table of positions.
#pragma once

#include "thin/patch.cuh"

namespace jaxconv {

template <class C>
struct ThinWeight : PatchBlock<C> {
  using Block = PatchBlock<C>;
  using Fragments = PatchFragments<C, C::warp_down, true>;
  using In = typename C::In;
  static constexpr int slices = round_up(ceil_div(C::positions, Block::slice_depth), C::teams);
  static constexpr int length = slices * Block::slice_depth, itemsize = sizeof(In);
  static constexpr int staged_columns = 8 * C::warp_across * C::column_sections;  // Of one pack.
  static_assert(C::patch_bytes + length * C::target_pitch * itemsize <= C::stage_bytes);
  static_assert(C::stages * C::stage_bytes + 4 * length <= C::shared_bytes);

  JAXCONV_INLINE void load_target(u32 to, const typename Block::Tile& tile) const {
    constexpr int vectors = staged_columns / C::target_vector;
    share_out<C, length * C::packs * vectors>([&](u32 piece) {
      const int column = take_digit(piece, vectors) * C::target_vector, pack = take_digit(piece, C::packs);
      const auto position = tile.position(piece), phase = Block::Place::phase(column / C::slice);
      const int own = this->first_column + (C::phases > 1 ? column % C::slice : column);
      const bool has_column = phase.exists && own < Block::pack_columns;
      const int channel = (this->first_pack + pack) * Block::pack_columns + own;
      this->template copy<!C::backward, C::target_vector>(
          to + (piece * C::target_pitch + pack * staged_columns + column) * itemsize,
          position.offset + phase.offset + channel, has_column ? channel : 0,
          position.exists_with(phase) && has_column);
    });
  }

  // The second operand's registers for 16 columns from `address`, of which the last 8 are not read if `half`.
  JAXCONV_INLINE void load_columns(u32 (&b)[4], u32 address, bool half) const {
    const u32 lane = this->lane;
    if constexpr (itemsize == 2) {
      ptx::load_matrices<true>(b, address + 2 * (lane % 16 * C::target_pitch + (half ? 0 : lane / 16 * 8)));
    } else {
#pragma unroll
      for (int i = 0; i < (half ? 2 : 4); ++i) {
        const u32 element = (i % 2 * 4 + lane % 4) * C::target_pitch + i / 2 * 8 + lane / 4;
        b[i] = as_operand<C>(ptx::load_shared<u32>(address + 4 * element));
      }
    }
  }

  // Leaves the totals with the first team. The others' sums pass through shared memory, as many at a time as fit.
  JAXCONV_INLINE void join_teams(float (&sums)[C::warp_down][C::warp_across][4], u32 team) const {
    using Fragment = Vector<float, 4>;
    constexpr int count = C::warp_down * C::warp_across, team_bytes = 16 * C::threads / C::teams;
    constexpr int batch = C::shared_bytes / (16 * C::threads);
    const auto own = [&](int i) { return sums[i / C::warp_across][i % C::warp_across]; };
    const auto staged = [&](int i) { return this->stages + 16 * (i % batch * C::threads + ptx::thread_index()); };
#pragma unroll
    for (int first = 0; first < count; first += batch) {
      ptx::sync_block();
#pragma unroll
      for (int i = first; i < first + batch; ++i) {
        if (i < count) ptx::store_shared(staged(i), convert_all<float, 4>(own(i)), team > 0);
      }
      ptx::sync_block();
#pragma unroll 1
      for (int other = 1; other < (team == 0 ? C::teams : 0); ++other) {
#pragma unroll
        for (int i = first; i < first + batch; ++i) {
          if (i >= count) continue;
          const auto more = ptx::load_shared<Fragment>(staged(i) + other * team_bytes);
#pragma unroll
          for (int e = 0; e < 4; ++e) own(i)[e] += more.at[e];
        }
      }
    }
  }

  JAXCONV_INLINE void run() const {
    u32 team = this->warp;
    const u32 first_row = take_digit(team, C::row_sections) * 16 * C::warp_down;
    const u32 first_column = take_digit(team, C::column_sections) * 8 * C::warp_across,
              pack = take_digit(team, C::packs);
    const Fragments rows(pack * Block::pack_channels * itemsize, first_row);
    float sums[C::warp_down][C::warp_across][4] = {};

    const auto load = [&](u32 stage, const auto& tile) {
      this->template load_patch<C::backward>(stage, tile);
      load_target(stage + C::patch_bytes, tile);
    };
    const auto compute = [&](u32 stage, const auto& tile) {
      const u32 columns = stage + C::patch_bytes + (pack * staged_columns + first_column) * itemsize;
#pragma unroll C::unrolled
      for (int turn = 0; turn < slices / C::teams; ++turn) {
        const u32 slice = turn * C::teams + team;
        u32 a[C::warp_down][4], b[4] = {};
        rows.load(a, stage + this->skew(tile) * itemsize, this->table, slice);
#pragma unroll
        for (int j = 0; j < C::warp_across; ++j) {
          if (j % 2 == 0)
            load_columns(b, columns + 32 * slice * C::target_pitch + 8 * j * itemsize, j + 1 == C::warp_across);
#pragma unroll
          for (int i = 0; i < C::warp_down; ++i)
            accumulate_product<C>(sums[i][j], a[i], b[j % 2 * 2], b[j % 2 * 2 + 1]);
        }
      }
    };
    this->for_tiles(load, [&] { Fragments::template write_table<length>(this->table); }, compute);

    if constexpr (C::teams > 1) join_teams(sums, team);
    if (team > 0) return;

    mend<C>(this->arguments, this->instance, sums, [&](int i) {
      const int e = take_digit(i, 4), j = take_digit(i, C::warp_across);
      const u32 column = first_column + 8 * j + this->lane % 4 * 2 + e % 2;
      return this->filter_offset(pack, first_row + rows.own_row(2 * i + e / 2), column);
    });
    auto* result = Epilogue<C>{this->arguments, this->instance, this->block * C::phases}.result();
#pragma unroll
    for (int i = 0; i < 2 * C::warp_down; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * C::warp_across; j += C::result_vector) {
        const u32 column = first_column + j / 2 * 8 + this->lane % 4 * 2 + j % 2;
        const auto offset = this->filter_offset(pack, first_row + rows.own_row(i), column);
        ptx::store_global(result + i64(C::phases > 1 ? column / C::slice : 0) * C::filter_elements + offset,
                          convert_all<typename Epilogue<C>::template Stored<0>, C::result_vector>(sums[i / 2][j / 2] +
                                                                                                  i % 2 * 2 + j % 2),
                          offset >= 0);
      }
    }
  }
};

template <ThinConfig C>
JAXCONV_INLINE void thin_weight(const Arguments& arguments) {
  ThinWeight<C>{{arguments}}.run();
}

}  // namespace jaxconv
