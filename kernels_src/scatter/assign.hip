// The kernels of getitem_backward that sum nothing.
#pragma once

#include "scatter/scatter.hip"

namespace cupyloss {

template <class C, class Values, class Old>
DEVICE void store_values(char* at, const Values& values, const Old& old) {
  typename C::Real sums[C::kWidth];
  UNROLL for (int j = 0; j < C::kWidth; ++j) sums[j] = widen<typename C::Real>(values.get(j));
  store_sums<C>(at, sums, old);
}

// target = source, or += it. With no source it writes zeros.
template <class C>
struct Assign {
  using Arguments = Addresses<C>;
  using Index = typename C::Index;
  using Source = typename C::Source;
  using Target = typename C::Target;

  struct Geometry {
    Offsets<2> start;
    Space<C::kRank, 2> packs;
    i64 head, ends;  // Of a contiguous array: the elements before its packs, and on both sides.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    if (C::kRank == 1 && blockIdx.x == 0 && threadIdx.x < g.ends) assign_end(g, a);
    const Index packs = Index(g.packs.size), step = blockDim.x, batch = step * C::kDepth;
    for (Index first = blockIdx.x * batch + threadIdx.x; first < packs;
         first += gridDim.x * batch) {
      typename Source::template Loaded<C::kWidth> values[C::kDepth] = {};
      typename Target::template Loaded<C::kWidth> old[C::kDepth] = {};
      char* targets[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        const auto at = g.packs.locate(lesser(first + i * step, packs - 1), g.start);
        targets[i] = a.address[C::kTo] + at[kTarget];
        if constexpr (Source::kPresent) {
          values[i] = Source::template load<C::kWidth>(a.address[C::kFrom] + at[kSource], 0);
        }
        if (C::kAccumulates && first + i * step < packs) {
          old[i] = Target::template load<C::kWidth>(targets[i], 0);
        }
      }
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (first + i * step < packs) store_values<C>(targets[i], values[i], old[i]);
      }
    }
  }

 private:
  DEVICE static void assign_end(const Geometry& g, const Arguments& a) {
    const i64 ahead = threadIdx.x - g.head,
              own = ahead < 0 ? ahead : ahead + g.packs.size * C::kWidth;
    char* const to = a.address[C::kTo] + g.start[kTarget] + own * Target::kBytes;
    typename C::Real sum[1] = {};
    if constexpr (Source::kPresent) {
      const char* const from = a.address[C::kFrom] + g.start[kSource] + own * Source::kBytes;
      sum[0] = Source::template get<typename C::Real>(from);
    }
    typename Target::template Loaded<1> old{};
    if constexpr (C::kAccumulates) old = Target::template load<1>(to, 0);
    store_sums<C>(to, sum, old);
  }
};

// A thread's batch of packs, out of all packs of all entries: entry by entry, or with kCrosswise,
// where the entries lie closer in memory, column by column.
template <class C>
struct EntryBatch {
  using Index = typename C::Index;

  struct Geometry {
    Keys<C> keys;
    ScatterLayout<C> layout;
    Divisor inner;  // The count of whichever runs faster.
  };

  typename C::Source::template Loaded<C::kWidth> values[C::kDepth];
  char* targets[C::kDepth];
  bool exists[C::kDepth];

  // Calls `visit(batch)` for each batch of this thread, as often in one thread as in any other of
  // its block.
  template <class Visit>
  DEVICE static void for_each(const Geometry& g, const Addresses<C>& a, const Visit& visit) {
    constexpr Index kBatch = C::kThreads * C::kDepth;
    const Index size = Index(g.layout.entries.size * g.layout.packs.size);
    for (Index first = blockIdx.x * kBatch; first < size; first += gridDim.x * kBatch) {
      EntryBatch batch;
      Index entries[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        const Index wanted = first + i * C::kThreads + threadIdx.x, pack = lesser(wanted, size - 1);
        const Index inner = g.inner.remainder(pack), outer = g.inner.quotient(pack);
        const auto at = g.layout.packs.locate(C::kCrosswise ? outer : inner, g.layout.start);
        entries[i] = C::kCrosswise ? inner : outer;
        batch.exists[i] = wanted < size;
        batch.targets[i] = a.address[C::kTo] + at[kTarget];
        batch.values[i] = C::Source::template load<C::kWidth>(
            a.address[kSourceAddress] + at[kSource] + g.layout.entries.locate(entries[i])[0], 0);
      }
      typename C::Key keys[C::kDepth];
      g.keys.fetch(a, entries, keys);
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        batch.targets[i] += g.layout.cells.locate(keys[i])[0];
        batch.exists[i] &= keys[i] != g.keys.none();
      }
      visit(batch);
    }
  }
};

// For keys that cannot repeat, as those of a mask: each row is copied to its place.
template <class C>
struct AssignRows {
  using Arguments = Addresses<C>;
  using Geometry = typename EntryBatch<C>::Geometry;
  using Target = typename C::Target;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    EntryBatch<C>::for_each(g, a, [](const EntryBatch<C>& batch) {
      typename Target::template Loaded<C::kWidth> old[C::kDepth] = {};
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (C::kAccumulates && batch.exists[i]) {
          old[i] = Target::template load<C::kWidth>(batch.targets[i], 0);
        }
      }
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (batch.exists[i]) store_values<C>(batch.targets[i], batch.values[i], old[i]);
      }
    });
  }
};

}  // namespace cupyloss
