// cp.async, ldmatrix and mma.sync. A copy lands only when a wait forces it to.
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "state.h"

namespace emulator {

void copy_async(u32 to, const void* from, u32 bytes, u32 read_bytes) {
  require(!read_bytes || reinterpret_cast<uintptr_t>(from) % bytes == 0, "a misaligned cp.async");
  const u32 step = bytes > 1 ? 2 : 1;
  for (u32 at = 0; at < read_bytes; at += step) check_global(static_cast<const char*>(from) + at, step, false);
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

// One lane's sums of products. element(registers, i) reads the i-th value that they hold.
template <class Sum, int depth, class Element>
std::array<Sum, 4> products(const u32* a, u32 b0, u32 b1, Element element) {
  auto& values = self().warp().values;
  u32* own = values[self().lane()];
  std::memcpy(own, a, 16);
  own[4] = b0, own[5] = b1;
  with_warp("the rest of its warp, in mma", [&] {
    constexpr int run = depth > 4 ? depth / 8 : 1;  // The values that a lane has in a row.
    Sum rows[24][depth];                            // a's, then b's columns.
    for (int i = 0; i < 24; ++i) {
      for (int k = 0; k < depth; ++k) {
        const int far = k / (4 * run), first = depth == 4 ? i / 8 * 2 : i < 16 ? i / 8 + 2 * far : 4 + far;
        rows[i][k] = element(values[i % 8 * 4 + k / run % 4] + first, k % run);
      }
    }
    for (int m = 0; m < 16; ++m) {
      for (int n = 0; n < 8; ++n) {
        Sum sum = 0;
        for (int k = 0; k < depth; ++k) sum += rows[m][k] * rows[16 + n][k];
        std::memcpy(values[m % 8 * 4 + n / 2] + 6 + (m / 8 * 2 + n % 2) * sizeof(Sum) / 4, &sum, sizeof(Sum));
      }
    }
  });
  std::array<Sum, 4> sums;
  std::memcpy(sums.data(), own + 6, sizeof(sums));
  return sums;
}

void mma(float* d, Type type, const u32* a, u32 b0, u32 b1) {
  const auto tf32 = [](const u32* bits, int) { return std::bit_cast<float>(*bits & ~0x1fffu); };
  const auto half = [=](const u32* bits, int i) { return widen(*bits >> 16 * i, type); };
  const auto sums = type == Type::tf32 ? products<float, 8>(a, b0, b1, tf32) : products<float, 16>(a, b0, b1, half);
  for (int i = 0; i < 4; ++i) d[i] = truncated_sum(d[i], sums[i]);
}

void mma(int* d, const u32* a, u32 b0, u32 b1) {
  const auto sums = products<int, 32>(a, b0, b1, [](const u32* bits, int i) { return int8_t(*bits >> 8 * i); });
  for (int i = 0; i < 4; ++i) d[i] = int(u32(d[i]) + u32(sums[i]));
}

void mma(double* d, const u32* a, u32 b0, u32 b1) {
  const auto whole = [](const u32* bits, int) { return std::bit_cast<double>(uint64_t(bits[1]) << 32 | bits[0]); };
  const auto sums = products<double, 4>(a, b0, b1, whole);
  for (int i = 0; i < 4; ++i) d[i] += sums[i];
}

}  // namespace emulator
