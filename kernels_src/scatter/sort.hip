// Stable sorts of the entries by key.
#pragma once

#include "core/sort.hip"
#include "scatter/scatter.hip"

namespace cupyloss {

// For a few thousand entries, in one launch: a team counts the entries that come before its own.
template <class C>
struct RankSort {
  using Arguments = Addresses<C>;
  using Key = typename C::Key;
  using Index = typename C::Index;
  static constexpr int kDepth = 8;

  struct Geometry {
    Keys<C> keys;
    i64 to;  // An offset in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    Key* const keys = as<Key>(dynamic_shared());
    const int size = int(g.keys.entries.size);
    for (int first = thread_in_block(); first < size; first += kDepth * C::kThreads) {
      Index entries[kDepth];
      Key batch[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) entries[i] =
          lesser(first + i * C::kThreads, size - 1);
      g.keys.fetch(a, entries, batch);
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (first + i * C::kThreads < size) keys[entries[i]] = batch[i];
      }
    }
    __syncthreads();
    const int entry = blockIdx.x * blockDim.y + threadIdx.y;
    const Key key = keys[lesser(entry, size - 1)];
    int rank = 0, other = threadIdx.x;
    for (; other < lesser(entry, size); other += C::kLanes) rank += keys[other] <= key;
    for (; other < size; other += C::kLanes) rank += keys[other] < key;
    rank = wave_reduce(rank, C::kLanes, [](int x, int y) { return x + y; });
    if (threadIdx.x == 0 && entry < size) a.template buffer<Item<C>>(g.to)[rank] = {key, entry};
  }
};

// One pass of a radix sort: count each tile's digits, scan the counts over the tiles, and move each
// entry to its place. The first pass makes keys from the indices. A tile has kDepth entries for
// each thread, and each wave takes a consecutive share of them.
//
// An entry without a key is neither counted nor moved: a digit for it could cost a whole pass. The
// places that this leaves at the end are filled with items that have no key.
template <class C>
struct RadixPass {
  using Arguments = Addresses<C>;
  using Key = typename C::Key;
  using Index = typename C::Index;

  using Counters = DigitCounters<C::kThreads, C::kDigits>;
  static constexpr int kTile = C::kDepth * C::kThreads, kOwn = Counters::kOwn;
  using Counts = Pack<Index, kOwn>;

  struct Geometry {
    Keys<C> keys;
    i64 tiles, shift, mask;
    i64 is_scanned;                // With few tiles, each block adds up the counts for itself.
    i64 counts, totals, from, to;  // Offsets in the workspace.
  };

  DEVICE static int digit_of(const Geometry& g, Key key) {
    return int(key >> int(g.shift)) & int(g.mask);
  }

  DEVICE static Index position(int i) {
    return Index(blockIdx.x) * kTile + Counters::position(0, C::kDepth) + i * kWave;
  }

  DEVICE static bool has(const Geometry& g, int i) {
    return position(i) < Index(g.keys.entries.size);
  }

  DEVICE static const Item<C>& item(const Geometry& g, const Arguments& a, int i) {
    return (a.template buffer<Item<C>>(g.from) + position(0))[i * kWave];
  }

  DEVICE static void fetch(const Geometry& g, const Arguments& a, Key (&keys)[C::kDepth]) {
    if constexpr (C::kIsFirst) {
      Index entries[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) entries[i] = has(g, i) ? position(i) : 0;
      g.keys.fetch(a, entries, keys);
    }
    UNROLL for (int i = 0; i < C::kDepth; ++i) {
      keys[i] = !has(g, i) ? g.keys.none() : C::kIsFirst ? keys[i] : item(g, a, i).key;
    }
  }

  DEVICE static Counts& own_counts(const Arguments& a, i64 table, i64 row) {
    return a.template buffer<Counts>(table)[row * C::kThreads + threadIdx.x];
  }
};

template <class C>
struct RadixCount : RadixPass<C> {
  using P = RadixPass<C>;

  DEVICE static void run(const typename P::Geometry& g, const typename P::Arguments& a) {
    u32* const counts = as<u32>(dynamic_shared());
    u32* const own = counts + threadIdx.x * P::kOwn;
    typename C::Key keys[C::kDepth];
    P::fetch(g, a, keys);
    UNROLL for (int j = 0; j < P::kOwn; ++j) own[j] = 0;
    __syncthreads();
    UNROLL for (const auto key : keys) {
      if (key != g.keys.none()) atomicAdd(counts + P::digit_of(g, key), 1u);
    }
    __syncthreads();
    typename P::Counts result;
    UNROLL for (int j = 0; j < P::kOwn; ++j) result.set(j, own[j]);
    P::own_counts(a, g.counts, blockIdx.x) = result;
  }
};

// Replaces each count by the sum of those in earlier tiles. A block takes kLanes digits.
template <class C>
struct RadixScan {
  using Arguments = Addresses<C>;
  using Index = typename C::Index;

