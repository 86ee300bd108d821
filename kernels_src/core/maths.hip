// Scalar maths for both precisions. The float versions are built from single instructions:
// the library's log1pf and powf cost over a hundred each on AMD. Of double, the two that run for
// every element have no branches, so that neighbouring elements overlap and share their constants.
#pragma once

#include "core/meta.hip"

namespace cupyloss {

template <class Real>
struct Limits;
template <>
struct Limits<float> {
  static constexpr float kTiny = 1.17549435e-38f, kHuge = 3.40282347e+38f;
  static constexpr u32 kExponent = 0x7f800000u, kExponentUnit = 1u << 23;
};
template <>
struct Limits<double> {
  static constexpr double kTiny = 2.2250738585072014e-308, kHuge = 1.7976931348623157e+308;
  static constexpr u64 kExponent = 0x7ffull << 52, kExponentUnit = 1ull << 52;
};

template <class Real>
DEVICE Real not_a_number() {
  return Real(bit_cast<float>(0x7fc00000u));
}

template <class Real>
DEVICE Real infinity() {
  return Real(bit_cast<float>(0x7f800000u));
}

DEVICE float magnitude(float x) { return fabsf(x); }
DEVICE double magnitude(double x) { return fabs(x); }

DEVICE float with_sign_of(float sign, float x) { return copysignf(x, sign); }
DEVICE double with_sign_of(double sign, double x) { return copysign(x, sign); }

// A choice for which both values are worked out. For `?:` the compiler would branch around a
// special function, and could then not overlap neighbouring elements.
template <class Real>
DEVICE Real select(bool condition, Real if_true, Real if_false) {
  return condition ? if_true : if_false;
}

// These four ignore a NaN operand.
DEVICE float maximum(float a, float b) { return fmaxf(a, b); }
DEVICE double maximum(double a, double b) { return fmax(a, b); }
DEVICE float minimum(float a, float b) { return fminf(a, b); }
DEVICE double minimum(double a, double b) { return fmin(a, b); }

// Highest power first. A constant `scale` costs nothing.
template <int N>
DEVICE double polynomial(double x, const double (&coefficients)[N], double scale = 1) {
  double sum = scale * coefficients[0];
  UNROLL for (int i = 1; i < N; ++i) sum = fma(sum, x, scale * coefficients[i]);
  return sum;
}

// exp(x) for x < 650.
DEVICE float exponential(float x) { return fast_exp2(x * 1.44269504f); }

// With x = k log(2) + r, exp(x) is 2^k (1 + r + r^2 f(r)). f is a Chebyshev fit, good to 4e-17.
struct Reduced {
  static constexpr double kRounder = 0x1.8p52;  // Adding it leaves an integer in the low bits.
  double rounded, r;

  DEVICE explicit Reduced(double x) : rounded(fma(x, 1.4426950408889634, kRounder)) {
    const double k = rounded - kRounder;
    r = fma(k, -2.3190468138462996e-17, fma(k, -0.6931471805599453, x));
  }

  // 2^(k + more)
  DEVICE double power(int more = 0) const {
    return bit_cast<double>((bit_cast<u64>(rounded) + 1023 + more) << 52);
  }

  DEVICE double f(double scale = 1) const {
    return polynomial(r,
                      {2.510038549551032e-08, 2.7620088445409746e-07, 2.7557268459997064e-06,
                       2.4801521295954376e-05, 0.00019841269863053618, 0.0013888888917213717,
                       0.008333333333330062, 0.04166666666662413, 0.16666666666666669, 0.5},
                      scale);
  }
};

DEVICE double exponential(double x) {
  const Reduced own(x < -750 ? -750 : x);
  // Since 2^k may be denormal, the polynomial takes 2^-64 of it.
  return fma(fma(own.f(0x1p-64), own.r, 0x1p-64), own.r, 0x1p-64) * own.power(64);
}

// exp(x) and exp(x) - 1 - x from one polynomial, for |x| < 700.
struct Growth {
  double value, excess;

