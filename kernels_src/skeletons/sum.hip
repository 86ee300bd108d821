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

  struct Geometry {
    Buffers buffers;
    i64 count;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    Loss<C>::finish_sum(int(g.count), g.buffers, a);
  }
};

}  // namespace cupyloss