  struct Geometry {
    i64 tiles, digits;
    i64 counts, totals;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const int digit = blockIdx.x * C::kLanes + threadIdx.x;
    Index* const counts = a.template buffer<Index>(g.counts) + digit;
    Index before = 0;
    for (int done = 0; done < int(g.tiles); done += C::kDepth * blockDim.y) {
      const int first = done + C::kDepth * threadIdx.y;
      Index own[C::kDepth], sum = 0, total;
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        own[i] = first + i < int(g.tiles) ? counts[(first + i) * g.digits] : 0;
      }
      UNROLL for (const Index count : own) sum += count;
      Index next = before + block_prefix<C::kLanes>(sum, total);
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (first + i < int(g.tiles)) counts[(first + i) * g.digits] = next;
        next += own[i];
      }
      before += total;
    }
    if (threadIdx.y == 0) a.template buffer<Index>(g.totals)[digit] = before;
  }
};

// The tile is sorted in shared memory first, so that each digit's entries are written side by side.
template <class C>
struct RadixMove : RadixPass<C> {
  using P = RadixPass<C>;
  using Index = typename C::Index;
  using Geometry = typename P::Geometry;
  using Arguments = typename P::Arguments;
  static constexpr int kOwn = P::kOwn;

  struct Shared {
    Item<C> sorted[P::kTile];
    Index destination[C::kDigits];  // Of the digit's entries, less their place in `sorted`.
    typename P::Counters counters;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    Shared& shared = *as<Shared>(dynamic_shared());
    Index* const destination = shared.destination + threadIdx.x * kOwn;
    typename C::Key keys[C::kDepth];
    P::fetch(g, a, keys);
    shared.counters.clear();
    fill_end(g, a, find_destinations(g, a, destination));

    // There are too few registers for the ranks as well, so they wait where the items will go.
    u32* const ranks = reinterpret_cast<u32*>(shared.sorted) + threadIdx.x;
    UNROLL for (int i = 0; i < C::kDepth; ++i) {
      ranks[i * C::kThreads] =
          shared.counters.rank(P::digit_of(g, keys[i]), keys[i] != g.keys.none());
    }
    __syncthreads();
    const auto ranges = shared.counters.scan();
    UNROLL for (int j = 0; j < kOwn; ++j) destination[j] -= ranges.starts.get(j);
    __syncthreads();
    u32 slots[C::kDepth];
    Index entries[C::kDepth];
    UNROLL for (int i = 0; i < C::kDepth; ++i) {
      entries[i] = entry(g, a, i);
      slots[i] = shared.counters.slot(P::digit_of(g, keys[i]), ranks[i * C::kThreads]);
    }
    __syncthreads();
    UNROLL for (int i = 0; i < C::kDepth; ++i) {
      if (keys[i] != g.keys.none()) shared.sorted[slots[i]] = {keys[i], entries[i]};
    }
    __syncthreads();

    UNROLL for (int i = 0; i < C::kDepth; ++i) {
      const int slot = i * C::kThreads + threadIdx.x;
      const bool exists = slot < int(ranges.total);
      const Item<C> item = exists ? shared.sorted[slot] : Item<C>{};
      const Index position = shared.destination[P::digit_of(g, item.key)] + slot;
      if (exists) a.template buffer<Item<C>>(g.to)[position] = item;
    }
  }

 private:
  DEVICE static Index entry(const Geometry& g, const Arguments& a, int i) {
    return C::kIsFirst || !P::has(g, i) ? P::position(i) : P::item(g, a, i).entry;
  }

  // The places after the `moved` entries get items without a key. Each block fills those that lie
  // within its own tile.
  DEVICE static void fill_end(const Geometry& g, const Arguments& a, Index moved) {
    const Index start = Index(blockIdx.x) * P::kTile;
    const Index end = lesser(start + P::kTile, Index(g.keys.entries.size));
    NO_UNROLL for (Index own = greater(start, moved) + threadIdx.x; own < end; own += C::kThreads) {
      a.template buffer<Item<C>>(g.to)[own] = {g.keys.none(), 0};
    }
  }

  // Where the tile's first entry with each of this thread's digits goes. It returns how many
  // entries all tiles have, and ends with a barrier.
  DEVICE static Index find_destinations(const Geometry& g, const Arguments& a, Index* destination) {
    Index earlier[kOwn] = {}, all[kOwn] = {};
    const auto add = [&](Index(&sums)[kOwn], const typename P::Counts counts, bool does) {
      UNROLL for (int j = 0; j < kOwn; ++j) sums[j] += does ? counts.get(j) : 0;
    };
    if (g.is_scanned) {
      add(earlier, P::own_counts(a, g.counts, blockIdx.x), true);
      add(all, P::own_counts(a, g.totals, 0), true);
    } else {
      for (int tile = 0; tile < int(g.tiles); ++tile) {
        const typename P::Counts counts = P::own_counts(a, g.counts, tile);
        add(earlier, counts, tile < int(blockIdx.x));
        add(all, counts, true);
      }
    }
    Index own = 0, total;
    UNROLL for (const Index count : all) own += count;
    Index start = block_prefix(own, total);
    UNROLL for (int j = 0; j < kOwn; ++j) {
      destination[j] = start + earlier[j];
      start += all[j];
    }
    return total;
  }
};

}  // namespace cupyloss
