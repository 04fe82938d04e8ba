// What the two kernels of the thin family share: a tile's patch of the source in shared memory, the fragments that are
// built from it, and the filter as a matrix. jaxconv/kernels/thin/patch.py fills in the config and describes it.
#pragma once

#include "common/accumulate.cuh"
#include "common/epilogue.cuh"
#include "common/geometry.cuh"
#include "common/mending.cuh"
#include "common/prologue.cuh"
#include "common/ptx/copy.cuh"
#include "common/ptx/mma.cuh"
#include "common/ptx/threads.cuh"

namespace jaxconv {

struct PatchAxis {
  int source, target, step, window, distance, start, phases, taps, stride, dilation, low;
  int tile, tiles, extent, pitch;
};

template <class C>
concept PatchConfig = requires {
  typename C::In;
  typename C::Index;
  are<const PatchAxis*>(C::axes);
  are<const int*>(C::margins);
  are<bool>(C::backward, C::merged, C::skewed, C::paired);
  are_counts(C::rank, C::groups, C::source_channels, C::columns, C::phases, C::pack, C::packs);
  are_counts(C::source_elements, C::filter_elements, C::source_vector, C::patch_bytes);
  are_counts(C::depth, C::positions, C::tiles, C::lead, C::line, C::lines);
};

// A pack's GEMM is cut into C::row_sections x C::column_sections of a warp's size.
template <class C>
concept ThinConfig = PatchConfig<C> && EpilogueConfig<C> && MendingConfig<C> && OperandsConfig<C> && requires {
  are<bool>(C::promotes, C::in_parts);
  are_counts(C::slice, C::warp_down, C::warp_across, C::row_sections, C::column_sections, C::teams, C::unrolled);
  are_counts(C::stages, C::stage_bytes, C::row_threads, C::target_vector, C::target_pitch, C::result_vector);
  are_counts(C::tile_blocks, C::threads, C::shared_bytes);
};

// Calls body(i) for every `step`-th of `count` items. All rounds but the last need no test, so their loads overlap.
template <int count, int step, int overlap, class Body>
JAXCONV_INLINE void for_every(u32 first, Body&& body) {
#pragma unroll overlap
  for (int round = 0; round < count / step; ++round) body(first + round * step);
  if (int(first) < count % step) body(first + count / step * step);
}

// Calls body(i) for this thread's share of `count` items.
template <class C, int count, int overlap = 8, class Body>
JAXCONV_INLINE void share_out(Body&& body) {
  for_every<count, C::threads, overlap>(ptx::thread_index() % C::threads, body);
}

// Calls body(row, column) for this thread's share. `span` threads take a row side by side, and each keeps to its column
// for many rows, which saves most of the work on addresses. With a span of 0 the threads run on from row to row.
template <class C, int rows, int columns, int span, int overlap, class Body>
JAXCONV_INLINE void share_rows(Body&& body) {
  if constexpr (span == 0) {
    share_out<C, rows * columns, overlap>([&](u32 i) { body(i / columns, i % columns); });
  } else {
    const u32 thread = ptx::thread_index() % C::threads;
    if (thread >= C::threads / span * span) return;
    for_every<columns, span, 4>(thread % span, [&](u32 column) {
      for_every<rows, C::threads / span, overlap>(thread / span, [&](u32 row) { body(row, column); });
    });
  }
}

// A block's share of the problem: some packs of groups, or a slice of one pack's columns, and every so many tiles.
template <class C>
struct PatchBlock {
  using In = typename C::In;
  using Index = typename C::Index;
  static constexpr int axes = C::rank + 1, last = C::rank, itemsize = sizeof(In), slice_depth = 32 / itemsize;
  static constexpr int pack_channels = C::pack * C::source_channels, pack_columns = C::pack * C::columns;
  static constexpr int window_row = pack_channels * C::axes[last].window, margin = C::margins[0],
                       depth_row = margin + window_row + C::margins[1];

  static constexpr int outermost = [] {  // The first axis along which the patch has more than one pixel.
    int a = 0;
    while (a < last && C::axes[a].extent == 1) ++a;
    return a;
  }();

  const Arguments& arguments;
  u32 work = ptx::block_index();  // The members that follow take its digits in turn.
  int first_column = take_digit(work, ceil_div(pack_columns, C::slice)) * C::slice;
  int first_pack = take_digit(work, C::groups / C::pack / C::packs) * C::packs;
  int block = take_digit(work, C::tile_blocks);
  i64 instance = work;
  u32 warp = ptx::warp_uniform(ptx::thread_index() / 32), lane = ptx::thread_index() % 32;
  u32 stages = ptx::shared_base(), table = stages + C::stages * C::stage_bytes;

