// Looks for an index that is out of range. The workspace's address points to a flag in the host's
// memory, so the host needs no copy to learn the answer, and only waits for this launch.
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
    bool is_found = false;
    for (Index first = blockIdx.x * kBatch + threadIdx.x; first < size;
         first += gridDim.x * kBatch) {
      Index entries[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        entries[i] = lesser(first + i * C::kThreads, size - 1);
      }
      typename C::Key keys[C::kDepth];
      g.fetch(a, entries, keys);
      UNROLL for (const auto key : keys) is_found |= key == g.none();
    }
    if (is_found) *a.template buffer<u32>(0) = 1;
  }
};

}  // namespace cupyloss
