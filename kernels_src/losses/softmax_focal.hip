// Softmax focal loss: w * miss^gamma * z, where z is the cross-entropy and miss = 1 - exp(-z).
//
// It is a function of z alone, so the cross-entropy's own sums serve, and the chain rule does the
// rest. The class weight stays outside the focus.
#pragma once

#include "losses/cross_entropy.hip"

namespace cupyloss {

template <class P>
struct SoftmaxFocal {
  using Real = typename P::Real;
  using Plain = CrossEntropy<P, false, false>;
  using Sums = typename Plain::Sums;

  Real gamma;

  struct Slopes {
    typename Plain::Slopes plain;
    Real focus, slope, bend, per_miss;  // The last two multiply to the second derivative by z.
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>& sample, const Column<P> (&columns)[N]) const {
    Plain{}.add(sums, sample, columns, 1);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const { return Plain{}.merge(a, b, 1); }

  DEVICE Real finish(const Sums& sums, Sample<P> sample, Real upstream, Slopes& slopes) const {
    const Real weight = sample.class_weight;
    sample.class_weight = 1;
    const Real z = Plain{}.finish(sums, sample, Real(1), slopes.plain, 1),
               miss = -slopes.plain.at_label;
    const Real hit = exponential(-z), focus = gamma == 0 ? Real(1) : exact_power(miss, gamma);
    // hit * z / miss tends to 1 for a sure hit, and to 0 for a sure miss.
    slopes.per_miss = reciprocal(maximum(miss, Limits<Real>::kTiny));
    const Real rate = miss < Limits<Real>::kTiny ? Real(1) : times(hit, z) * slopes.per_miss;
    slopes.focus = weight * upstream * focus;
    slopes.slope = slopes.focus * (1 + gamma * rate);
    slopes.bend = slopes.focus * gamma * times(hit, 2 - z + (gamma - 1) * rate);
    return weight * focus * z;
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes& slopes, const Column<P>& column) const {
    const Terms<Real, 1> plain = Plain{}.differentiate(slopes.plain, column, 1);
    const Real error = plain.gradient[0];
    return {0,
            {slopes.slope * error},
            slopes.slope * plain.hessian + slopes.bend * error * (error * slopes.per_miss),
            slopes.focus * plain.hessian};
  }
};

}  // namespace cupyloss
