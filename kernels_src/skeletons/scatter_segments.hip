// Sums the rows of entries that are sorted by key, in a fixed order and without atomics.
//
// Work is divided by entries and not by keys, so a hot key costs no more than any other. A team of
// blockDim.x lanes walks its share, and writes each run of equal keys that lies inside it. Its
// first and last runs may go on next door: the block adds those up. The block's own first and last
// runs are carried to a next, much shorter launch of the same kind, until one block is enough.
#pragma once

#include "core/sort.hip"
#include "skeletons/scatter.hip"

namespace cupyloss {

template <class C>
struct Segments {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Key = typename C::Key;
  using Index = typename C::Index;
  using Source = typename C::Source;
  using Target = typename C::Target;

  // A lane has kGroups packs of every row: more than one only where packs are single elements.
  static constexpr int kGroups = C::kGroups, kWidth = C::kWidth, kDepth = C::kDepth;
  static constexpr int kThreads = C::kThreads;
  using Sums = Real[kGroups][kWidth];
  using Old = Pack<typename Target::Type, kWidth>[kGroups];

  // The first and last run of each team.
  struct Edges {
    Real sums[2][kGroups][kWidth][kThreads];
    Key keys[2 * kThreads];
  };

  struct Layout {
    Offsets<2> start;
    Space<C::kColumnRank, 2> packs;
    Space<C::kEntryRank, 1> entries;
    Space<C::kCellRank, 1> cells;
  };

  // Where a block leaves its first and last run. Null in the last launch.
  struct Carry {
    Key* keys;
    Real* sums;
  };

  const Layout& g;
  const Arguments& a;
  const Index first_pack;
  Offsets<2> column[kGroups];

  // `strip` says which blockDim.x * kGroups packs of every row this block takes.
  DEVICE Segments(const Layout& g, const Arguments& a, Index strip)
      : g(g), a(a), first_pack(strip * Index(blockDim.x * kGroups) + threadIdx.x) {
    UNROLL for (int j = 0; j < kGroups; ++j) {
      column[j] = g.packs.locate(has(j) ? pack_number(j) : 0, g.start);
    }
  }

  // `list.key(i)` and `list.entry(i)` give the block's `count` sorted entries, `span` to a team.
  template <class SortedList>
  DEVICE void sum(const SortedList& list, int count, int span, Edges& edges,
                  const Carry& carry) const {
    const int begin = threadIdx.y * span, end = lesser(begin + span, count);
    if (begin < end) sum_share(list, begin, end, edges);
    __syncthreads();
    const int edge_count = 2 * ((count + span - 1) / span);
    for (int edge = 2 * threadIdx.y; edge < lesser(int(2 * threadIdx.y + 2), edge_count); ++edge) {
      if (edge == 0 || edges.keys[edge - 1] != edges.keys[edge]) {
        sum_edges(edges, edge, edge_count, carry);
      }
    }
  }

  // Zeroes the rows of those of `count` keys from `first` that are not `touched`.
  DEVICE void zero(Key first, int count, const bool* touched) const {
    for (int i = threadIdx.y; i < count; i += blockDim.y) {
      if (!touched[i]) write(first + i, Sums{}, Old{});
    }
  }

 private:
  DEVICE Index pack_number(int j) const { return first_pack + j * Index(blockDim.x); }
  DEVICE bool has(int j) const { return pack_number(j) < Index(g.packs.size); }

  DEVICE char* target(Key key, int j) const {
    return a.address[kTargetAddress] + g.cells.locate(key)[0] + column[j][kTarget];
  }

  DEVICE void read_old(Key key, Old& old) const {
    UNROLL for (int j = 0; j < kGroups; ++j) {
      if (C::kAccumulates && has(j)) old[j] = Target::template load<kWidth>(target(key, j), 0);
    }
  }

  DEVICE void write(Key key, const Sums& sums, const Old& old) const {
    UNROLL for (int j = 0; j < kGroups; ++j) {
      if (has(j)) store_sums<C>(target(key, j), sums[j], old[j]);
    }
  }

  template <class Body>
  DEVICE static void for_each_element(const Body& body) {
    UNROLL for (int j = 0; j < kGroups; ++j) { UNROLL for (int k = 0; k < kWidth; ++k) body(j, k); }
  }

