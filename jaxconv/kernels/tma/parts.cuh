// Splits float32 operands into bfloat16 parts, which wgmma takes in either major and multiplies without error.
//
// TMA fills a raw stage, with the layout of a bfloat16 stage at twice the size, and the producer's spare warps write
// each part of it to a plane with that bfloat16 layout.
#pragma once

#include "common/accumulate.cuh"
#include "common/ptx/memory.cuh"
#include "tma/slab.cuh"

namespace jaxconv {

constexpr int splitting_warps = 3;

// Calls body(part of the rows, part of the columns) for each product that matters, smallest first. Tensor cores
// truncate as they add, so small products would be lost on top of large ones.
template <int parts, class Body>
JAXCONV_INLINE void for_products(Body&& body) {
#pragma unroll
  for (int order = parts - 1; order >= 0; --order) {
#pragma unroll
    for (int part = 0; part <= order; ++part) body(part, order - part);
  }
}

// Writes each part of 8 values to its plane.
template <class C>
JAXCONV_INLINE void store_parts(u32 to, Vector<float, 4> (&values)[2]) {
#pragma unroll
  for (int part = 0; part < C::parts; ++part) {
    Vector<u32, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs.at[i] = take_part(values[i / 2].at[i % 2 * 2], values[i / 2].at[i % 2 * 2 + 1], part + 1 == C::parts);
    }
    ptx::store_shared(to + part * C::plane_bytes, pairs);
  }
}

// A warp takes pieces of 1 KiB of the raw slab, and a lane 8 values of each. It reads `ahead` pieces early, because
// wgmma keeps shared memory so busy that a read takes long.
template <class C, Slab slab, int ahead>
JAXCONV_INLINE void split_slab(u32 raw, u32 planes, u32 warp, u32 lane) {
  constexpr u32 raw_row_bytes = lesser(2 * slab.row_bytes, 128), across = raw_row_bytes / 32;
  constexpr u32 pieces = ceil_div(2 * slab.loaded_bytes(), 1024u), panel_pieces = slab.rows / 8;
  constexpr int rounds = ceil_div<int>(pieces, splitting_warps);
  // With wide rows, pairing row r with r ^ 5 keeps a quarter of a warp off its own banks, both reading and writing.
  const u32 row = across == 4 ? lane / 8 ^ lane / 4 % 2 * 5 : lane / across;
  const u32 from = swizzled(row * raw_row_bytes + lane % across * 32, raw_row_bytes);
  const u32 to = swizzled(row * slab.row_bytes + lane % across * 16, slab.row_bytes);
  using Floats = Vector<float, 4>;
  Floats values[ahead + 1][2] = {};
  const auto exists = [&](int round) { return round + 1 < rounds || warp + round * splitting_warps < pieces; };
#pragma unroll
  for (int round = -ahead; round < rounds; ++round) {
    if (const int next = round + ahead; next < rounds && exists(next)) {
      const u32 piece = raw + 1024 * (warp + next * splitting_warps);
      values[next % (ahead + 1)][0] = ptx::load_shared<Floats>(piece + from);
      values[next % (ahead + 1)][1] = ptx::load_shared<Floats>(piece + (from ^ 16));
    }
    if (round >= 0 && exists(round)) {
      // Two raw panels lie side by side in a plane's 128-byte rows.
      const u32 piece = warp + round * splitting_warps, panel = piece / panel_pieces;
      const u32 wide = 1024 * (panel / 2 * panel_pieces + piece % panel_pieces) + (to ^ panel % 2 * 64);
      store_parts<C>(planes + (slab.row_bytes < 128 ? 512 * piece + to : wide), values[round % (ahead + 1)]);
    }
  }
}

template <class C, int ahead>
JAXCONV_INLINE void split_stage(u32 raw, u32 planes, u32 warp, u32 lane) {
  constexpr u32 row_bytes = C::row_slab.bytes(), column_bytes = C::column_slab.bytes();
  split_slab<C, C::row_slab, ahead>(raw, planes, warp, lane);
#pragma unroll 1
  for (u32 offset = row_bytes; offset < C::plane_bytes; offset += column_bytes) {
    split_slab<C, C::column_slab, ahead>(raw + 2 * offset, planes + offset, warp, lane);
  }
  ptx::fence_async_proxy();
}

}  // namespace jaxconv
