// For a sparse gradient: finds the distinct keys of the sorted items, and numbers them. With those
// numbers in place of the keys, the usual sums fill a target that has a row for each.
//
// A block takes a range of the items. One launch counts the keys that begin in each range, and a
// second numbers them. Its target is the list of the keys. In the place of its source is a word in
// the host's memory, which gets their count, or stays 0 if an index is out of range.
#pragma once

#include "scatter/scatter.hip"

namespace cupyloss {

template <class C>
struct DistinctKeys {
  using Arguments = Addresses<C>;
  using Key = typename C::Key;
  using Index = typename C::Index;
  static constexpr int kDepth = C::kDepth;

  struct Geometry {
    i64 entries, range, key_count;
    i64 items, counts, numbered;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Item<C>* const items = a.template buffer<Item<C>>(g.items);
    Index* const counts = a.template buffer<Index>(g.counts);
    const Index begin = Index(blockIdx.x * g.range),
                end = Index(lesser(begin + g.range, g.entries));
    Index earlier = 0, found = 0;
    if constexpr (C::kNumbers) {
      Index own = 0;
      for (u32 block = threadIdx.x; block < blockIdx.x; block += C::kThreads) own += counts[block];
      block_prefix(own, earlier);
    }
    NO_UNROLL for (Index tile = begin; tile < end; tile += kDepth * C::kThreads) {
      const Index first = tile + threadIdx.x * kDepth;
      Item<C> own[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) own[i] = items[lesser(first + i, end - 1)];
      const Key before = first > 0 ? items[lesser(first, end) - 1].key : Key(-1);
      const auto is_new = [&](int i) { return own[i].key != (i ? own[i - 1].key : before); };
      Index count = 0, of_tile;
      UNROLL for (int i = 0; i < kDepth; ++i) count += is_new(i);
      Index number = earlier + found + block_prefix(count, of_tile) - 1;
      found += of_tile;
      UNROLL for (int i = 0; C::kNumbers && i < kDepth; ++i) {
        if (is_new(i)) as<i64>(a.address[kTargetAddress])[++number] = own[i].key;
        if (first + i >= end) continue;
        a.template buffer<Item<C>>(g.numbered)[first + i] = {Key(number), own[i].entry};
      }
    }
    if (threadIdx.x > 0) return;
    if constexpr (!C::kNumbers) {
      counts[blockIdx.x] = found;
    } else if (end == g.entries && items[end - 1].key != Key(g.key_count)) {
      *as<u32>(a.address[kSourceAddress]) = u32(earlier + found);
    }
  }
};

}  // namespace cupyloss
