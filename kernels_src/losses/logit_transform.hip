// A row functor of one input, applied to softcap * tanh(x / softcap) / temperature.
//
// The inner functor gets the logits under the tanh alone, and as a last argument the `scale` that
// remains. It applies that to differences of logits. Were the logits scaled first, each would be
// rounded at its own size or overflow, and a compiler that fused `x * scale - top` would leave the
// top logit a little above or below its own maximum. The derivatives that the inner functor returns
// are by the scaled logits.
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
    UNROLL for (int i = 0; i < N; ++i) own[i] = capped(columns[i]);
    Inner::add(sums, sample, own, inner_scale());
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    return Inner::merge(a, b, inner_scale());
  }

  template <class Upstream>
  DEVICE Upstream finish(const Sums& sums, Sample<P> sample, Upstream upstream,
                         Slopes& slopes) const {
    sample.at_label[0] = capped(sample.at_label[0]);
    return Inner::finish(sums, sample, upstream, slopes, inner_scale());
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes& slopes, const Column<P>& column) const {
    Terms<Real, 1> terms = Inner::differentiate(slopes, capped(column), inner_scale());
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
  DEVICE Real inner_scale() const { return kTransform == kNoTransform ? Real(1) : scale; }

  // A logit of -inf stays masked under the cap.
  DEVICE Real capped(Real x) const {
    if constexpr (kTransform != kSoftCap) return x;
    return select(x < -Limits<Real>::kHuge, x, Tangent<Real>(x * per_cap).value);
  }

  DEVICE Column<P> capped(Column<P> column) const {
    column.x[0] = capped(column.x[0]);
    return column;
  }
};

}  // namespace cupyloss
