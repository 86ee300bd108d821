// The functions of a formula that need more than an expression. cupyloss/_formula/functions.py has
// the table that names them, with their derivatives.
#pragma once

#include "core/maths.hip"

namespace cupyloss {

// A function may end in a product, which must not fuse with the sum that takes its result.
template <class Real>
DEVICE Real rounded(Real x) {
  return rounded_product(x, Real(1));
}

// The library's division has a branch, across which neighbouring elements could not overlap. This
// one scales a divisor whose reciprocal would be flushed, and takes one step of Newton's method. So
// a quotient that a float can hold is exact.
DEVICE float quotient(float a, float b) {
  const float size = magnitude(b);
  const float scale = select(size > 0x1p64f, 0x1p-32f, select(size < 0x1p-64f, 0x1p32f, 1.0f));
  const float top = rounded_product(a, scale), bottom = b * scale, inverse = reciprocal(bottom);
  const float rough = rounded_product(top, inverse);
  const float better = fmaf(fmaf(-bottom, rough, top), inverse, rough);
  return select(better == better, better, rough);
}
DEVICE double quotient(double a, double b) { return a / b; }

template <class Real>
DEVICE Real sign_of(Real x) {
  return select(magnitude(x) > 0, with_sign_of(x, Real(1)), x);
}

template <class Real>
DEVICE Real greater_or_nan(Real a, Real b) {
  return select(a > b || a != a, a, b);
}

template <class Real>
DEVICE Real lesser_or_nan(Real a, Real b) {
  return select(a < b || a != a, a, b);
}

template <class Real>
DEVICE Real lead(Real a, Real b) {
  return select(a > b, Real(1), select(a == b, Real(0.5), Real(0)));
}

template <class Real>
DEVICE Real power_of_minus_one(Real p) {
  return p != rint(p) ? not_a_number<Real>() : p / 2 != rint(p / 2) ? Real(-1) : Real(1);
}

// For any x. The exponent is mostly an option, so all lanes take the same branch. A square is the
// usual power in a loss, and its derivative has the first.
DEVICE float any_power(float x, float p, float of_minus_one) {
  if (p == 2 || p == 1) return x * select(p == 2, x, 1.0f);
  const float size = binary_exponential(p * (rough_logarithm(magnitude(x)) * float(kLog2E)));
  return select(p == 0 || x == 1, 1.0f, select(x < 0, of_minus_one, 1.0f) * size);
}
DEVICE double any_power(double x, double p, double) { return exact_power(x, p); }

// Highest power first.
template <int N>
DEVICE float float_polynomial(float x, const float (&coefficients)[N]) {
  float sum = coefficients[0];
  UNROLL for (int i = 1; i < N; ++i) sum = fmaf(sum, x, coefficients[i]);
  return sum;
}

// exp(x^2) erfc(x) / 2 for x >= 0. Times x + 2, it is so smooth in (x - 2) / (x + 2) that a
// Chebyshev fit is good to 3e-8.
DEVICE float half_scaled_erfc(float x) {
  constexpr float kFit[] = {4.42884147e-05f, 3.67643616e-05f, -0.000304719086f, -0.000431040022f,
                            0.00153384704f,  0.00324373307f,  -0.0107533109f,   -0.0182217491f,
                            0.139735946f,    -0.343580313f,   0.510791353f};
  const float inverse = reciprocal(x + 2);
  return float_polynomial(fmaf(inverse, -4, 1), kFit) * inverse;
}
DEVICE double half_scaled_erfc(double x) { return erfcx(x) / 2; }

// The share of the standard normal distribution that lies below x. The part beyond |x| is
// exp(-x^2 / 2) times a factor that falls only as 1 / |x|, so its logarithm never underflows.
template <class Real>
struct Normal {
  Real x, half_square, fade, factor;

  DEVICE explicit Normal(Real at)
      : x(at),
        half_square(at / 2 * at),
        fade(exponential(-half_square)),
        factor(half_scaled_erfc(magnitude(at) * Real(0.7071067811865476))) {}

  DEVICE Real log_share() const {
    return select(x < 0, binary_logarithm(factor) * Real(kLog2) - half_square,
                  log1p_unit(-beyond(), -beyond() * reciprocal(1 - beyond())));
  }

  // The density over that share.
  DEVICE Real hazard() const {
    return Real(0.3989422804014327) * select(x < 0, Real(1), fade) *
           reciprocal(select(x < 0, factor, 1 - beyond()));
  }

