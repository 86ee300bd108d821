// Sums the labels' class weights: the divisor of a mean, which its gradient needs beforehand.
#pragma once

#include "core/loss.hip"

namespace cupyloss {

template <class C>
struct LabelWeights {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  struct Geometry {
    Buffers buffers;
    Labels labels;
    i64 weight_step;
    Space<C::kRank, 1> rows;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Index rows = Index(g.rows.size), step = blockDim.x, batch = step * C::kDepth;
    Totals totals;
    for (Index first = blockIdx.x * batch + threadIdx.x; first < rows; first += gridDim.x * batch) {
      i64 labels[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        labels[i] =
            a.template get<kLabels, i64>(g.rows.locate(lesser(first + i * step, rows - 1))[0]);
      }
      Real sum = 0;
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (first + i * step < rows) sum += weight_of(g, a, labels[i]);
      }
      totals.weight += sum;
    }
    L::commit(totals, g.buffers, a);
  }

 private:
  // A label that is out of range counts if all classes count alike, so the other rows stay finite.
  DEVICE static Real weight_of(const Geometry& g, const Arguments& a, i64 label) {
    if (g.labels.template ignores<C>(label)) return 0;
    if (g.labels.lacks(label)) return !L::template Array<kClassWeight>::kPresent;
    return a.template get<kClassWeight>(label * g.weight_step);
  }
};

}  // namespace cupyloss
