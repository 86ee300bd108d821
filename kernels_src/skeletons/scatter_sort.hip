// Stable sorts of the entries by key.
#pragma once

#include "core/sort.hip"
#include "skeletons/scatter.hip"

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
    i64 to_keys, to_entries;  // Offsets in the workspace.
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
    if (threadIdx.x == 0 && entry < size) {
      a.template buffer<Key>(g.to_keys)[rank] = key;
      a.template buffer<Index>(g.to_entries)[rank] = entry;
    }
  }
};

// One pass of a radix sort: count each tile's digits, scan the counts over the tiles, and move each
// entry to its place. The first pass makes keys from the indices.
template <class C>
struct RadixPass {
  using Arguments = Addresses<C>;
  using Key = typename C::Key;
  using Index = typename C::Index;
  using Sort = BlockSort<C::kThreads, C::kDepth>;

  struct Geometry {
    Keys<C> keys;
    i64 tile_entries, tiles, shift, bits;
    i64 is_scanned;  // With few tiles the scan is skipped, and each block adds up the counts
                     // itself.
    i64 counts, totals, from_keys, from_entries, to_keys, to_entries;  // Offsets in the workspace.
  };

  struct Item {
    Key key;
    Index entry;
  };

  DEVICE static int tile_size(const Geometry& g) {
    return int(lesser(g.tile_entries, g.keys.entries.size - blockIdx.x * g.tile_entries));
  }

  DEVICE static int digit_of(const Geometry& g, Key key) {
    return int(key >> int(g.shift) & ((1 << int(g.bits)) - 1));
  }

  template <int N>
  DEVICE static void fetch(const Geometry& g, const Arguments& a, const int (&numbers)[N],
                           Item (&items)[N]) {
    Index positions[N];
    UNROLL for (int i = 0; i < N; ++i) positions[i] =
        blockIdx.x * Index(g.tile_entries) + numbers[i];
    if constexpr (C::kIsFirst) {
      Key keys[N];
      g.keys.fetch(a, positions, keys);
      UNROLL for (int i = 0; i < N; ++i) items[i] = {keys[i], positions[i]};
    } else {
      UNROLL for (int i = 0; i < N; ++i) {
        items[i] = {a.template buffer<Key>(g.from_keys)[positions[i]],
                    a.template buffer<Index>(g.from_entries)[positions[i]]};
      }
    }
  }

  DEVICE static Index& count(const Geometry& g, const Arguments& a, i64 tile, int digit) {
    // Whoever adds the counts up reads along the fast axis.
    const i64 position = g.is_scanned ? digit * g.tiles + tile : tile * C::kThreads + digit;
    return a.template buffer<Index>(g.counts)[position];
  }
};

template <class C>
struct RadixCount : RadixPass<C> {
  using P = RadixPass<C>;
  static constexpr int kDepth = C::kDepth;

  DEVICE static void run(const typename P::Geometry& g, const typename P::Arguments& a) {
    __shared__ u32 counts[C::kThreads];
    counts[threadIdx.x] = 0;
    __syncthreads();
    const int size = P::tile_size(g);
    for (int first = threadIdx.x; first < size; first += kDepth * C::kThreads) {
      int numbers[kDepth];
      typename P::Item items[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) numbers[i] =
          lesser(first + i * C::kThreads, size - 1);
      P::fetch(g, a, numbers, items);
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (first + i * C::kThreads < size) atomicAdd(counts + P::digit_of(g, items[i].key), 1u);
      }
    }
    __syncthreads();
    if (int(threadIdx.x) < 1 << int(g.bits))
      P::count(g, a, blockIdx.x, threadIdx.x) = counts[threadIdx.x];
  }
};

// A block for each digit.
template <class C>
struct RadixScan : RadixPass<C> {
  using P = RadixPass<C>;
  using Index = typename C::Index;

  DEVICE static void run(const typename P::Geometry& g, const typename P::Arguments& a) {
    Index* const counts = &P::count(g, a, 0, blockIdx.x);
    Index before = 0;
    for (i64 done = 0; done < g.tiles; done += C::kDepth * C::kThreads) {
      const i64 first = done + C::kDepth * threadIdx.x;
      Index own[C::kDepth], sum = 0, total;
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        sum += own[i] = first + i < g.tiles ? counts[first + i] : 0;
      }
      Index next = before + block_prefix(sum, total);
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (first + i < g.tiles) counts[first + i] = next;
        next += own[i];
      }
      before += total;
    }
    if (threadIdx.x == 0) a.template buffer<Index>(g.totals)[blockIdx.x] = before;
  }
};

// The tile is sorted in shared memory first, so that each digit's entries are written side by side.
template <class C>
struct RadixMove : RadixPass<C> {
  using P = RadixPass<C>;
  using Key = typename C::Key;
  using Index = typename C::Index;
  using Item = typename P::Item;

  DEVICE static void run(const typename P::Geometry& g, const typename P::Arguments& a) {
    __shared__ Index destinations[C::kThreads];
    const int digit = threadIdx.x, size = P::tile_size(g);
    Index in_earlier_tiles = 0, in_all_tiles = 0, all;
    if (digit < 1 << int(g.bits) && g.is_scanned) {
      in_earlier_tiles = P::count(g, a, blockIdx.x, digit);
      in_all_tiles = a.template buffer<Index>(g.totals)[digit];
    } else if (digit < 1 << int(g.bits)) {
      for (int tile = 0; tile < int(g.tiles); ++tile) {
        const Index count = P::count(g, a, tile, digit);
        in_earlier_tiles += tile < int(blockIdx.x) ? count : 0;
        in_all_tiles += count;
      }
    }

    Item* const sorted = as<Item>(dynamic_shared() + P::Sort::kCounterBytes);
    const auto range = P::Sort::template run<Item>(
        as<u32>(dynamic_shared()), size,
        [&](const auto& numbers, auto& items) { P::fetch(g, a, numbers, items); },
        [&](const Item& item) { return P::digit_of(g, item.key); },
        [&](u32 slot, const Item& item) { sorted[slot] = item; });
    destinations[digit] = block_prefix(in_all_tiles, all) + in_earlier_tiles - Index(range.start);
    __syncthreads();

    for (int slot = threadIdx.x; slot < size; slot += C::kThreads) {
      const Item item = sorted[slot];
      const Index position = destinations[P::digit_of(g, item.key)] + slot;
      a.template buffer<Key>(g.to_keys)[position] = item.key;
      a.template buffer<Index>(g.to_entries)[position] = item.entry;
    }
  }
};

}  // namespace cupyloss
