// Sigmoid focal loss: A * c * q^gamma, for one exponential and one reciprocal.
//
// With the logit folded to z = |x|, and u the target's mass on the side that x speaks against,
//   c = softplus(-z) + u z     dc/dz = u - r                   where r = sigmoid(-z)
//   q = u + (1 - 2u) r         dq/dz = (2u - 1) r (1 - r)
// For a target of 0 or 1 nothing cancels, so confident predictions keep all their digits.
#pragma once

#include "elements/elements.hip"

namespace cupyloss {

// kGamma is 0 or 2, which need no power, or negative for any other. A kSmallAlpha would lose
// digits as a difference from beta, and so costs one more instruction.
// With kAnyTarget, a target may lie outside [0, 1], and q may then be negative.
template <class P, int kGamma, bool kSmallAlpha, bool kAnyTarget = false>
struct Focal {
  using Real = typename P::Real;
  static constexpr bool kSquares = kGamma == 2;

  Real alpha, beta, gamma;  // beta weighs the negatives.

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Logistic<Real> z(inputs[0]);
    const Real t = inputs[1], u = z.flipped ? t : 1 - t, exponent = kGamma < 0 ? gamma : kGamma;
    const Real balance = kSmallAlpha ? alpha * t + (beta - beta * t) : (alpha - beta) * t + beta;
    const Real miss = u - (2 * u - 1) * z.unlikely, floored = off_zero(miss);
    const Real focus = focused(miss), weight = balance * focus;
    // An infinite logit is left out where it would meet a factor of 0.
    const Real entropy = (kGamma == 0 ? u * balance : weight) == 0 ? z.tail : u * z.size + z.tail;

    // At an infinite logit c is infinite where dq/dz is 0, and their product tends to 0.
    const Real finite_entropy = minimum(entropy, Limits<Real>::kHuge);
    const Real curvature = z.likely * z.unlikely, error = u - z.unlikely;
    const Real turn = (2 * u - 1) * curvature, rate = turn * reciprocal(floored);

    Terms<Real, 2> terms;
    terms.value = weight * entropy;
    const Real bent = kGamma == 0 ? error : error + gamma * (finite_entropy * rate);
    terms.gradient[0] = z.unfold(weight * bent);
    terms.gradient[1] = target_gradient(z, u, balance, miss, focus, exponent);
    const Real bend = 2 * error + finite_entropy * ((exponent - 1) * rate + z.unlikely - z.likely);
    terms.hessian = weight * (curvature + exponent * times(rate, bend));
    terms.least_hessian = weight * curvature;
    if constexpr (kSquares) square(terms, z, inputs[0], t, balance);
    if constexpr (P::template kIsBinary<1>) simplify(terms, z, inputs[0], t != 0);
    return terms;
  }

 private:
  DEVICE Real focused(Real miss) const {
    if constexpr (kGamma >= 0) return kSquares ? miss * miss : Real(1);
    if constexpr (!kAnyTarget) return power(maximum(miss, Real(0)), gamma);
    const int whole = int(minimum(gamma, Real(1 << 30)));
    const Real of_minus_one = Real(whole) < gamma ? not_a_number<Real>() : Real(1 - whole % 2 * 2);
    return power(magnitude(miss), gamma) * (miss < 0 ? of_minus_one : Real(1));
  }

  DEVICE static Real off_zero(Real miss) {
    return kAnyTarget && miss <= -Limits<Real>::kTiny ? miss : maximum(miss, Limits<Real>::kTiny);
  }

  // The same for a gamma of 2. A square does not mind the sign of x, so u, r and q keep it. Any
  // other power would have to take it off q again, which costs more than it saves.
  DEVICE static void square(Terms<Real, 2>& terms, const Logistic<Real>& z, Real x, Real t,
                            Real balance) {
    const Real u = Real(x >= 0) - t, r = z.unfold(z.unlikely), lean = 2 * t - 1;
    const Real miss = u + lean * z.unlikely, scale = balance * miss, weight = scale * miss;
    const Real entropy = weight == 0 ? z.tail : u * x + z.tail;
    const Real turn = minimum(entropy, Limits<Real>::kHuge) * (lean * z.likely * r);
    terms.value = weight * entropy;
    terms.gradient[0] = scale * (miss * (u - r) - 2 * turn);
  }

  // The same for a target that is known to be 0 or 1, in about a sixth fewer instructions.
  DEVICE void simplify(Terms<Real, 2>& terms, const Logistic<Real>& z, Real x, bool is_set) const {
    const Real signed_balance = is_set ? -alpha : beta, balance = magnitude(signed_balance);
    const Real excess = signed_balance * x;  // Its NaN, of 0 times infinity, is dropped below.
    const Real miss = excess > 0 ? z.likely : z.unlikely, hit = excess > 0 ? z.unlikely : z.likely;
    const Real cost = balance * z.tail + maximum(excess, Real(0));
    // The logarithm of `miss` is at hand, so its power needs none of its own.
    const Real log_miss = excess > 0 ? -z.tail : -z.tail - z.size;
    const Real focus = kGamma < 0 ? exponential(gamma * log_miss) : focused(miss);
    const Real bent = gamma * (minimum(cost, Limits<Real>::kHuge) * hit);
    const Real slope = focus * (balance * miss + bent);
    terms.value = focus * cost;
    terms.gradient[0] = is_set ? -slope : slope;
  }

  // As steep * z + flat, so that an infinite z gives one infinity and not two that cancel.
  DEVICE Real target_gradient(const Logistic<Real>& z, Real u, Real balance, Real miss, Real focus,
                              Real exponent) const {
    // Where q underflows it equals c and exp(-z), and a small gamma brings it back into range.
    const bool underflows = magnitude(miss) < Limits<Real>::kTiny;
    if (underflows) focus = exponential(-times(exponent, z.size));
    const Real inverse = reciprocal(off_zero(miss)), tilt = alpha - beta;
    const Real lean = exponent * balance * z.unfold(z.unlikely - z.likely);
    const Real steep = tilt * u - z.unfold(balance) + lean * (u * inverse);
    const Real flat = tilt * z.tail + lean * (underflows ? Real(1) : z.tail * inverse);
    return times(focus * steep, z.size) + focus * flat;
  }
};

template <class P, int kGamma, bool kSmallAlpha>
using AnyTargetFocal = Focal<P, kGamma, kSmallAlpha, true>;

}  // namespace cupyloss