  template <class SortedList>
  DEVICE void sum_share(const SortedList& list, int begin, int end, Edges& edges) const {
    const Key first_key = list.key(begin), last_key = list.key(end - 1);
    const int thread = thread_in_block();
    if (threadIdx.x == 0) {
      edges.keys[2 * threadIdx.y] = first_key;
      edges.keys[2 * threadIdx.y + 1] = last_key;
    }
    Sums sums = {};
    for_each_element([&](int j, int k) { edges.sums[0][j][k][thread] = 0; });

    for (int first = begin; first < end; first += kDepth) {
      Key keys[kDepth + 1];
      Pack<typename Source::Type, kWidth> values[kDepth][kGroups] = {};
      Old old[kDepth] = {};
      UNROLL for (int i = 0; i <= kDepth; ++i) keys[i] = list.key(lesser(first + i, end - 1));
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (first + i >= end) continue;
        const char* const row = a.address[C::kFrom] + g.entries.locate(list.entry(first + i))[0];
        UNROLL for (int j = 0; j < kGroups; ++j) {
          if (has(j)) values[i][j] = Source::template load<kWidth>(row + column[j][kSource], 0);
        }
        if (keys[i] != keys[i + 1] && keys[i] != first_key) read_old(keys[i], old[i]);
      }
      UNROLL for (int i = 0; i < kDepth; ++i) {
        for_each_element([&](int j, int k) { sums[j][k] += widen<Real>(values[i][j].get(k)); });
        if (keys[i] == keys[i + 1]) continue;
        if (keys[i] == first_key) {
          for_each_element([&](int j, int k) { edges.sums[0][j][k][thread] = sums[j][k]; });
        } else {
          write(keys[i], sums, old[i]);
        }
        for_each_element([&](int j, int k) { sums[j][k] = 0; });
      }
    }
    for_each_element([&](int j, int k) { edges.sums[1][j][k][thread] = sums[j][k]; });
  }

  // Sums the run of edges that begins at `first`.
  DEVICE void sum_edges(const Edges& edges, int first, int count, const Carry& carry) const {
    const Key key = edges.keys[first], wanted[1] = {key};
    const bool is_short = first + 2 >= count || edges.keys[first + 2] != key;
    int last[1];
    search(edges.keys + first, is_short ? lesser(2, count - first) : count - first, wanted, last);
    const int end = first + last[0] + 1;
    Sums sums = {};
    // In two levels, since a hot key's run has hundreds of edges and one running sum would drift.
    for (int group = first; group < end; group += 16) {
      Sums piece = {};
      for (int edge = group; edge < lesser(group + 16, end); ++edge) {
        const int thread = edge / 2 * blockDim.x + threadIdx.x;
        for_each_element([&](int j, int k) { piece[j][k] += edges.sums[edge % 2][j][k][thread]; });
      }
      for_each_element([&](int j, int k) { sums[j][k] += piece[j][k]; });
    }
    if (!carry.keys || (first > 0 && end < count)) {
      Old old = {};
      read_old(key, old);
      write(key, sums, old);
      return;
    }
    if (first == 0) leave(carry, 0, key, sums);
    if (end == count) {
      if (first == 0) for_each_element([&](int j, int k) { sums[j][k] = 0; });
      leave(carry, 1, key, sums);
    }
  }

  DEVICE void leave(const Carry& carry, int side, Key key, const Sums& sums) const {
    if (first_pack == 0) carry.keys[side] = key;
    UNROLL for (int j = 0; j < kGroups; ++j) {
      auto* const row = reinterpret_cast<Pack<Real, kWidth>*>(carry.sums) + side * g.packs.size;
      if (has(j)) row[pack_number(j)] = narrow<Real>(sums[j]);
    }
  }
};

// For few entries, in one launch: each block owns a range of keys, picks its entries out of all of
// them, sorts those, and writes every row of the range once.
template <class C>
struct ScatterLocal {
  using S = Segments<C>;
  using Arguments = Addresses<C>;
  using Key = typename C::Key;
  using Index = typename C::Index;
  static constexpr int kDepth = 8;
  using Sort = BlockSort<C::kThreads, kDepth>;

  struct Geometry {
    Keys<C> keys;
    typename S::Layout layout;
    Divisor strips;
    i64 block_keys, least_span, list_start;
  };

  struct Item {
    Key key;
    int entry;
  };

  struct SortedList {
    Key first_key;
    u32* items;  // The key less the first, above 16 bits of entry.

    DEVICE Key key(int i) const { return first_key + Key(items[i] >> 16); }
    DEVICE Index entry(int i) const { return items[i] & 0xffff; }
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    __shared__ bool touched[C::kThreads];
    const Key first_key = Key(g.strips.quotient(int(blockIdx.x)) * g.block_keys);
    const int own_keys = int(lesser(g.block_keys, g.layout.cells.size - first_key));
    const SortedList list{first_key, as<u32>(dynamic_shared() + g.list_start)};
    const auto range = Sort::template run<Item>(
        as<u32>(dynamic_shared()), int(g.keys.entries.size),
        [&](const auto& numbers, auto& items) {
          Index entries[kDepth];
          Key keys[kDepth];
          UNROLL for (int i = 0; i < kDepth; ++i) entries[i] = numbers[i];
          g.keys.fetch(a, entries, keys);
          UNROLL for (int i = 0; i < kDepth; ++i) items[i] = {keys[i] - first_key, numbers[i]};
        },
        [&](const Item& item) {
          return item.key >= 0 && item.key < own_keys ? int(item.key) : Sort::kLeftOut;
        },
        [&](u32 slot, const Item& item) { list.items[slot] = u32(item.key) << 16 | item.entry; });
    touched[thread_in_block()] = range.count > 0;