 private:
  DEVICE Real beyond() const { return factor * fade; }
};

// x + hazard, which on the far left would cancel, and there comes from a continued fraction.
template <class Real>
DEVICE Real hazard_excess(Real x, Real hazard) {
  Real fraction = 0;
  UNROLL for (int k = sizeof(Real) == 4 ? 10 : 32; k > 0; --k) {
    fraction = k * reciprocal(fraction - x);
  }
  return select(x < -4, fraction, x + hazard);
}

[[maybe_unused]] constexpr double kPi = 3.141592653589793;

// From 3 on it is Stirling's series. In [1, 3] it is (x - 1) (x - 2) times a Chebyshev fit that is
// good to 9e-8, so both zeros are exact, and a smaller x steps up to there. Just below 1, the
// error is the logarithm's absolute one.
DEVICE float log_gamma_of_positive(float x) {
  constexpr float kFit[] = {7.81756169e-05f, -0.000158938513f, 0.000130632467f, -0.000319052305f,
                            0.000944296602f, -0.00214866367f,  0.00499156091f,  -0.0123766533f,
                            0.0329656257f,   -0.100317689f,    0.422784326f};
  const float above_one = select(x < 1, x, x - 1), above_two = select(x < 1, x - 1, x - 2);
  const float fit = float_polynomial(above_two, kFit);
  const float log_x = binary_logarithm(x) * float(kLog2), inverse = reciprocal(x),
              y = inverse * inverse;
  const float near = above_one * above_two * fit - select(x < 1, log_x, 0.0f);
  const float series = fmaf(fmaf(fmaf(-1.0f / 1680, y, 1.0f / 1260), y, -1.0f / 360), y, 1.0f / 12);
  return select(x < 3, near, fmaf(x - 0.5f, log_x - 1, fmaf(series, inverse, 0.418938533f)));
}

// Euler's reflection serves a negative x, with a fit of sin(pi f) / (pi f) for |f| <= 1/2.
DEVICE float log_gamma(float x) {
  const float result = log_gamma_of_positive(magnitude(x));
  if (__builtin_expect(!(x < 0), true)) return result;
  constexpr float kFit[] = {0.0247186446f, -0.190441753f, 0.811714843f, -1.64493321f, 1.0f};
  const float f = x - rint(x), wave = magnitude(f) * float_polynomial(f * f, kFit);
  return -((binary_logarithm(-x) + binary_logarithm(wave)) * float(kLog2) + result);
}
DEVICE double log_gamma(double x) { return lgamma(x); }

// The two derivatives of log_gamma step up to where their asymptotic series have converged. These
// share Bernoulli's numbers, each of which `weigh` is given with its index.
template <class Real>
constexpr int kGammaSteps = sizeof(Real) == 4 ? 4 : 12;

template <class Real, class Weigh>
DEVICE Real bernoulli_series(Real inverse, const Weigh& weigh) {
  constexpr double kNumbers[] = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                 5.0 / 66, -691.0 / 2730, 7.0 / 6};
  Real sum = 0;
  UNROLL for (int k = sizeof(Real) == 4 ? 4 : 7; k > 0; --k) {
    sum = (sum + Real(weigh(kNumbers[k - 1], 2 * k))) * (inverse * inverse);
  }
  return sum;
}

template <class Real>
DEVICE Real digamma(Real x) {
  const Real z = select(x < 0, 1 - x, x), inverse = reciprocal(z + kGammaSteps<Real>);
  Real sum = inverse / 2 + bernoulli_series(inverse, [](double b, int n) { return b / n; });
  UNROLL for (int k = kGammaSteps<Real> - 1; k >= 0; --k) sum += reciprocal(z + k);
  if (__builtin_expect(x < 0, false)) sum += Real(kPi) * cospi(x) * reciprocal(sinpi(x));
  return rough_logarithm(z + kGammaSteps<Real>) - sum;
}

template <class Real>
DEVICE Real trigamma(Real x) {
  const Real z = select(x < 0, 1 - x, x), inverse = reciprocal(z + kGammaSteps<Real>);
  Real sum =
      inverse * (1 + inverse / 2 + bernoulli_series(inverse, [](double b, int) { return b; }));
  UNROLL for (int k = kGammaSteps<Real> - 1; k >= 0; --k) sum += reciprocal((z + k) * (z + k));
  if (__builtin_expect(x < 0, false)) {
    const Real wave = Real(kPi) * reciprocal(sinpi(x));
    return wave * wave - sum;
  }
  return sum;
}

}  // namespace cupyloss
