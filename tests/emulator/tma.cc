// Tensor maps, with the driver's checks as cuda.h states them, and the copies that they describe.
#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "state.h"

namespace emulator {
namespace {

constexpr u32 valid_mark = 0x7e50f3a9;

struct Map {
  unsigned char* base;
  u64 launcher_clears_a_bit_here;
  u64 strides[5];  // The first is the size of an element.
  u32 extents[5], mark;
  unsigned short box[5], span;
  short lower[3], upper[3];
  unsigned char steps[5], rank;
  bool is_im2col, rounds_to_tf32;

  u32 row_bytes() const { return box[0] * strides[0]; }
  u32 rows() const {
    u32 product = 1;
    for (int d = 1; d < (is_im2col ? 2 : rank); ++d) product *= box[d];
    return product;
  }

  // Null outside the tensor.
  unsigned char* locate(const long* at) const {
    unsigned char* address = base;
    for (int d = 0; d < rank; ++d) {
      if (at[d] < 0 || at[d] >= extents[d]) return nullptr;
      address += at[d] * strides[d];
    }
    return address;
  }
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

bool fill(Map& map, CUtensorMapDataType type, u32 rank, void* base, const cuuint64_t* extents,
          const cuuint64_t* strides, const cuuint32_t* steps, u32 inner_box, CUtensorMapSwizzle swizzle) {
  const bool is_narrow = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  map.rounds_to_tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  const bool is_byte = type == CU_TENSOR_MAP_DATA_TYPE_UINT8;
  bool valid =
      (is_byte || is_narrow || map.rounds_to_tf32 || type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32) && rank >= 1 && rank <= 5;
  map.base = static_cast<unsigned char*>(base), map.rank = rank, map.mark = valid_mark;
  map.strides[0] = is_byte ? 1 : is_narrow ? 2 : 4, map.span = 16 << swizzle, map.box[0] = inner_box;
  for (u32 d = 0; valid && d < rank; ++d) {
    map.extents[d] = extents[d], map.steps[d] = steps[d];
    valid = extents[d] >= 1 && extents[d] <= 1u << 31 && steps[d] >= 1 && steps[d] <= 8;
    if (d > 0) map.strides[d] = strides[d - 1], valid &= strides[d - 1] % 16 == 0 && strides[d - 1] < 1ull << 40;
  }
  // The hardware also takes rows narrower than the swizzle. No kernel uses them, so they are not modelled.
  return valid && reinterpret_cast<uintptr_t>(base) % 16 == 0 && inner_box <= 256 && map.row_bytes() == map.span;
}

// The rows of one copy: the coordinates of each one's first element.
struct Copy {
  Map map;
  std::vector<std::array<long, 5>> rows;

  Copy(const void* opaque, u32 address, int rank, const int* start, const unsigned short* tap, bool writes) {
    std::memcpy(&map, opaque, sizeof map);
    require(map.mark == valid_mark && map.rank == rank && map.is_im2col == bool(tap),
            "an invalid tensor map for this copy");
    require(address % 128 == 0 && start[0] * map.strides[0] % 16 == 0, "a misaligned TMA copy");
    long last[5];
    for (int d = 0; d < rank; ++d) last[d] = map.extents[d] - 1;
    const auto& parameter = *cluster->parameter;
    bool inside = false;
    for (int i = writes ? parameter.result : 0; i < parameter.max_buffers; ++i) {
      inside |= map.base == parameter.buffer(i) && map.locate(last) + map.strides[0] <= map.base + parameter.bytes(i);
    }
    require(inside, "an invalid tensor map: it reaches out of bounds of its buffer");

    std::array<long, 5> at{};
    std::copy_n(start, rank, at.begin());
    for (int d = 1; tap && d < rank - 1; ++d) {
      require(at[d] >= map.lower[d - 1] && at[d] < long(map.extents[d]) + map.upper[d - 1],
              "an im2col load starts outside its bounding box");
      require(tap[d - 1] < 1 << (rank == 3 ? 16 : rank == 4 ? 8 : 5), "an im2col offset is out of range");
    }
    for (u32 row = 0; row < map.rows(); ++row) {
      rows.push_back(at);
      for (int d = 1; tap && d < rank - 1; ++d) rows.back()[d] += tap[d - 1];
      for (int d = 1; d < rank; ++d) {
        at[d] += map.steps[d];
        if (d == rank - 1 || at[d] < (tap ? long(map.extents[d]) + map.upper[d - 1] : start[d] + map.box[d])) break;
        at[d] = tap ? map.lower[d - 1] : start[d];
      }
    }
  }

