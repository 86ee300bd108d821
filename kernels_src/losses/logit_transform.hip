// A row functor of one input, applied to softcap * tanh(x / softcap) / temperature.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

enum LogitTransform { kNoTransform, kTemperature, kSoftCap };

template <class P, class Inner, int kTransform>
struct Transformed : Inner {
  using Real = typename P::Real;
  using Sums = typename Inner::Sums;
  using Slopes = typename Inner::Slopes;

  Real scale, per_cap;  // The first is softcap / temperature, and without a cap both count it as 1.

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>& sample, const Column<P> (&columns)[N]) const {
    Column<P> own[N];
    UNROLL for (int i = 0; i < N; ++i) own[i] = transformed(columns[i]);
    Inner::add(sums, sample, own);
  }

  template <class Upstream>
  DEVICE Upstream finish(const Sums& sums, Sample<P> sample, Upstream upstream,
                         Slopes& slopes) const {
    sample.at_label[0] = transformed(sample.at_label[0]);
    return Inner::finish(sums, sample, upstream, slopes);
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes& slopes, const Column<P>& column) const {
    Terms<Real, 1> terms = Inner::differentiate(slopes, transformed(column));
    if constexpr (kTransform != kNoTransform) {
      Real slope = scale, bend = 0;
      if constexpr (kTransform == kSoftCap) {
        const Tangent<Real> tanh(column.x[0] * per_cap);
        slope = scale * per_cap * tanh.slope;
        bend = -2 * per_cap * slope * tanh.value;
      }
      terms.hessian = terms.hessian * slope * slope + terms.gradient[0] * bend;
      terms.least_hessian *= slope * slope;
      terms.gradient[0] *= slope;
    }
    return terms;
  }

 private:
  // A logit of -inf stays masked under the cap.
  DEVICE Real transformed(Real x) const {
    if constexpr (kTransform != kSoftCap) return kTransform == kTemperature ? x * scale : x;
    return select(x < -Limits<Real>::kHuge, x, scale * Tangent<Real>(x * per_cap).value);
  }

  DEVICE Column<P> transformed(Column<P> column) const {
    column.x[0] = transformed(column.x[0]);
    return column;
  }
};

}  // namespace cupyloss
