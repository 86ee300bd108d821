// The last stage of a sum: one block adds the totals that the blocks of a grid left.
#pragma once

#include "skeletons/loss.hip"

namespace cupyloss {

// Stands in for the functor, so that losses with options of one size share this kernel.
template <int kBytes>
struct Unused {
  char bytes[kBytes];
};

template <class C>
struct Sum {
  using Arguments = typename Loss<C>::Arguments;
  static constexpr int kDepth = 4;

  struct Geometry {
    Buffers buffers;
    i64 count;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    Totals totals;
    for (int first = threadIdx.x; first < int(g.count); first += kDepth * blockDim.x) {
      Totals batch[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        const int number = first + i * blockDim.x;
        const double* const part = Loss<C>::partial_totals(g.buffers, a, number);
        if (number < int(g.count)) batch[i] = {part[0], C::kMeanByWeight ? part[1] : 0};
      }
      UNROLL for (const Totals& part : batch) {
        totals = {totals.value + part.value, totals.weight + part.weight};
      }
    }
    Loss<C>::commit(totals, g.buffers, a);
  }
};

}  // namespace cupyloss
