// The persistent pipeline of the Hopper kernels. It owns the stages, the barriers and the order of the tiles.
//
// One thread loads stages with TMA, and two or three consumer warpgroups multiply them with wgmma. They either share
// each tile, or form two teams that take alternate tiles, so that one's results leave while the other multiplies. The
// two blocks of a cluster take neighbouring tiles, and multicast the operand that they have in common.
//
// A kernel supplies `Tile`, made from the arguments, the index of a cluster's tile and the block's rank:
//   steps                       the number of stages that it takes
//   load(stage, barrier)        starts the loads of the current step, C::loaded_bytes in all
//   load_resident(to, barrier)  starts the loads of what stays for the block's life, if C::resident_bytes is not 0
//   prepare(consumer, stage)    may change a stage that has arrived
//   multiply(consumer, stage, resident, accumulate)
//   advance()                   moves on to the next step
//   finish(consumer)            stores the sums
//
// Shared memory: stages, resident operand, each consumer's patches, barriers.
#pragma once

#include "common/ptx/cluster.cuh"
#include "tma/consumer.cuh"

namespace jaxconv {

enum Map { row_map, column_map, result_map };

template <class C>
struct Pipeline {
  static constexpr int consumers = C::teams * C::row_groups * C::column_groups;
  static constexpr int cluster = C::cluster_rows * C::cluster_columns;
  static constexpr u32 resident_offset = C::stages * C::stage_bytes, staging_offset = resident_offset + C::resident_bytes;
  static constexpr u32 barriers_offset = staging_offset + consumers * Consumer<C>::bytes;
  static_assert(barriers_offset + 8 * (2 * C::stages + 1) <= C::shared_bytes && C::threads == 128 * (consumers + 1));

  // Registers a thread. Together they are what the launch gave the block.
  static constexpr int consumer_registers = consumers == 3 ? 152 : C::group_rows * C::group_columns > 128 * 160 ? 232 : 216;
  static constexpr int producer_registers = 65536 / C::threads / 8 * 8 * (consumers + 1) - consumers * consumer_registers;

  const Arguments& arguments;
  u32 base = ptx::shared_base();
  int rank = ptx::block_index() % cluster;
  u32 first, stride, end;  // This cluster's tiles.
  u32 stage = 0, parity = 0;

  JAXCONV_INLINE explicit Pipeline(const Arguments& arguments) : arguments(arguments) {
    const u32 index = ptx::block_index() / cluster;
    if constexpr (C::resident_bytes > 0) {
      // The stride is such that all of a block's tiles have one filter.
      const u32 instance = index / C::clusters;
      first = instance * C::tiles + index % C::clusters, stride = C::clusters, end = (instance + 1) * C::tiles;
    } else {
      first = index, stride = ptx::block_count() / cluster, end = arguments.instances * C::tiles;
    }
  }

  JAXCONV_INLINE u32 full(u32 index) const { return base + barriers_offset + 8 * index; }
  JAXCONV_INLINE u32 empty(u32 index) const { return full(C::stages + index); }
  JAXCONV_INLINE u32 resident_full() const { return full(2 * C::stages); }
  JAXCONV_INLINE u32 stage_address() const { return base + stage * C::stage_bytes; }

  JAXCONV_INLINE void advance() {
    if (++stage == C::stages) stage = 0, parity ^= 1;
  }
  JAXCONV_INLINE void skip(u32 steps) {
    parity ^= (stage + steps) / C::stages & 1;
    stage = (stage + steps) % C::stages;
  }

  JAXCONV_INLINE void initialize() const {
#pragma unroll
    for (int map = 0; map < (C::scatters ? 2 : 3); ++map) ptx::prefetch_map(arguments.maps[map]);
#pragma unroll
    for (int index = 0; index < C::stages; ++index) {
      ptx::barrier_init(full(index), 1);
      ptx::barrier_init(empty(index), 4 * Consumer<C>::team_groups * cluster);
    }
    ptx::barrier_init(resident_full(), 1);
    ptx::fence_barrier_init();
  }

