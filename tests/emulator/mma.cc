// cp.async, ldmatrix and mma.sync. A copy lands only when a wait forces it to.
#include <bit>
#include <cstdint>
#include <cstring>

#include "state.h"

namespace emulator {

void copy_async(u32 to, const void* from, u32 bytes, u32 read_bytes) {
  require(!read_bytes || reinterpret_cast<uintptr_t>(from) % bytes == 0, "a misaligned cp.async");
  for (u32 at = 0; at < read_bytes; at += 2) check_global(static_cast<const char*>(from) + at, 2, false);
  void* place = shared(to, bytes, true);
  std::memset(place, 0xff, bytes);
  const auto land = [=] { std::memcpy(std::memset(place, 0, bytes), from, read_bytes); };
  self().copies.push_back({self().copy_groups, land});
}

void copy_commit() { ++self().copy_groups; }

void copy_wait(int pending) {
  std::erase_if(self().copies, [&](const Pending& copy) {
    return copy.group + pending < self().copy_groups && (copy.finish(), true);
  });
}

// A lane's inputs and its results have places of their own, because it may come again before another has left.
void load_matrices(u32* matrices, u32 row, bool transposed) {
  auto& values = self().warp().values;
  std::memcpy(values[self().lane()], shared(row, 16, false), 16);
  with_warp("the rest of its warp, in ldmatrix", [&] {
    const auto element = [&](int matrix, int i, int j) {
      if (transposed) std::swap(i, j);
      return values[8 * matrix + i][j / 2] >> 16 * (j % 2) & 0xffff;
    };
    for (int lane = 0; lane < 32; ++lane) {
      for (int m = 0; m < 4; ++m) {
        values[lane][6 + m] = element(m, lane / 4, lane % 4 * 2) | element(m, lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  });
  std::memcpy(matrices, values[self().lane()] + 6, 16);
}

void mma(float* d, Type type, const u32* a, u32 b0, u32 b1) {
  auto& values = self().warp().values;
  u32* own = values[self().lane()];
  std::memcpy(own, a, 16);
  own[4] = b0, own[5] = b1;
  with_warp("the rest of its warp, in mma", [&] {
    const int pair = type == Type::tf32 ? 1 : 2, depth = 8 * pair;
    float rows[24][16];  // a's, then b's columns.
    for (int i = 0; i < 24; ++i) {
      for (int k = 0; k < depth; ++k) {
        const int far = k / (4 * pair);
        const u32 bits = values[i % 8 * 4 + k / pair % 4][i < 16 ? i / 8 + 2 * far : 4 + far];
        rows[i][k] = pair == 1 ? std::bit_cast<float>(bits & ~0x1fffu) : widen(bits >> 16 * (k % 2), type);
      }
    }
    for (int m = 0; m < 16; ++m) {
      for (int n = 0; n < 8; ++n) {
        float sum = 0;
        for (int k = 0; k < depth; ++k) sum += rows[m][k] * rows[16 + n][k];
        values[m % 8 * 4 + n / 2][6 + m / 8 * 2 + n % 2] = std::bit_cast<u32>(sum);
      }
    }
  });
  for (int i = 0; i < 4; ++i) d[i] = truncated_sum(d[i], std::bit_cast<float>(own[6 + i]));
}

}  // namespace emulator