  // What a position or a phase adds to a pixel of the target.
  struct Place {
    bool exists;
    Index offset = 0;
    int at[axes];

    template <class Coordinate>
    JAXCONV_INLINE Place(bool exists, Coordinate&& coordinate) : exists(exists) {
      Index pitch = C::groups * C::columns;
      unroll_down<axes>([&](auto a) {
        constexpr PatchAxis axis = C::axes[a];
        at[a] = coordinate(a, axis);
        offset += at[a] * pitch, pitch *= axis.target;
        if constexpr (axis.phases == 1 && axis.tile * axis.tiles > axis.target) this->exists &= at[a] < axis.target;
      });
    }

    static JAXCONV_INLINE Place phase(u32 index) {
      return Place(index < C::phases, [&](auto, PatchAxis axis) { return take_digit(index, axis.phases); });
    }

    JAXCONV_INLINE bool exists_with(const Place& other) const {
      bool inside = exists && other.exists;
      unroll<axes>([&](auto a) {
        constexpr PatchAxis axis = C::axes[a];
        if constexpr (axis.phases > 1 && i64(axis.tile) * axis.tiles * axis.phases > axis.target) {
          inside &= other.at[a] < axis.target - at[a];
        }
      });
      return inside;
    }
  };

  struct Tile {
    int origin[axes];

    JAXCONV_INLINE explicit Tile(u32 index) {
      unroll_down<axes>(
          [&](auto a) { origin[a] = take_digit(index, Constant<C::axes[a].tiles>()) * Constant<C::axes[a].tile>(); });
    }

    JAXCONV_INLINE Place position(u32 index) const {
      return Place(index < C::positions,
                   [&](auto a, PatchAxis axis) { return (origin[a] + take_digit(index, axis.tile)) * axis.phases; });
    }
  };

  // An element of the patch lies at the sum of these two offsets. Indices past the end repeat the last, so that the
  // zeros which they meet multiply nothing from outside the window.
  static JAXCONV_INLINE u32 position_offset(u32 position) {
    u32 offset = C::lead;
    position = lesser<u32>(position, C::positions - 1);
    unroll_down<axes>([&](auto a) {
      constexpr PatchAxis axis = C::axes[a];
      offset += take_digit(position, axis.tile) * axis.step * axis.pitch;
    });
    return offset * itemsize;
  }
  template <int run>
  static JAXCONV_INLINE u32 depth_offset(u32 depth) {
    depth = lesser<u32>(depth, C::depth - run);
    u32 offset = 0;
    if constexpr (depth_row > window_row) offset = take_digit(depth, depth_row) - margin, depth *= window_row;
    offset += take_digit(depth, pack_channels);
    unroll_down<axes>([&](auto a) {
      constexpr PatchAxis axis = C::axes[a];
      offset += take_digit(depth, axis.window) * axis.distance * axis.pitch;
    });
    return offset * itemsize;
  }

  static JAXCONV_INLINE bool is_in_window(u32 depth) {
    return depth < C::depth && (depth_row == window_row || depth % depth_row - margin < window_row);
  }

  // Where an element of a pack's matrix is in the instance's filter, or -1 if it is a structural zero.
  JAXCONV_INLINE Index filter_offset(int pack, u32 depth, u32 column) const {
    bool exists = is_in_window(depth) && column < C::phases * C::slice;
    if constexpr (depth_row > window_row) depth = depth / depth_row * window_row + depth % depth_row - margin;
    const u32 source = take_digit(depth, pack_channels), target = first_column + take_digit(column, C::slice);
    exists &= source / C::source_channels == target / C::columns;
    constexpr int features = C::backward ? C::source_channels : C::columns;
    const u32 channel = C::backward ? target % C::columns : source % C::source_channels;
    Index pitch = C::groups * features;
    Index offset = channel * pitch + (first_pack + pack) * (C::pack * features) + (C::backward ? source : target);
    pitch *= C::backward ? C::columns : C::source_channels;
    unroll_down<axes>([&](auto a) {
      constexpr PatchAxis axis = C::axes[a];
      u32 tap = take_digit(depth, axis.window);
      if constexpr (C::backward) {
        const u32 reach =
            take_digit(column, axis.phases) + axis.low - (axis.start + int(tap) * axis.distance) * axis.stride;
        tap = reach / axis.dilation;
        exists &= reach % axis.dilation == 0 && tap < axis.taps;
      } else if constexpr (axis.phases > 1) {
        tap -= take_digit(column, axis.phases) * axis.stride;
        exists &= tap < axis.taps;
      }
      offset += Index(tap) * pitch;
      pitch *= axis.taps;
    });
    return exists ? offset : -1;
  }