  template <class Tile>
  JAXCONV_INLINE void produce() {
    if constexpr (C::resident_bytes > 0) Tile(arguments, first, rank).load_resident(base + resident_offset, resident_full());
    for (u32 index = first; index < end; index += stride) {
      Tile tile(arguments, index, rank);
#pragma unroll 1
      for (int step = 0; step < tile.steps; ++step, tile.advance(), advance()) {
        ptx::barrier_wait(empty(stage), parity ^ 1);
        ptx::barrier_arrive_expecting(full(stage), C::loaded_bytes);
        tile.load(stage_address(), full(stage));
      }
    }
  }

  // A stage is free once every warp of the team has read it, in both blocks of a cluster.
  JAXCONV_INLINE void release(u32 index, int lane) const {
    if constexpr (cluster == 1) {
      if (lane == 0) ptx::barrier_arrive(empty(index));
    } else {
      if (lane < cluster) ptx::barrier_arrive_at(empty(index), lane);
    }
  }

  template <class Tile>
  JAXCONV_INLINE void consume(int warp) {
    Consumer<C> consumer(warp, base + staging_offset);
    const auto pin = [](float& sum) { ptx::pin(sum); };
    if constexpr (C::resident_bytes > 0) ptx::barrier_wait(resident_full(), 0);
    int turn = 0;
    for (u32 index = first; index < end; index += stride, turn ^= C::teams - 1) {
      Tile tile(arguments, index, rank);
      if constexpr (C::teams > 1) {
        if (turn != consumer.team) {
          skip(tile.steps);
          continue;
        }
        // Without its turn, a team could be a whole ring ahead, where it would take an old phase for its own.
        if (index != first) ptx::sync_named(consumer.turn_barriers + turn, 128 * consumers);
      }
      if constexpr (C::may_be_empty) consumer.for_sums([](float& sum) { sum = 0; });
      u32 previous = 0;
#pragma unroll 1
      for (int step = 0; C::may_be_empty ? step < tile.steps : step == 0 || step < tile.steps; ++step) {
        ptx::barrier_wait(full(stage), parity);
        tile.prepare(consumer, stage_address());
        consumer.for_sums(pin);
        ptx::wgmma_fence();
        tile.multiply(consumer, stage_address(), base + resident_offset, step > 0);
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        if (step > 0) release(previous, consumer.lane);
        previous = stage;
        tile.advance();
        advance();
      }
      if constexpr (C::teams > 1) {
        if (index + stride < end) ptx::arrive_named(consumer.turn_barriers + 1 - turn, 128 * consumers);
      }
      ptx::wgmma_wait<0>();
      consumer.for_sums(pin);
      if (tile.steps > 0) release(previous, consumer.lane);
      tile.finish(consumer);
    }
    if constexpr (!C::scatters) {
      if (consumer.leads()) ptx::tma_store_wait<0>();
    }
  }

  static JAXCONV_INLINE void sync_all() { cluster > 1 ? ptx::sync_cluster() : ptx::sync_block(); }

  template <class Tile>
  JAXCONV_INLINE void run() {
    const int warp = ptx::warp_uniform(ptx::thread_index() / 32);
    if (warp == 0 && ptx::elect_one()) initialize();
    sync_all();
    if (warp >= 4 * consumers) {
      ptx::release_registers<producer_registers>();
      if (warp == 4 * consumers && ptx::elect_one()) produce<Tile>();
    } else {
      ptx::claim_registers<consumer_registers>();
      consume<Tile>(warp);
    }
    // A block must stay while the other may still arrive on its barriers.
    if constexpr (cluster > 1) {
      ptx::sync_warp();
      ptx::sync_cluster();
    }
  }
};

// The first row and column of a block's tile, from the index of its cluster's along each.
template <class C>
JAXCONV_INLINE int tile_row(int index, int rank) {
  return (index * C::cluster_rows + rank % C::cluster_rows) * C::row_groups * C::group_rows;
}
template <class C>
JAXCONV_INLINE int tile_column(int index, int rank) {
  return (index * C::cluster_columns + rank % C::cluster_columns) * C::column_groups * C::group_columns;
}

}  // namespace jaxconv
