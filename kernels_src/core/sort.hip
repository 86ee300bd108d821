// A stable counting sort by one digit, within a block.
#pragma once

#include "core/team.hip"

namespace cupyloss {

// The block has one thread for each of the kDigits digits, and kCounterBytes of shared memory.
template <int kDigits>
struct BlockSort {
  static constexpr int kWaves = kDigits / kWave, kDepth = 4;
  static constexpr int kCounterBytes = kWaves * kDigits * sizeof(u32);
  static constexpr int kLeftOut = -1;

  struct Range {
    u32 start, count, total;  // Of this thread's digit, and the count of all.
  };

  // Sorts items [0, count) with digits of `bits` bits.
  //   fetch(numbers, items)   loads kDepth items at once
  //   digit_of(item)          is the digit, or kLeftOut
  //   place(slot, item)       puts the item in its sorted position
  // It ends with a barrier.
  template <class Item, class Fetch, class Digit, class Place>
  DEVICE static Range run(u32* counters, int count, int bits, const Fetch& fetch,
                          const Digit& digit_of, const Place& place) {
    const int thread = thread_in_block(), lane = thread % kWave;
    UNROLL for (int wave = 0; wave < kWaves; ++wave) counters[wave * kDigits + thread] = 0;
    __syncthreads();

    // Each wave takes a consecutive share, in order: that is what makes the sort stable.
    u32* const own = counters + thread / kWave * kDigits;
    const int share = (count + kDigits - 1) / kDigits * kWave;
    const int begin = thread / kWave * share, end = lesser(begin + share, count);
    const auto for_each = [&](const auto& visit) {
      for (int first = begin; first < end; first += kDepth * kWave) {
        int numbers[kDepth];
        Item items[kDepth];
        UNROLL for (int i = 0; i < kDepth; ++i) {
          numbers[i] = lesser(first + i * kWave + lane, end - 1);
        }
        fetch(numbers, items);
        UNROLL for (int i = 0; i < kDepth; ++i) {
          visit(first + i * kWave + lane < end ? digit_of(items[i]) : kLeftOut, items[i]);
        }
      }
    };
    for_each([&](int digit, const Item&) {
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

    for_each([&](int digit, const Item& item) {
      const bool takes_part = digit != kLeftOut;
      LaneMask alike = ballot(takes_part);
      if (alike == 0) return;
      for (int bit = 0; bit < bits; ++bit) {
        const bool is_set = digit >> bit & 1;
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

// The first position in [begin, end) whose key is not below `key`.
template <class Key, class Index>
DEVICE Index lower_bound(const Key* keys, Index begin, Index end, Key key) {
  while (begin < end) {
    const Index middle = begin + (end - begin) / 2;
    if (keys[middle] < key) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

}  // namespace cupyloss
