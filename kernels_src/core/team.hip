// Reductions and scans among threads, in a fixed order, at either wave size.
// A block is always whole waves, and all its threads must take part.
#pragma once

#include "core/storage.hip"

namespace cupyloss {

constexpr int kMaxWaves = 1024 / kWave;

DEVICE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }
DEVICE int block_threads() { return blockDim.x * blockDim.y; }

DEVICE int first_lane(LaneMask lanes) { return count_lanes(~lanes & (lanes - 1)); }

// How many of `lanes` come before this thread's own.
DEVICE int count_earlier(LaneMask lanes) {
  return count_lanes(lanes & ((LaneMask(1) << thread_in_block() % kWave) - 1));
}

// The value of the lane whose number differs by `mask`. Members that go unused are not sent.
template <class T>
DEVICE T exchange(const T& value, int mask) {
  struct Words {
    u32 word[sizeof(T) / 4];
  };
  Words words = bit_cast<Words>(value);
  UNROLL for (u32& word : words.word) word = shuffle_xor(word, mask);
  return bit_cast<T>(words);
}

// Merges each aligned group of `lanes` lanes, a power of two. Every lane gets its group's result.
template <int kMask = 1, class T, class Merge>
DEVICE T wave_reduce(const T& value, int lanes, const Merge& merge) {
  if constexpr (kMask < kWave) {
    if (kMask < lanes)
      return wave_reduce<2 * kMask>(merge(value, exchange(value, kMask)), lanes, merge);
  }
  return value;
}

// Every wave's `value`, in shared memory. A barrier must come between reading and the next call.
template <class T>
DEVICE const T* from_each_wave(const T& value) {
  __shared__ Vector storage[kMaxWaves * sizeof(T) / sizeof(Vector)];
  T* const of_wave = reinterpret_cast<T*>(storage);
  const u32 thread = thread_in_block();
  if (thread % kWave == 0) of_wave[thread / kWave] = value;
  __syncthreads();
  return of_wave;
}

// Merges each team of `lanes` consecutive threads: a power of two within a wave, or any number of
// whole waves. Every thread gets its team's result. `T{}` must be neutral.
template <class T, class Merge>
DEVICE T team_reduce(T value, int lanes, const Merge& merge) {
  value = wave_reduce(value, lesser(lanes, kWave), merge);
  if (lanes <= kWave) return value;

  const T* const of_wave = from_each_wave(value);
  const int thread = thread_in_block(), waves = lanes / kWave;
  int group = 2;
  while (group < waves) group *= 2;
  const int first = lanes == block_threads() ? 0 : threadIdx.y * waves, own = thread & (group - 1);
  value = T{};
  if (own < waves) value = of_wave[first + own];
  __syncthreads();
  return wave_reduce(value, group, merge);
}

// Merges a whole block for its first thread alone, so that the other waves are done sooner. A
// barrier must come before the next merge of a `T`.
template <class T, class Merge>
DEVICE T block_reduce(T value, const Merge& merge) {
  value = wave_reduce(value, kWave, merge);
  const T* const of_wave = from_each_wave(value);
  const u32 thread = thread_in_block();
  // The ballot shows the compiler that a wave leaves as a whole.
  if (!ballot(thread < kWave)) return value;
  value = T{};
  if (thread * kWave < u32(block_threads())) value = of_wave[thread];
  return wave_reduce(value, kMaxWaves, merge);
}

// Merges a cluster's kBlocks values, each of which all threads of its block have.
template <int kBlocks, class T, class Merge>
DEVICE T cluster_reduce(T value, const Merge& merge) {
  __shared__ Vector storage[(sizeof(T) - 1) / sizeof(Vector) + 1];
  T& own = *reinterpret_cast<T*>(storage);
  if (thread_in_block() == 0) own = value;
  Cluster<kBlocks>::barrier();
  value = Cluster<kBlocks>::in_block(thread_in_block(), own);
  // No block may change its value, or end, while another has yet to read it.
  Cluster<kBlocks>::barrier();
  return wave_reduce(value, kBlocks, merge);
}

// The sum of `value` over the threads before this one; `total` gets the sum over all. With kApart,
// a power of two within a wave, there are that many sums, each over every kApart-th thread.
template <int kApart = 1, class Count>
DEVICE Count block_prefix(Count value, Count& total) {
  __shared__ Count of_wave[kMaxWaves][kApart];
  const int thread = thread_in_block();
  Count before = 0;
  UNROLL for (int mask = kApart; mask < kWave; mask *= 2) {
    const Count other = exchange(value, mask);
    if (thread & mask) before += other;
    value += other;
  }
  if (thread % kWave < kApart) of_wave[thread / kWave][thread % kApart] = value;
  __syncthreads();
  // Each wave adds up those totals for itself, with a lane for each.
  Count earlier = total = 0;
  NO_UNROLL for (int wave = thread % kWave / kApart; wave < block_threads() / kWave;
                 wave += kWave / kApart) {
    total += of_wave[wave][thread % kApart];
    if (wave < thread / kWave) earlier += of_wave[wave][thread % kApart];
  }
  UNROLL for (int mask = kApart; mask < kWave; mask *= 2) {
    total += exchange(total, mask);
    earlier += exchange(earlier, mask);
  }
  before += earlier;
  __syncthreads();
  return before;
}

// True in the last block of the grid to get here, which then sees what the first thread of every
// block has written. `arrivals` starts at 0. The fences write back the L2 cache on gfx942, so this
// suits only small grids that store little.
DEVICE bool is_last_block(u32& arrivals) {
  __shared__ bool is_last;
  if (thread_in_block() == 0) {
    __threadfence();
    is_last = atomicAdd(&arrivals, 1u) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last) __threadfence();
  return is_last;
}

}  // namespace cupyloss
