// Merges the parts of split rows, a team to a row, into each row's loss and state.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

template <class C>
struct RowsMerge {
  using L = Loss<C>;
  using R = Rows<C>;
  using Arguments = typename L::Arguments;
  using Index = typename C::Index;

  struct Geometry {
    typename R::Layout layout;
    Space<C::kRank, L::kSlots> rows;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.layout.buffers, a);
    const Index rows = Index(g.rows.size), teams = blockDim.y;
    Totals totals;
    for (Index first = blockIdx.x * teams; first < rows; first += gridDim.x * teams) {
      const bool is_live = first + Index(threadIdx.y) < rows;
      const auto at = g.rows.locate(is_live ? first + Index(threadIdx.y) : first);
      const auto header = R::fetch(g.layout, a, at);
      typename R::Sums sums;
      for (Index part = threadIdx.x; part < Index(g.layout.parts.value); part += blockDim.x) {
        sums = a.op.merge(sums, R::saved_sums(g.layout, a, at, part));
      }
      const auto row = R::resolve(g.layout, a, header, at);
      typename R::Tally tally;
      sums = team_reduce(sums, blockDim.x, R::merger(a.op));
      const bool reports = is_live && threadIdx.x == 0;
      R::conclude(g.layout, a, scales, at, header, row, sums, reports, tally);
      tally.add_to(totals);
    }
    if constexpr (L::kSums) {
      // The launch before this one zeroed a counter of arrivals. So the last block to arrive
      // finishes the sum, which needs no launch of its own.
      L::commit(totals, g.layout.buffers, a);
      if (gridDim.x > 1 && is_last_block(R::arrivals(g.layout.buffers, a))) {
        L::finish_sum(gridDim.x, g.layout.buffers, a);
      }
    }
  }
};

}  // namespace cupyloss