    // The sort's counters are done with, and the edges take their place.
    const S segments(g.layout, a, g.strips.remainder(int(blockIdx.x)));
    const int span = greater(int((range.total + blockDim.y - 1) / blockDim.y), int(g.least_span));
    segments.sum(list, range.total, span | 1, *as<typename S::Edges>(dynamic_shared()), {});
    if constexpr (C::kZeroes) segments.zero(first_key, own_keys, touched);
  }
};

// For entries that the radix sort has ordered, or for the carries of the launch before. The blocks
// before those that sum look up each key, and zero the rows that no entry addresses.
template <class C>
struct ScatterSorted {
  using S = Segments<C>;
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Key = typename C::Key;
  using Index = typename C::Index;

  struct Geometry {
    typename S::Layout layout;
    Divisor strips;
    i64 span, chunks, zeroing_chunks, tasks, block_keys;
    i64 keys, entries, carry_keys, carry_sums;  // Offsets in the workspace.
  };

  struct SortedList {
    Key* keys;
    Index* entries;

    DEVICE Key key(int i) const { return keys[i]; }
    DEVICE Index entry(int i) const { return entries[i]; }
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    for (Index task = blockIdx.x; task < Index(g.tasks); task += gridDim.x) {
      const Index chunk = g.strips.quotient(task);
      const S segments(g.layout, a, g.strips.remainder(task));
      if (C::kZeroes && chunk < Index(g.zeroing_chunks)) {
        zero(g, a, segments, Key(chunk * g.block_keys));
      } else {
        sum(g, a, segments, chunk - Index(g.zeroing_chunks));
      }
      __syncthreads();
    }
  }

 private:
  static constexpr int kStaged = 8;

  DEVICE static void sum(const Geometry& g, const Arguments& a, const S& segments, Index chunk) {
    const int capacity = int(g.span) * blockDim.y;
    const Index begin = chunk * capacity;
    const int count = int(lesser(Index(capacity), Index(g.layout.entries.size) - begin));
    char* const shared = dynamic_shared() + sizeof(typename S::Edges);
    const SortedList list{as<Key>(shared), as<Index>(shared + capacity * sizeof(Key))};
    NO_UNROLL for (int first = thread_in_block(); first < count; first += kStaged * C::kThreads) {
      Key keys[kStaged];
      Index entries[kStaged];
      UNROLL for (int i = 0; i < kStaged; ++i) {
        const Index at = begin + lesser(first + i * C::kThreads, count - 1);
        keys[i] = a.template buffer<Key>(g.keys)[at];
        entries[i] = C::kFrom == kScratchAddress ? at : a.template buffer<Index>(g.entries)[at];
      }
      UNROLL for (int i = 0; i < kStaged; ++i) {
        if (first + i * C::kThreads >= count) continue;
        list.keys[first + i * C::kThreads] = keys[i];
        list.entries[first + i * C::kThreads] = entries[i];
      }
    }
    __syncthreads();
    typename S::Carry carry{};
    if (g.chunks > 1) {
      carry = {a.template buffer<Key>(g.carry_keys) + 2 * chunk,
               a.template buffer<Real>(g.carry_sums) + 2 * chunk * g.layout.packs.size * C::kWidth};
    }
    segments.sum(list, count, int(g.span), *as<typename S::Edges>(dynamic_shared()), carry);
  }

  DEVICE static void zero(const Geometry& g, const Arguments& a, const S& segments, Key first) {
    bool* const touched = as<bool>(dynamic_shared());
    const int count = int(lesser(g.block_keys, g.layout.cells.size - first));
    if (const int own = thread_in_block() * C::kSearches; own < count) {
      const Key* const keys = a.template buffer<Key>(g.keys);
      Key wanted[C::kSearches];
      Index positions[C::kSearches];
      UNROLL for (int i = 0; i < C::kSearches; ++i) wanted[i] = first + own + i;
      search(keys, Index(g.layout.entries.size), wanted, positions);
      UNROLL for (int i = 0; i < C::kSearches; ++i) touched[own + i] =
          keys[positions[i]] == wanted[i];
    }
    __syncthreads();
    segments.zero(first, count, touched);
  }
};

}  // namespace cupyloss