  // If the patch is `skewed`, its pitches are those of the source modulo 16 bytes, and it starts this many elements
  // late. Each row then lies as it does in memory, and can be copied 16 bytes at a time however odd its length.
  JAXCONV_INLINE u32 skew(const Tile& tile) const {
    if constexpr (!C::skewed) return 0;
    u32 offset = u32(instance) * u32(C::source_elements), pitch = C::groups * C::source_channels;
    unroll_down<axes>([&](auto a) {
      constexpr PatchAxis axis = C::axes[a];
      offset += (tile.origin[a] * axis.step + axis.start) * pitch, pitch *= axis.source;
    });
    return offset % C::source_vector;
  }

  // An operand with a prologue goes through registers.
  template <int index, int count>
  JAXCONV_INLINE void copy(u32 to, Index offset, int channel, bool exists) const {
    const Operand<C, index> operand{arguments, instance};
    if constexpr (Operand<C, index>::has_prologue) {
      ptx::store_shared(to, operand.template load<count>(Run<Index>{offset, exists, channel, true}));
    } else {
      ptx::copy_async<count * itemsize>(to, operand.start() + offset, exists);
    }
  }

  // A line of the patch is a pixel's channels or, if `merged`, a whole row.
  template <int index>
  JAXCONV_INLINE void load_patch(u32 to, const Tile& tile) const {
    constexpr int vectors = C::line / C::source_vector, channels = C::groups * C::source_channels;
    const int first_channel = first_pack * pack_channels;
    // Copies of 2 bytes go through registers, and wait for memory once for all that overlap.
    constexpr int overlap = C::source_vector * itemsize == 2 ? 24 : 8, row_lines = C::merged ? 1 : C::axes[last].extent;
    share_rows<C, C::lines / row_lines, row_lines * vectors, C::row_threads, overlap>([&](u32 row, u32 column) {
      u32 place = take_digit(column, vectors) * C::source_vector;
      const int channel = C::merged ? (place + (channels - 1) * C::lead) % channels : first_channel + place;
      Index offset = first_channel + place, pitch = channels, in_row = 0;
      bool inside = true;
      unroll_down<axes>([&](auto a) {
        constexpr PatchAxis axis = C::axes[a];
        const int first = tile.origin[a] * axis.step + axis.start;
        if constexpr (C::merged && a == last) {
          offset += Index(first) * channels - C::lead;
          in_row = Index(axis.source) * channels - offset;
          inside = C::skewed || (offset >= 0 && in_row > 0);
        } else {
          const int at = a == last ? column : a > outermost ? take_digit(row, axis.extent) : a == outermost ? row : 0;
          inside &= u32(first + at) < u32(axis.source);
          offset += (first + at) * pitch, place += at * axis.pitch;
        }
        pitch *= axis.source;
      });
      if constexpr (C::skewed) {
        const u32 early = (place += skew(tile)) % C::source_vector;
        const u32 count = inside * lesser<Index>(greater<Index>(in_row + early, 0), C::source_vector);
        const In* source = Operand<C, index>{arguments, instance}.start();
        ptx::copy_async_start(to + (place - early) * itemsize, source + offset - early, count * itemsize);
      } else {
        copy<index, C::source_vector>(to + place * itemsize, offset, channel, inside);
      }
    });
  }

