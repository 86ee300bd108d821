// Losses of the residual alone, for regression.
#pragma once

#include "elements/elements.hip"

namespace cupyloss {

// The terms of a loss of predictions - targets. Further inputs have no gradient.
template <int kInputs, class Real>
DEVICE Terms<Real, kInputs> of_residual(Real residual, Real value, Real slope, Real curvature) {
  return {value, {slope, -slope}, unless_nan(residual, curvature)};
}

// Near 0, log cosh r is -log(1 - tanh^2 r) / 2. Further out it is |r| - log 2 + log(1 +
// exp(-2|r|)).
template <class P>
struct LogCosh {
  using Real = typename P::Real;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Real r = inputs[0] - inputs[1], size = magnitude(r);
    const Tangent<Real> tanh(r);
    const bool is_near = size < Real(0.8);
    const Real small = is_near ? -tanh.value * tanh.value : tanh.fade;
    const Real tail = log1p_unit(small, small * reciprocal(1 + small));
    return of_residual<2>(r, is_near ? tail / -2 : size + (tail - Real(kLog2)), tanh.value,
                          tanh.slope);
  }
};

template <class P>
struct Pinball {
  using Real = typename P::Real;

  Real quantile;  // Unless it is an array.

  DEVICE Terms<Real, 3> operator()(const Real (&inputs)[3]) const {
    const Real q = P::template kIsGiven<2> ? inputs[2] : quantile;
    const Real r = unless_nan(q, inputs[0] - inputs[1]), slope = r > 0 ? 1 - q : r < 0 ? -q : r;
    return of_residual<3>(r, times(slope, r), slope, Real(0));
  }
};

}  // namespace cupyloss
