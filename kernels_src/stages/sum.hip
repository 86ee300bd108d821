// The last stage of a sum: one block adds the totals that the blocks of a grid left.
#pragma once

#include "core/loss.hip"

namespace cupyloss {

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
