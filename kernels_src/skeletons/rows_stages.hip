// The two small stages of a row loss that look at rows but not along them.
#pragma once

#include "skeletons/rows.hip"

namespace cupyloss {

template <class C>
struct RowStage {
  using Arguments = typename Loss<C>::Arguments;

  struct Geometry {
    typename Rows<C>::Layout layout;
    Space<C::kRank, Loss<C>::kSlots> rows;
  };
};

// Sums the labels' class weights: the divisor of a mean, which its gradient needs beforehand.
template <class C>
struct RowWeights : RowStage<C> {
  using R = Rows<C>;
  using Real = typename C::Real;
  using Index = typename C::Index;

  DEVICE static void run(const typename RowStage<C>::Geometry& g, const typename R::Arguments& a) {
    const Index rows = Index(g.rows.size), step = blockDim.x, batch = step * C::kDepth;
    Totals totals;
    for (Index first = blockIdx.x * batch + threadIdx.x; first < rows; first += gridDim.x * batch) {
      typename R::Header headers[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        headers[i] = R::fetch(a, g.rows.locate(lesser(first + i * step, rows - 1)));
      }
      Real sum = 0;
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        const auto row = R::resolve(g.layout, a, headers[i], [](Index) { return Real(0); });
        if (first + i * step < rows) sum += row.sample.class_weight;
      }
      totals.weight += sum;
    }
    Loss<C>::commit(totals, g.layout.buffers, a);
  }
};

// Merges the parts of split rows, a team to a row, into each row's loss and state.
template <class C>
struct RowMerge : RowStage<C> {
  using L = Loss<C>;
  using R = Rows<C>;
  using Index = typename C::Index;

  DEVICE static void run(const typename RowStage<C>::Geometry& g, const typename R::Arguments& a) {
    const auto scales = L::scales(g.layout.buffers, a);
    const Index rows = Index(g.rows.size), teams = blockDim.y;
    Totals totals;
    for (Index first = blockIdx.x * teams; first < rows; first += gridDim.x * teams) {
      const bool is_live = first + Index(threadIdx.y) < rows;
      const auto at = g.rows.locate(is_live ? first + Index(threadIdx.y) : first);
      const auto header = R::fetch(a, at);
      typename R::Sums sums;
      for (Index part = threadIdx.x; part < Index(g.layout.parts.value); part += blockDim.x) {
        sums = a.op.merge(sums, R::saved_sums(g.layout, a, at, part));
      }
      const auto row = R::resolve(g.layout, a, header, at);
      typename R::Tally tally;
      sums = team_reduce(sums, blockDim.x, R::merger(a));
      const bool reports = is_live && threadIdx.x == 0;
      const auto state = R::conclude(g.layout, a, scales, at, header, row, sums, reports, tally);
      if (C::kWritesAtOnce && reports) R::complete(g.layout, a, at, state);
      tally.add_to(totals);
    }
    if constexpr (L::kSums) {
      // The launch before this one could zero a counter, so the sum needs no launch after it.
      L::commit(totals, g.layout.buffers, a);
      if (gridDim.x > 1 && is_last_block(R::arrivals(g.layout.buffers, a))) {
        L::finish_sum(gridDim.x, g.layout.buffers, a);
      }
    }
  }
};

}  // namespace cupyloss