  // Calls load(stage, tile) and later compute(stage, tile) for each of the block's tiles. `start` runs while the first
  // loads are under way, and a barrier follows it.
  template <class Load, class Start, class Compute>
  JAXCONV_INLINE void for_tiles(Load&& load, Start&& start, Compute&& compute) const {
    constexpr int ahead = C::stages - 1;
    const int count = ceil_div(C::tiles - block, C::tile_blocks);
    const auto stage = [&](u32 turn) { return stages + turn % C::stages * C::stage_bytes; };
#pragma unroll 1
    for (int turn = -ahead; turn < count; ++turn) {
      // This barrier frees the stage of the last turn and, with more than one stage, publishes that of this turn.
      if constexpr (ahead > 0) ptx::copy_wait<greater(ahead - 1, 0)>();
      ptx::sync_block();
      if (turn + ahead < count) load(stage(turn + ahead), Tile(block + (turn + ahead) * C::tile_blocks));
      ptx::copy_commit();
      if (turn == -ahead) start();
      if constexpr (ahead == 0) ptx::copy_wait<0>(), ptx::sync_block();
      if (turn >= 0) compute(stage(turn), Tile(block + turn * C::tile_blocks));
    }
  }
};

// `count` fragments of mma's first operand, one below the other. Their rows are positions and their depth the window's
// elements, or the other way round if `transposed`. A table in shared memory has the offset of each place of the depth.
//
// If the patch is `paired`, a lane reads two of the window's elements as one word. Untransposed, the table then has a
// mask in place of every other offset, which clears the margins. Transposed, the word serves the lane's two rows.
template <class C, int count, bool transposed>
struct PatchFragments {
  using Block = PatchBlock<C>;
  using In = typename C::In;
  // ldmatrix needs 16 aligned bytes of channels, and cannot transpose 32-bit values.
  static constexpr bool matrices = Block::pack_channels * sizeof(In) % 16 == 0 && !(transposed && sizeof(In) == 4);
  static constexpr bool words = C::paired && !matrices;
  static constexpr int run = matrices ? 16 / sizeof(In) : words ? 2 : 1;

  u32 rows[count][2], lane = ptx::thread_index() % 32;

  template <int length>
  static JAXCONV_INLINE void write_table(u32 table) {
    share_out<C, length>([&](u32 i) {
      const u32 mask = Block::is_in_window(i - 1) * 0xffffu | Block::is_in_window(i) * 0xffff0000u;
      const u32 entry = words && i % 2 ? mask : Block::template depth_offset<run>(i);
      ptx::store_shared(table + 4 * i, transposed ? Block::position_offset(i) : entry);
    });
  }

  // The i-th of the rows for which this lane gets the sums.
  JAXCONV_INLINE u32 own_row(int i) const {
    return i / 2 * 16 + (words && transposed ? lane / 4 * 2 + i % 2 : i % 2 * 8 + lane / 4);
  }

  JAXCONV_INLINE PatchFragments(u32 start, u32 first_row) {
#pragma unroll
    for (int i = 0; i < 2 * count; ++i) {
      const u32 row = first_row + (matrices ? i / 2 * 16 + (transposed ? lane & 8 : lane % 16) : own_row(i));
      rows[i / 2][i % 2] = start + (transposed ? Block::template depth_offset<run>(row) : Block::position_offset(row));
    }
  }

  // A register for each of two rows, from the table's entries for its one or two elements.
  static JAXCONV_INLINE void gather(u32* registers, u32 upper, u32 lower, u32 first, u32 second) {
    if constexpr (words && transposed) {
      const u32 one = ptx::load_shared<u32>(upper + first), other = ptx::load_shared<u32>(upper + second);
      registers[0] = ptx::halves(one, other, false), registers[1] = ptx::halves(one, other, true);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u32 row = i ? lower : upper;
        if constexpr (words || sizeof(In) == 4) {
          registers[i] = ptx::load_shared<u32>(row + first) & (Block::depth_row > Block::window_row ? second : ~0u);
        } else {
          registers[i] = ptx::load_shared<u16>(row + first) | u32(ptx::load_shared<u16>(row + second)) << 16;
        }
      }
    }
  }

  JAXCONV_INLINE void load(u32 (&fragments)[count][4], u32 patch, u32 table, u32 slice) const {
    table += 4 * Block::slice_depth * slice;
    if constexpr (matrices) {
      patch += ptx::load_shared<u32>(table + 4 * (lane / 16 * run + (transposed ? lane % 8 : 0)));
#pragma unroll
      for (int i = 0; i < count; ++i) ptx::load_matrices<transposed>(fragments[i], patch + rows[i][0]);
    } else {
      constexpr int pair = 4 / sizeof(In);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto depths = ptx::load_shared<Vector<u32, pair>>(table + 4 * pair * (4 * half + lane % 4));
#pragma unroll
        for (int i = 0; i < count; ++i) {
          gather(fragments[i] + 2 * half, patch + rows[i][0], patch + rows[i][1], depths.at[0], depths.at[pair - 1]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * count; ++i) fragments[i / 4][i % 4] = as_operand<C>(fragments[i / 4][i % 4]);
  }
};

}  // namespace jaxconv
