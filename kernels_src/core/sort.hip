// Stable counting sorts by one digit, within a block, and a search of what is sorted.
#pragma once

#include "core/team.hip"

namespace cupyloss {

// Adds one to `counters[digit]` for each lane that takes part, and returns what it held before. The
// lanes go in order, which an atomic would not promise.
template <int kDigits, class Counter>
DEVICE u32 count_in_turn(Counter* counters, int digit, bool takes_part) {
  LaneMask alike = ballot(takes_part);
  UNROLL for (int bit = 1; bit < kDigits; bit *= 2) alike &= lanes_that_agree(digit, bit);
  const int earlier = count_earlier(alike);
  const u32 before = takes_part ? counters[digit] : 0;
  wave_barrier();
  if (takes_part && earlier == 0) counters[digit] = Counter(before + count_lanes(alike));
  wave_barrier();
  return before + earlier;
}

// Shared memory for a sort of fewer than 2^16 items that are all in registers. Each wave has a
// consecutive share of them, and each thread looks after kOwn consecutive digits.
template <int kThreads, int kDigits>
struct DigitCounters {
  static constexpr int kOwn = kDigits / kThreads;

  struct Ranges {
    Pack<u16, kOwn> starts, ends;
    u32 total;
  };

  // The number of this thread's item `i`, where each has `depth`.
  DEVICE static int position(int i, int depth) {
    const u32 thread = thread_in_block(), lane = thread % kWave;
    return int((thread - lane) * depth + lane) + i * kWave;
  }

  // A barrier must come between any two of these steps.
  DEVICE void clear() { UNROLL for (auto& of_wave : words) of_wave[thread_in_block()] = 0; }

  // How many earlier items of the wave have this digit.
  DEVICE u32 rank(int digit, bool takes_part) {
    return count_in_turn<kDigits>(own_wave(), digit, takes_part);
  }

  // Returns where the items of this thread's digits go.
  DEVICE Ranges scan() {
    constexpr Word kOnes = Word(0x0001000100010001ull);
    Word counts = 0;
    UNROLL for (const auto& of_wave : words) counts += of_wave[thread_in_block()];
    const Word ends = counts * kOnes;
    u32 total;
    const Word starts = ends - counts + block_prefix(u32(ends >> 16 * (kOwn - 1)), total) * kOnes;
    Word next = starts;
    UNROLL for (auto& of_wave : words) {
      const Word count = of_wave[thread_in_block()];
      of_wave[thread_in_block()] = next;
      next += count;
    }
    return {bit_cast<Pack<u16, kOwn>>(starts), bit_cast<Pack<u16, kOwn>>(next), total};
  }

  DEVICE u32 slot(int digit, u32 rank) { return own_wave()[digit] + rank; }

  // The steps after `clear`, for the first `depth` of each thread's kDepth items. It calls
  // `place(i, slot)` for each whose digit is not negative, and ends with a barrier.
  template <int kDepth, class Digit, class Place>
  DEVICE Ranges sort(int depth, const Digit& digit_of, const Place& place) {
    i32 tickets[kDepth];  // A rank above a digit, which saves a register for each item.
    UNROLL for (int i = 0; i < kDepth; ++i) {
      if (i >= depth) continue;
      const int digit = digit_of(i);
      tickets[i] = keep(i32(rank(digit, digit >= 0) * kDigits | digit));
    }
    __syncthreads();
    const Ranges ranges = scan();
    __syncthreads();
    UNROLL for (int i = 0; i < kDepth; ++i) {
      if (i >= depth || tickets[i] < 0) continue;
      place(i, slot(u32(tickets[i]) % kDigits, u32(tickets[i]) / kDigits));
    }
    __syncthreads();
    return ranges;
  }

 private:
  // A thread's 16-bit counters of one wave, as one number. They cannot carry into each other.
  using Word = Unsigned<kOwn * sizeof(u16)>;

  Word words[kThreads / kWave][kThreads];

  DEVICE u16* own_wave() { return reinterpret_cast<u16*>(words[u32(thread_in_block()) / kWave]); }
};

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
      if (ballot(takes_part) == 0) return;
      const u32 slot = count_in_turn<kDigits>(own, digit, takes_part);
      if (takes_part) place(slot, item);
    });
    __syncthreads();
    return range;
  }
};

// For N wanted keys at once, how many of `count` sorted items have a smaller key. All N take the
// same number of steps, so their loads overlap. There must be at least one item.
template <int N, class Item, class Key, class Index>
DEVICE void count_below(const Item* items, Index count, const Key (&wanted)[N], Index (&below)[N]) {
  UNROLL for (Index& position : below) position = 0;
  for (; count > 1; count -= count / 2) {
    UNROLL for (int i = 0; i < N; ++i) {
      if (items[below[i] + count / 2].key < wanted[i]) below[i] += count / 2;
    }
  }
  UNROLL for (int i = 0; i < N; ++i) below[i] += items[below[i]].key < wanted[i];
}

}  // namespace cupyloss
