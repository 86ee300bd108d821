// Negative log-likelihoods and deviances, for regression.
#pragma once

#include "elements/elements.hip"

namespace cupyloss {

[[maybe_unused]] constexpr double kHalfLogTwoPi = 0.9189385332046728;

template <class P, bool kLogInput, bool kFull>
struct Poisson {
  using Real = typename P::Real;

  Real eps;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Real x = inputs[0], t = inputs[1];
    const Real rate = kLogInput ? any_exponential(x) : x,
               log_rate = kLogInput ? x : logarithm(x + eps);
    const Real per_rate = reciprocal(x + eps), ratio = times(t, per_rate);
    Terms<Real, 2> terms{
        unless_nan(t, rate > Limits<Real>::kHuge ? rate : rate - times(t, log_rate))};
    terms.gradient[0] = kLogInput ? rate - t : unless_nan(x, 1 - ratio);
    terms.gradient[1] = unless_nan(t, -log_rate);
    terms.hessian = kLogInput ? unless_nan(t, rate) : unless_nan(x, times(ratio, per_rate));
    if (kFull && t > 1) {
      const Real log_t = logarithm(t);
      terms.value += t * (log_t - 1) + (log_t / 2 + Real(kHalfLogTwoPi));
      terms.gradient[1] += log_t + reciprocal(2 * t);
    }
    return terms;
  }
};

// With d = x - log y, a = 2 - p and b = 1 - p, half the deviance is y^a (f(a) - f(b)), where
// f(c) = (exp(c d) - 1 - c d) / c. Neither part is negative, and each tends to 0 with its c. So
// nothing cancels near a perfect fit, or near the ends of the range of p.
template <class P>
struct Tweedie {
  using Real = typename P::Real;

  Real a, b;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Real x = inputs[0], y = inputs[1];
    if constexpr (sizeof(Real) == 8 && !P::kTargetGradient) {
      // Arithmetic bounds float64. Far from overflow, two polynomials can do the work of four.
      const Real log_y = logarithm(y == 0 ? 1 : y), d = x - log_y;
      if (__builtin_expect(magnitude(x) < 300 && magnitude(log_y) < 300, true)) {
        const Growth up(a * d), down(b * d);
        const Real base = exponential(a * log_y), high = base * up.value;
        const Real low = y == 0 ? 0 : base * down.value;
        const Real parts = up.excess * reciprocal_or_zero(a) - down.excess * reciprocal_or_zero(b);
        return {2 * (y == 0 ? high * reciprocal(a) : base * parts),
                {2 * (high - low)},
                2 * (a * high - b * low)};
      }
    }
    return anywhere(x, y);
  }

 private:
  DEVICE Terms<Real, 2> anywhere(Real x, Real y) const {
    const Real log_y = logarithm(y), d = x - log_y;
    const Real base = any_exponential(times(a, log_y)), high = any_exponential(times(a, x));
    const Real low = select(y == 0, y, any_exponential(log_y + times(b, x)));
    // `far` is y^a exp(c d), which may be finite although its second factor is not.
    const auto part = [&](Real c, Real far) {
      const Real z = c * d, size = magnitude(c);
      return select(magnitude(z) < Real(0.5), base * (size * d * d) * exp_remainder(z),
                    (far - base * (1 + z)) * reciprocal(size));
    };
    Real half =
        select(magnitude(x) > Limits<Real>::kHuge, magnitude(x), part(a, high) + part(b, low));
    half = select(y == 0, high * reciprocal(a), half);
    const Real lead = b == 0 ? d : exp_minus_one(b * d) * reciprocal(b);
    const Real by_target = y == 0 ? -infinity<Real>() : -any_exponential(b * log_y) * lead;
    return {2 * unless_nan(y, half),
            {2 * unless_nan(x, high - low), 2 * by_target},
            2 * (a * high - b * low)};
  }
};

// As in PyTorch, raising the variance to `eps` does not stop its gradient.
template <class P>
struct Gaussian {
  using Real = typename P::Real;

  Real eps, constant;

  DEVICE Terms<Real, 3> operator()(const Real (&inputs)[3]) const {
    const Real r = inputs[0] - inputs[1], variance = inputs[2] < eps ? eps : inputs[2];
    const Real precision = reciprocal(variance), slope = unless_nan(variance, times(r, precision));
    const Real half_square = slope * (r / 2);
    const Real rest =
        half_square > Limits<Real>::kHuge ? Real(0) : logarithm(variance) / 2 + constant;
    return {half_square + rest,
            {slope, -slope, (Real(0.5) - half_square) * precision},
            unless_nan(r, precision)};
  }
};

}  // namespace cupyloss