  DEVICE explicit Growth(double x) {
    const Reduced own(x);
    const double power = own.power(), bow = own.r * own.r * own.f();
    value = fma(power, own.r + bow, power);
    excess = fma(power, bow, fma(power, own.r, (power - 1) - x));
  }
};

// exp(x * scale) for x <= 0 < scale. In float, a scale that many x share costs nothing.
DEVICE float exponential(float x, float scale) { return fast_exp2(x * (scale * 1.44269504f)); }
DEVICE double exponential(double x, double scale) { return exponential(x * scale); }

// 2^x for x < 950. A caller that scales x anyway saves a multiplication by it.
[[maybe_unused]] constexpr double kLog2E = 1.4426950408889634, kLog2 = 0.6931471805599453;
DEVICE float binary_exponential(float x) { return fast_exp2(x); }
DEVICE double binary_exponential(double x) { return exponential(x * kLog2); }

// log2(x) for a normal x, with an absolute error near 1.
DEVICE float binary_logarithm(float x) { return fast_log2(x); }
DEVICE double binary_logarithm(double x) { return log2(x); }

DEVICE float reciprocal(float x) { return fast_reciprocal(x); }
DEVICE double reciprocal(double x) { return 1 / x; }

// For x >= 0. The logarithm's rounding costs about 2e-13 in double, at the ends of its range.
DEVICE float power(float x, float p) { return fast_exp2(p * fast_log2(x)); }
DEVICE double power(double x, double p) { return exp(p * log(x)); }

// These are the library's: for once a row, where the last digits count.
DEVICE float square_root(float x) { return sqrtf(x); }
DEVICE double square_root(double x) { return sqrt(x); }
DEVICE float cube_root(float x) { return cbrtf(x); }
DEVICE double cube_root(double x) { return cbrt(x); }
DEVICE float arc_tangent(float x) { return atanf(x); }
DEVICE double arc_tangent(double x) { return atan(x); }
DEVICE float exact_power(float x, float p) { return powf(x, p); }
DEVICE double exact_power(double x, double p) { return pow(x, p); }

// log(1 + x) for x in [-1/2, 1], given share = x / (1 + x). The hardware's logarithm has an
// absolute error, which would swamp a small x. But x + share is 2 sinh(log(1 + x)), and the factor
// that undoes the sinh is so smooth in x * share that five minimax terms give it to 4e-8.
DEVICE float log1p_unit(float x, float share) {
  const float y = x * share;
  float factor = 0.000604895351f;
  factor = fmaf(factor, y, -0.00349371624f);
  factor = fmaf(factor, y, 0.0166531876f);
  factor = fmaf(factor, y, -0.0833325014f);
  return (x + share) * fmaf(factor, y, 0.5f);
}

// The same with eleven terms, to 4e-17.
DEVICE double log1p_unit(double x, double share) {
  const double factor =
      polynomial(x * share, {7.273208430072897e-08, -4.880697238945993e-07, 2.2557418672828482e-06,
                             -9.702345038960492e-06, 4.162285152417836e-05, -0.00018037489105793145,
                             0.0007936507715968471, -0.0035714285705720056, 0.01666666666665373,
                             -0.0833333333333333, 0.5});
  return (x + share) * factor;
}

// log(1 + x) for any x >= -1.
DEVICE float log_one_plus(float x) {
  const bool is_small = magnitude(x - 0.25f) < 0.75f;
  return is_small ? log1p_unit(x, x * reciprocal(1 + x)) : fast_log2(1 + x) * 0.693147181f;
}
DEVICE double log_one_plus(double x) { return log1p(x); }

// exp(x) - 1. Near 0 it is Taylor's series, good to 4e-8.
DEVICE float exp_minus_one(float x) {
  float factor = 1.0f / 5040;
  factor = fmaf(factor, x, 1.0f / 720);
  factor = fmaf(factor, x, 1.0f / 120);
  factor = fmaf(factor, x, 1.0f / 24);
  factor = fmaf(factor, x, 1.0f / 6);
  factor = fmaf(factor, x, 0.5f);
  return select(magnitude(x) < 0.4f, fmaf(x * x, factor, x), exponential(x) - 1);
}
DEVICE double exp_minus_one(double x) { return expm1(x); }

// exp(x) for any x.
DEVICE float any_exponential(float x) { return exponential(x); }
DEVICE double any_exponential(double x) { return exp(x); }

// (exp(x) - 1 - x) / x^2 by Taylor's series, for |x| < 1/2.
template <class Real>
DEVICE Real exp_remainder(Real x) {
  constexpr int kLast = sizeof(Real) == 4 ? 8 : 15;
  double coefficient = 1;
  UNROLL for (int k = 2; k <= kLast; ++k) coefficient /= k;
  Real sum = Real(coefficient);
  UNROLL for (int k = kLast; k > 2; --k) sum = sum * x + Real(coefficient *= k);
  return sum;
}

// log(x), with an absolute error near 1. The hardware's own would flush a denormal x.
DEVICE float rough_logarithm(float x) {
  const bool is_denormal = x < Limits<float>::kTiny;
  return (fast_log2(is_denormal ? x * 0x1p32f : x) - (is_denormal ? 32 : 0)) * 0.693147181f;
}
DEVICE double rough_logarithm(double x) { return log(x); }

DEVICE float logarithm(float x) {
  return select(magnitude(x - 1.25f) < 0.75f, log1p_unit(x - 1, (x - 1) * reciprocal(x)),
                rough_logarithm(x));
}
DEVICE double logarithm(double x) { return log(x); }

template <class Real>
struct Tangent {
  Real fade, share;   // exp(-2|x|), and one over 1 more than that.
  Real value, slope;  // Of tanh(x).

