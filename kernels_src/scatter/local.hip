// For few entries, in one launch: each block owns a range of keys, picks its entries out of all of
// them, sorts those, and writes every row of the range once.
#pragma once

#include "core/sort.hip"
#include "scatter/segments.hip"

namespace cupyloss {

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
    ScatterLayout<C> layout;
    Divisor strips;
    i64 block_keys, least_span, list_start;
  };

  struct SortedList {
    static constexpr bool kHasLongShares = true;

    Key first_key;
    u32* items;  // The key less the first, above 16 bits of entry.

    DEVICE Key key(int i) const { return first_key + Key(items[i] >> 16); }
    DEVICE Index entry(int i) const { return items[i] & 0xffff; }
    DEVICE void pass(Key, Key) const {}
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    __shared__ bool touched[C::kThreads];
    const Key first_key = Key(g.strips.quotient(int(blockIdx.x)) * g.block_keys);
    const int own_keys = int(lesser(g.block_keys, g.layout.cells.size - first_key));
    const SortedList list{first_key, as<u32>(dynamic_shared() + g.list_start)};
    const auto range = Sort::template run<Item<C>>(
        as<u32>(dynamic_shared()), int(g.keys.entries.size),
        [&](const auto& numbers, auto& items) {
          Index entries[kDepth];
          Key keys[kDepth];
          UNROLL for (int i = 0; i < kDepth; ++i) entries[i] = numbers[i];
          g.keys.fetch(a, entries, keys);
          UNROLL for (int i = 0; i < kDepth; ++i) items[i] = {keys[i] - first_key, entries[i]};
        },
        [&](const Item<C>& item) {
          return item.key >= 0 && item.key < own_keys ? int(item.key) : Sort::kLeftOut;
        },
        [&](u32 slot, const Item<C>& item) {
          list.items[slot] = u32(item.key) << 16 | u32(item.entry);
        });
    touched[thread_in_block()] = range.count > 0;

    // The sort no longer needs its counters, so the edges of Segments reuse their shared memory.
    const S segments(g.layout, a, g.strips.remainder(int(blockIdx.x)));
    const int span = greater(int((range.total + blockDim.y - 1) / blockDim.y), int(g.least_span));
    segments.sum(list, range.total, span | 1, *as<typename S::Edges>(dynamic_shared()), {});
    for (int i = threadIdx.y; C::kZeroes && i < own_keys; i += blockDim.y) {
      if (!touched[i]) segments.zero(first_key + i);
    }
  }
};

}  // namespace cupyloss
