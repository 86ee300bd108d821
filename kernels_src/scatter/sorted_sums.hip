// Sums entries that a sort has ordered, a chunk of them to each block.
//
// With kZeroes it also zeroes the rows that no entry addresses. Keys form aligned groups. The team
// that sums a key zeroes the unaddressed rows of its group at about the same time, so that the
// cache sees whole lines written. Groups with no entry go to blocks of their own, which come before
// the blocks that sum.
#pragma once

#include "core/sort.hip"
#include "scatter/segments.hip"

namespace cupyloss {

template <class C>
struct ScatterSorted {
  using S = Segments<C>;
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Key = typename C::Key;
  using Index = typename C::Index;

  struct Geometry {
    ScatterLayout<C> layout;
    Space<2, 2> tasks;  // Its offsets are the numbers of a strip and of a chunk.
    i64 span, chunks, zeroing_chunks, block_keys, group_bits;
    i64 items, carry_keys, carry_sums;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    NO_UNROLL for (Index task = blockIdx.x; task < Index(g.tasks.size); task += gridDim.x) {
      const auto numbers = g.tasks.locate(task);
      const Index chunk = Index(numbers[1]);
      const S segments(g.layout, a, Index(numbers[0]));
      if (C::kZeroes && chunk < Index(g.zeroing_chunks)) {
        zero_empty_groups(g, a, segments, Key(chunk * g.block_keys));
      } else {
        // Keys are often numbered by frequency. Chunks of rare keys write the most rows, so the
        // last chunks go first.
        sum(g, a, segments, Index(g.zeroing_chunks + g.chunks) - 1 - chunk);
      }
      __syncthreads();
    }
  }

 private:
  static constexpr int kStaged = 4;

  struct SortedList {
    static constexpr bool kHasLongShares = false;

    const S& segments;
    const Item<C>* items;
    int group_bits;

    DEVICE Key key(int i) const { return items[i].key; }
    DEVICE Index entry(int i) const { return items[i].entry; }

    DEVICE void pass(Key key, Key next) const {
      if constexpr (C::kZeroes) segments.zero_beside(key, next, group_bits);
    }
  };

  DEVICE static void sum(const Geometry& g, const Arguments& a, const S& segments, Index chunk) {
    const int span = int(g.span), capacity = span * blockDim.y;
    const Index begin = chunk * capacity, left = Index(g.layout.entries.size) - begin;
    const int count = int(lesser(Index(capacity), left));
    Item<C>* const staged = as<Item<C>>(dynamic_shared() + sizeof(typename S::Edges));
    const Item<C>* const items = a.template buffer<Item<C>>(g.items) + begin;
    // One key past the chunk is staged too: the next chunk's first, or else the end of the keys.
    NO_UNROLL for (int first = thread_in_block(); first <= count; first += kStaged * C::kThreads) {
      Item<C> batch[kStaged];
      UNROLL for (int i = 0; i < kStaged; ++i) {
        const int own = first + i * C::kThreads;
        batch[i] = {Key(g.layout.cells.size), 0};
        if (own <= count && own < left) batch[i] = items[own];
      }
      UNROLL for (int i = 0; i < kStaged; ++i) {
        if (first + i * C::kThreads <= count) staged[first + i * C::kThreads] = batch[i];
      }
    }
    __syncthreads();

    const SortedList list{segments, staged, int(g.group_bits)};
    if (chunk == 0 && threadIdx.y == 0) list.pass(-1, list.key(0));
    const typename S::Carry carry{
        g.chunks > 1 ? a.template buffer<Key>(g.carry_keys) + 2 * chunk : nullptr,
        a.template buffer<Pack<Real, C::kWidth>>(g.carry_sums) + 2 * chunk * g.layout.packs.size};
    segments.sum(list, count, span, *as<typename S::Edges>(dynamic_shared()), carry);
    if (const int first = threadIdx.y * span, end = lesser(first + span, count); first < end) {
      list.pass(list.key(end - 1), list.key(end));
    }
  }

  DEVICE static void zero_empty_groups(const Geometry& g, const Arguments& a, const S& segments,
                                       Key first) {
    bool* const is_empty = as<bool>(dynamic_shared());
    const int count = int(lesser(g.block_keys, g.layout.cells.size - first));
    const int bits = int(g.group_bits), own = thread_in_block() * C::kSearches;
    if (own << bits < count) {
      Key starts[C::kSearches + 1];
      Index below[C::kSearches + 1];
      UNROLL for (int i = 0; i <= C::kSearches; ++i) starts[i] = first + ((own + i) << bits);
      count_below(a.template buffer<Item<C>>(g.items), Index(g.layout.entries.size), starts, below);
      UNROLL for (int i = 0; i < C::kSearches; ++i) {
        is_empty[own + i] = below[i] == below[i + 1];
      }
    }
    __syncthreads();
    for (int i = threadIdx.y; i < count; i += blockDim.y) {
      if (is_empty[i >> bits]) segments.zero(first + i);
    }
  }
};

}  // namespace cupyloss
