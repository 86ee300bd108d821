// A stable counting sort by one digit, within a block.
#pragma once

#include "core/team.hip"

namespace cupyloss {

// The block has one thread for each of the kDigits digits, and kCounterBytes of shared memory.
// Up to kDepth items a thread are fetched once; more are fetched for counting, and again to move.
template <int kDigits, int kDepth>
struct BlockSort {
  static constexpr int kWaves = kDigits / kWave;
  static constexpr int kCounterBytes = kWaves * kDigits * sizeof(u32);
  static constexpr int kLeftOut = -1;

  struct Range {
    u32 start, count, total;  // Of this thread's digit, and the count of all.
  };

  // Sorts items [0, count).
  //   fetch(numbers, items)   loads kDepth items at once
  //   digit_of(item)          is the digit, or kLeftOut
  //   place(slot, item)       puts the item in its sorted position
  // It ends with a barrier.
  template <class Item, class Fetch, class Digit, class Place>
  DEVICE static Range run(u32* counters, int count, const Fetch& fetch, const Digit& digit_of,
                          const Place& place) {
    const int thread = thread_in_block(), lane = thread % kWave;
    UNROLL for (int wave = 0; wave < kWaves; ++wave) counters[wave * kDigits + thread] = 0;
    __syncthreads();

    // Each wave takes a consecutive share, in order: that is what makes the sort stable.
    u32* const own = counters + thread / kWave * kDigits;
    const int share = (count + kDigits - 1) / kDigits * kWave;
    const int begin = thread / kWave * share, end = lesser(begin + share, count);
    Item items[kDepth];
    const auto for_each = [&](bool fetches, const auto& visit) {
      // Every wave loops alike, which lets the compiler see that the ballots cannot diverge.
      for (int done = 0; done < share; done += kDepth * kWave) {
        const int first = begin + done + lane;
        if (fetches) {
          int numbers[kDepth];
          UNROLL for (int i = 0; i < kDepth; ++i) numbers[i] = lesser(first + i * kWave, count - 1);
          fetch(numbers, items);
        }
        UNROLL for (int i = 0; i < kDepth; ++i) {
          visit(first + i * kWave < end ? digit_of(items[i]) : kLeftOut, items[i]);
        }
      }
    };
    for_each(true, [&](int digit, const Item&) {
      if (digit != kLeftOut) atomicAdd(own + digit, 1u);
    });
    __syncthreads();

    Range range{};
    UNROLL for (int wave = 0; wave < kWaves; ++wave) range.count +=
        counters[wave * kDigits + thread];
    u32 next = range.start = block_prefix(range.count, range.total);
    UNROLL for (int wave = 0; wave < kWaves; ++wave) {
      const u32 of_wave = counters[wave * kDigits + thread];
      counters[wave * kDigits + thread] = next;
      next += of_wave;
    }
    __syncthreads();

    for_each(share > kDepth * kWave, [&](int digit, const Item& item) {
      const bool takes_part = digit != kLeftOut;
      LaneMask alike = ballot(takes_part);
      if (alike == 0) return;
      UNROLL for (int bit = 1; bit < kDigits; bit *= 2) {
        const bool is_set = digit & bit;
        const LaneMask set = ballot(is_set);
        alike &= is_set ? set : ~set;
      }
      const int rank = count_lanes(alike & ((LaneMask(1) << lane) - 1));
      const u32 base = takes_part ? own[digit] : 0;
      wave_barrier();
      if (takes_part) {
        if (rank == 0) own[digit] = base + count_lanes(alike);
        place(base + rank, item);
      }
      wave_barrier();
    });
    __syncthreads();
    return range;
  }
};

// For N wanted keys at once, the last position in [0, count) whose key is not above it, or 0.
// All N take the same number of steps, so their loads overlap.
template <int N, class Key, class Index>
DEVICE void search(const Key* keys, Index count, const Key (&wanted)[N], Index (&positions)[N]) {
  UNROLL for (Index& position : positions) position = 0;
  for (; count > 1; count -= count / 2) {
    UNROLL for (int i = 0; i < N; ++i) {
      if (keys[positions[i] + count / 2] <= wanted[i]) positions[i] += count / 2;
    }
  }
}

}  // namespace cupyloss