  u32 bytes() const { return rows.size() * map.span; }

  // Calls visit(shared address, element or null) for each element.
  template <class Visit>
  void each(u32 address, Visit visit) const {
    for (auto at : rows) {
      for (int i = 0; i < map.box[0]; ++i, ++at[0], address += map.strides[0]) {
        visit(swizzled(address, map.span), map.locate(at.data()));
      }
    }
  }
};

}  // namespace

void tma_load(u32 to, const void* map, u32 barrier, int rank, const int* at, const unsigned short* tap, u32 blocks) {
  const Copy copy(map, to, rank, at, tap, false);
  require(blocks >> cluster->blocks.size() == 0, "a multicast to a block outside the cluster");
  for (Block& block : cluster->blocks) {
    if (blocks ? !(blocks >> block.rank & 1) : &block != self().block) continue;
    std::memset(block.async_write(to, copy.bytes()), 0xff, copy.bytes());
    cluster->loads.push_back([copy, to, barrier, &block] {
      const u32 size = copy.map.strides[0];
      copy.each(to, [&](u32 address, const unsigned char* element) {
        u32 bits = 0;
        if (element) std::memcpy(&bits, element, size);
        if (copy.map.rounds_to_tf32) bits = round_to_tf32(bits);
        std::memcpy(block.bytes(address, size), &bits, size);
      });
      block.deliver(barrier, copy.bytes());
    });
  }
}

// It moves nothing, but its coordinates must be legal.
void tma_prefetch(const void* map, int rank, const int* at, const unsigned short* tap) {
  Copy(map, 0, rank, at, tap, false);
}

void tma_store(const void* map, u32 from, int rank, const int* at) {
  require(std::all_of(at, at + rank, [](int coordinate) { return coordinate >= 0; }),
          "a TMA store at a negative place");
  const auto finish = [copy = Copy(map, from, rank, at, nullptr, true), from, block = self().block] {
    copy.each(from, [&](u32 address, unsigned char* element) {
      const unsigned char* staged = block->async_read(address, copy.map.strides[0]);
      if (element) std::memcpy(element, staged, copy.map.strides[0]);
    });
  };
  self().stores.push_back({self().store_groups, finish});
}

void tma_store_commit() { ++self().store_groups; }

void tma_store_wait(int pending) {
  auto& stores = self().stores;
  for (; !stores.empty() && stores[0].group + pending < self().store_groups; stores.erase(stores.begin())) {
    stores[0].finish();
  }
}

}  // namespace emulator

extern "C" CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                           const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                           const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                           CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  emulator::Map map{};
  bool valid = emulator::fill(map, type, rank, base, extents, strides, steps, box[0], swizzle);
  for (unsigned d = 0; valid && d < rank; ++d)
    map.box[d] = box[d], valid = box[d] >= 1 && box[d] <= 256 && steps[d] == 1;
  std::memcpy(out, &map, sizeof map);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

extern "C" CUresult cuTensorMapEncodeIm2col(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                            const cuuint64_t* extents, const cuuint64_t* strides, const int* lower,
                                            const int* upper, cuuint32_t channels, cuuint32_t pixels,
                                            const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                            CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  emulator::Map map{};
  bool valid = rank >= 3 && emulator::fill(map, type, rank, base, extents, strides, steps, channels, swizzle);
  const int limit = rank == 3 ? 32768 : rank == 4 ? 128 : 16;
  for (unsigned d = 0; valid && d < rank - 2; ++d) {
    map.lower[d] = lower[d], map.upper[d] = upper[d];
    valid = std::min(lower[d], upper[d]) >= -limit && std::max(lower[d], upper[d]) < limit &&
            lower[d] < long(extents[d + 1]) + upper[d];
  }
  map.is_im2col = true, map.box[1] = pixels;
  std::memcpy(out, &map, sizeof map);
  return valid && pixels >= 1 && pixels <= 1024 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