  DEVICE explicit Tangent(Real x)
      : fade(exponential(-2 * magnitude(x))),
        share(reciprocal(1 + fade)),
        value(with_sign_of(x, exp_minus_one(-2 * magnitude(x)) * share)),
        slope(4 * fade * share * share) {}
};

// tanh(x) within this reach, in half the instructions. It is a minimax fit, good to 3e-8.
[[maybe_unused]] constexpr float kNearTangentReach = 1.5f;
DEVICE float near_tangent(float x) {
  const float y = x * x, over = fmaf(-0.0145307379f, y, -0.333333224f);
  const float under = fmaf(fmaf(0.01553482f, y, 0.443590283f), y, 1);
  return fmaf(x * y, over * reciprocal(under), x);
}

// The greatest power of two that is no more than x, as far as its reciprocal is a normal number.
// Scaling by it is exact.
template <class Real>
DEVICE Real power_of_two_below(Real x) {
  using Bits = Unsigned<sizeof(Real)>;
  constexpr Bits kMask = Limits<Real>::kExponent, kMost = kMask - 2 * Limits<Real>::kExponentUnit;
  return bit_cast<Real>(lesser(Bits(bit_cast<Bits>(x) & kMask), kMost));
}

template <class Real>
DEVICE Real invert_power_of_two(Real x) {
  using Bits = Unsigned<sizeof(Real)>;
  return bit_cast<Real>(
      Bits(Limits<Real>::kExponent - Limits<Real>::kExponentUnit - bit_cast<Bits>(x)));
}

// 1 / x, or 0 in the place of infinity.
template <class Real>
DEVICE Real reciprocal_or_zero(Real x) {
  return x == 0 ? Real(0) : reciprocal(x);
}

// weight * x, where a zero weight wins over an infinite x.
template <class Real>
DEVICE Real times(Real weight, Real x) {
  return weight == 0 ? Real(0) : weight * x;
}

// max(x, 0) that keeps a NaN.
template <class Real>
DEVICE Real rectify(Real x) {
  return x <= 0 ? Real(0) : x;
}

// `value`, unless `x` is NaN.
template <class Real>
DEVICE Real unless_nan(Real x, Real value) {
  return x != x ? x : value;
}

// A logit folded onto its positive side, where nothing overflows or cancels.
template <class Real>
struct Logistic {
  bool flipped;
  Real size;      // |x|
  Real odds;      // exp(-|x|)
  Real likely;    // sigmoid(|x|)
  Real unlikely;  // sigmoid(-|x|)
  Real tail;      // softplus(-|x|)

  DEVICE explicit Logistic(Real x)
      : flipped(x < 0),
        size(magnitude(x)),
        odds(exponential(-size)),
        likely(reciprocal(1 + odds)),
        unlikely(odds * likely),
        tail(log1p_unit(odds, unlikely)) {}

  // Turns an odd function of |x| into that of x.
  DEVICE Real unfold(Real y) const { return flipped ? -y : y; }
};

}  // namespace cupyloss
