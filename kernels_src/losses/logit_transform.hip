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
    Real slopes[N];
    cap(columns, own, slopes);
    Inner::add(sums, sample, own, inner_scale());
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    return Inner::merge(a, b, inner_scale());
  }

  template <class Upstream>
  DEVICE Upstream finish(const Sums& sums, Sample<P> sample, Upstream upstream,
                         Slopes& slopes) const {
    Column<P> given[1] = {{{sample.at_label[0]}}}, own[1];
    Real slope[1];
    cap(given, own, slope);
    sample.at_label[0] = own[0].x[0];
    return Inner::finish(sums, sample, upstream, slopes, inner_scale());
  }

  template <int N>
  DEVICE void differentiate(const Slopes& slopes, const Column<P> (&columns)[N],
                            Terms<Real, 1> (&all)[N]) const {
    Column<P> own[N];
    Real tanh_slopes[N];
    cap(columns, own, tanh_slopes);
    UNROLL for (int i = 0; i < N; ++i) {
      Terms<Real, 1>& terms = all[i] = Inner::differentiate(slopes, own[i], inner_scale());
      if constexpr (kTransform == kNoTransform) continue;
      Real slope = scale, bend = 0;
      if constexpr (kTransform == kSoftCap) {
        slope = scale * per_cap * tanh_slopes[i];
        bend = -2 * per_cap * slope * maximum(own[i].x[0], Real(-1));
      }
      terms.hessian = terms.hessian * slope * slope + terms.gradient[0] * bend;
      terms.least_hessian *= slope * slope;
      terms.gradient[0] *= slope;
    }
  }

 private:
  DEVICE Real inner_scale() const { return kTransform == kNoTransform ? Real(1) : scale; }

  // Nearly all logits of a real model are within the reach of `near_tangent`, so a batch seldom
  // takes the branch. Either way a logit gets the same bits, as its row's maximum must.
  template <int N>
  DEVICE void cap(const Column<P> (&columns)[N], Column<P> (&own)[N], Real (&slopes)[N]) const {
    UNROLL for (int i = 0; i < N; ++i) own[i] = columns[i];
    if constexpr (kTransform == kSoftCap) {
      constexpr bool kHasNear = sizeof(Real) == 4;
      const auto argument = [&](int i) { return rounded_product(columns[i].x[0], per_cap); };
      const auto take_near = [&](int i) {
        const Real tanh = own[i].x[0] = near_tangent(float(argument(i)));
        slopes[i] = 1 - tanh * tanh;
      };
      Real largest = 0;
      UNROLL for (int i = 0; i < N; ++i) largest = maximum(largest, magnitude(argument(i)));
      // Before the branch it overlaps with other work, but many columns would then spill.
      constexpr bool kIsEarly = N <= 8;
      UNROLL for (int i = 0; i < N && kIsEarly; ++i) take_near(i);
      if (__builtin_expect(kHasNear && largest <= kNearTangentReach, true)) {
        UNROLL for (int i = 0; i < N && !kIsEarly; ++i) take_near(i);
        return;
      }
      UNROLL for (int i = 0; i < N; ++i) {
        if constexpr (!kIsEarly) take_near(i);
        const Real x = columns[i].x[0];
        const bool is_near = kHasNear && magnitude(argument(i)) <= kNearTangentReach;
        const Tangent<Real> far(argument(i));
        // Out of the near reach, nothing cancels in the plain formula.
        const Real tanh = kHasNear ? with_sign_of(x, 1 - 2 * far.fade * far.share) : far.value;
        // A logit of -inf stays masked under the cap.
        own[i].x[0] = select(is_near, own[i].x[0], select(x < -Limits<Real>::kHuge, x, tanh));
        slopes[i] = select(is_near, slopes[i], far.slope);
      }
    }
  }
};

}  // namespace cupyloss
