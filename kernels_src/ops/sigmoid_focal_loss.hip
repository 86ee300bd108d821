// Sigmoid focal loss: A * c * q^gamma, for one exponential and one reciprocal.
//
// With the logit folded to z = |x|, and u the target's mass on the side that x speaks against,
//   c = softplus(-z) + u z          dc/dz = u s - (1 - u)(1 - s)       where s = sigmoid(z)
//   q = u s + (1 - u)(1 - s)        dq/dz = (2u - 1) s (1 - s)
// For a target of 0 or 1 each has a single term, so confident predictions keep all their digits.
#pragma once

#include "skeletons/elements.hip"

namespace cupyloss {

template <class P, bool kSquares>
struct Focal {
  using Real = typename P::Real;

  Real alpha, beta, gamma;  // beta weighs the negatives.

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Logistic<Real> z(inputs[0]);
    const Real t = inputs[1], u = z.flipped ? t : 1 - t, exponent = kSquares ? Real(2) : gamma;
    const Real balance = alpha * t + beta * (1 - t);
    const Real entropy = u * balance == 0 ? z.tail : u * z.size + z.tail;
    const Real other = z.unlikely - u * z.unlikely, miss = u * z.likely + other;
    const Real floored = maximum(miss, Limits<Real>::kTiny);
    const Real focus = kSquares ? miss * miss : power(floored, gamma);
    const Real weight = balance * focus;

    // At an infinite logit c is infinite where dq/dz is 0, and their product tends to 0.
    const Real finite_entropy = minimum(entropy, Limits<Real>::kHuge);
    const Real curvature = z.likely * z.unlikely, error = u * z.likely - other;
    const Real turn = (2 * u - 1) * curvature, rate = turn * reciprocal(floored);

    Terms<Real, 2> terms;
    terms.value = weight * entropy;
    terms.gradient[0] =
        z.unfold(kSquares ? balance * miss * (miss * error + 2 * (finite_entropy * turn))
                          : weight * (error + gamma * (finite_entropy * rate)));
    terms.gradient[1] = target_gradient(z, u, balance, miss, focus, exponent);
    const Real bend = 2 * error + finite_entropy * ((exponent - 1) * rate + z.unlikely - z.likely);
    terms.hessian = weight * (curvature + exponent * times(rate, bend));
    terms.least_hessian = weight * curvature;
    return terms;
  }

 private:
  // As steep * z + flat, so that an infinite z gives one infinity and not two that cancel.
  DEVICE Real target_gradient(const Logistic<Real>& z, Real u, Real balance, Real miss, Real focus,
                              Real exponent) const {
    // Where q underflows it equals c and exp(-z), and a small gamma brings it back into range.
    const bool underflows = miss < Limits<Real>::kTiny;
    if (underflows) focus = exponential(-times(exponent, z.size));
    const Real inverse = reciprocal(maximum(miss, Limits<Real>::kTiny)), tilt = alpha - beta;
    const Real lean = exponent * balance * z.unfold(z.unlikely - z.likely);
    const Real steep = tilt * u - z.unfold(balance) + lean * (u * inverse);
    const Real flat = tilt * z.tail + lean * (underflows ? Real(1) : z.tail * inverse);
    return times(focus * steep, z.size) + focus * flat;
  }
};

}  // namespace cupyloss
