// Looks for an index that is out of range, for the strategies whose first launch does not.
#pragma once

#include "scatter/scatter.hip"

namespace cupyloss {

template <class C>
struct CheckIndices {
  using Arguments = Addresses<C>;
  using Geometry = Keys<C>;
  using Index = typename C::Index;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    constexpr Index kBatch = C::kThreads * C::kDepth;
    const Index size = Index(g.entries.size);
    for (Index first = blockIdx.x * kBatch + threadIdx.x; first < size;
         first += gridDim.x * kBatch) {
      Index entries[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        entries[i] = lesser(first + i * C::kThreads, size - 1);
      }
      typename C::Key keys[C::kDepth];
      g.fetch(a, entries, keys);
    }
  }
};

}  // namespace cupyloss
