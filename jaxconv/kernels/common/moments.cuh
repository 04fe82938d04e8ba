// The mean and the variance of each channel of the result, gathered while it is stored.
//
// A thread keeps the moments of its own values. The threads of a block merge theirs into the workspace, which is
// [instances, C::moment_parts, C::channels] records, and a second launch merges the parts. Every square is taken around
// a running mean, so a mean far from zero cancels nothing. The order is fixed throughout.
#pragma once

#include "common/epilogue.cuh"
#include "common/ptx/math.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/threads.cuh"

namespace jaxconv {

template <class Sum>
struct alignas(16) Moment {
  Sum count, mean, squares, unused;  // `squares` is the sum of the squared distances from the mean.

  JAXCONV_INLINE void merge(const Moment& other) {
    const Sum distance = other.mean - mean, share = count > 0 ? other.count * ptx::reciprocal(count + other.count) : 1;
    squares += other.squares + distance * (count * share) * distance;
    mean += distance * share;
    count += other.count;
  }
};

// A thread's moments of `width` channels.
template <class C, int width>
struct Moments {
  using Sum = typename C::Sum;
  using Record = Moment<Sum>;

  u32 count = 0;
  Sum mean[width] = {}, squares[width] = {};

  // each(take) calls take(values, exists) for some pixels. If these are the thread's first, `start` does the same
  // beforehand, for at least one that exists if any does, to put the mean near them.
  template <class Each, class Start>
  JAXCONV_INLINE void add(Each&& each, Start&& start) {
    if (count == 0) {
      start([&](const Sum* values, bool exists) {
#pragma unroll
        for (int i = 0; i < width; ++i) mean[i] = exists ? values[i] : mean[i];
      });
    }
    Sum sums[width] = {}, more_squares[width] = {};
    each([&](const Sum* values, bool exists) {
      count += exists;
#pragma unroll
      for (int i = 0; i < width; ++i) ptx::add_with_square(sums[i], more_squares[i], values[i] - mean[i], exists);
    });
    const Sum scale = ptx::reciprocal(Sum(greater(count, 1u)));
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const Sum shift = sums[i] * scale;
      mean[i] += shift, squares[i] += more_squares[i] - shift * sums[i];
    }
  }
  template <class Each>
  JAXCONV_INLINE void add(Each&& each) {
    add(each, each);
  }

  // Merges the moments of the `slots` threads that have this lane's channels. record_of(i) is the place of the i-th
  // among the instance's records, or -1 for none. All threads that `sync` joins take part.
  template <int lanes, int slots, u32 scratch_bytes, class RecordOf, class Sync>
  JAXCONV_INLINE void publish(const Arguments& arguments, i64 instance, int lane, int slot, RecordOf&& record_of,
                              u32 scratch, Sync&& sync) const {
    constexpr int batch = lesser<int>(width, scratch_bytes / (lanes * slots * sizeof(Record)));
    static_assert(batch > 0);
    const auto staged = [&](int i, int slot) {
      return scratch + ((i * slots + slot) * lanes + lane) * u32(sizeof(Record));
    };
    auto* records =
        static_cast<Record*>(arguments.buffers[Arguments::workspace]) + instance * C::moment_parts * C::channels;
#pragma unroll
    for (int first = 0; first < width; first += batch) {
      sync();
#pragma unroll
      for (int i = 0; i < lesser(batch, width - first); ++i) {
        if (slot < slots)
          ptx::store_shared(staged(i, slot), Record{Sum(count), mean[first + i], squares[first + i], 0});
      }
      sync();
#pragma unroll 1
      for (int i = slot; slot < slots && i < lesser(batch, width - first); i += slots) {
        Record all{};
#pragma unroll 8
        for (int other = 0; other < slots; ++other) all.merge(ptx::load_shared<Record>(staged(i, other)));
        const i64 record = record_of(first + i);
        ptx::store_global(records + record, all, record >= 0);
      }
    }
  }

  // The same for a whole block and its shared memory, and for neighbouring records, of which `wanted` exist.
  template <int lanes, int slots>
  JAXCONV_INLINE void publish(const Arguments& arguments, i64 instance, i64 record, int wanted, int lane,
                              int slot) const {
    publish<lanes, slots, C::shared_bytes>(
        arguments, instance, lane, slot, [&](int i) { return i < wanted ? record + i : -1; }, ptx::shared_base(),
        [] { ptx::sync_block(); });
  }
};

// The second launch, whose result is [instances, mean and variance, channels]. A block takes C::lanes channels.
template <class C>
JAXCONV_INLINE void merge_moments(const Arguments& arguments) {
  using Sum = typename C::Sum;
  using Record = Moment<Sum>;
  constexpr int slots = C::threads / C::lanes, blocks = ceil_div(C::channels, C::lanes);
  const int slot = ptx::thread_index() / C::lanes;
  const u32 staged = ptx::shared_base() + ptx::thread_index() * sizeof(Record);

  for (i64 block = ptx::block_index(); block < i64(blocks) * arguments.instances; block += ptx::block_count()) {
    const i64 instance = block / blocks, channel = block % blocks * C::lanes + ptx::thread_index() % C::lanes;
    const auto* records = static_cast<const Record*>(arguments.buffers[Arguments::workspace]) +
                          instance * C::moment_parts * C::channels + channel;
    Record all{};
#pragma unroll 8
    for (i64 first = 0; first < C::moment_parts; first += slots) {
      all.merge(ptx::load_global<Record>(records + (first + slot) * C::channels,
                                         channel < C::channels && first + slot < C::moment_parts));
    }
#pragma unroll
    for (int half = slots / 2; half > 0; half /= 2) {
      if (slot >= half && slot < 2 * half) ptx::store_shared(staged, all);
      ptx::sync_block();
      if (slot < half) all.merge(ptx::load_shared<Record>(staged + half * C::lanes * sizeof(Record)));
    }
    Sum* result = static_cast<Sum*>(arguments.buffers[C::statistics_buffer]) + instance * 2 * C::channels + channel;
    const bool writes = slot == 0 && channel < C::channels;
    ptx::store_global(result, all.mean, writes);
    ptx::store_global(result + C::channels, ptx::positive_part(all.squares / all.count), writes);
    ptx::sync_block();
  }
}

}  // namespace jaxconv
