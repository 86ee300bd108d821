// A p-norm and its gradient, accumulated in pieces. Powers are taken relative to the largest
// entry so far, so they neither overflow nor vanish before the norm itself does.
#pragma once

#include "core/maths.hip"

namespace cupyloss {

// Kinds 1 to 4 have that p, which needs no logarithm. A mild p is any other from 1.001 to 5.
enum NormKind { kAnyNorm, kSumNorm, kEuclideanNorm, kCubicNorm, kQuarticNorm, kMaxNorm, kMildNorm };

template <class Real, int kKind>
struct Norm {
  static constexpr bool kIsHigher =
      kKind == kCubicNorm || kKind == kQuarticNorm || kKind == kMildNorm;
  // A power of two is much the cheaper to scale by. It leaves the largest entry between 2^-23 and
  // 4, whose powers stay in range only for a small p.
  static constexpr bool kHasBinaryUnit = kKind == kEuclideanNorm || kIsHigher;

  // The norm is unit * sum^(1/p). For the max norm, `sum` counts the entries that tie for it.
  Real unit = kHasBinaryUnit ? Limits<Real>::kTiny : Real(0);
  Real sum = 0;

  struct Slope {
    Real unit, factor;

    DEVICE Real at(Real d, Real p) const {
      const Real inverse = invert(unit);
      if constexpr (kKind == kEuclideanNorm) {
        return times(factor, d * inverse);
      } else if constexpr (kIsHigher) {
        const Real size = minimum(raised<1>(magnitude(d) * inverse, p), kSteepest);
        return rounded_product(with_sign_of(d, size), factor);
      } else {
        Real size = 1;
        if constexpr (kKind == kMaxNorm) size = Real(magnitude(d) == unit);
        if constexpr (kKind == kAnyNorm) {
          const Real relative = ratio(magnitude(d), unit, inverse);
          size = relative == 0 ? Real(0) : power(relative, p - 1);
        }
        size = d > 0 ? size : d < 0 ? -size : Real(0);
        return kKind == kAnyNorm ? rounded_product(size, factor) : size * factor;
      }
    }
  };

  template <int N>
  DEVICE void add(const Real (&d)[N], Real p) {
    Real piece = 0;
    if constexpr (kKind == kSumNorm) {
      UNROLL for (int i = 0; i < N; ++i) piece += magnitude(d[i]);
      sum += piece;
    } else {
      Real top = unit;
      UNROLL for (int i = 0; i < N; ++i) top = larger(top, magnitude(d[i]));
      if constexpr (kHasBinaryUnit) top = power_of_two_below(top);
      const Real inverse = invert(top);
      UNROLL for (int i = 0; i < N; ++i) piece += term(magnitude(d[i]), top, inverse, p);
      sum = sum * term(unit, top, inverse, p) + piece;
      unit = top;
    }
  }

  // The same bits in either order, so that all lanes of a row agree on ties and on the kink.
  DEVICE Norm merged(const Norm& other, Real p) const {
    if constexpr (kKind == kSumNorm) return {unit, sum + other.sum};
    const bool leads = unit >= other.unit;
    const Norm high = leads ? *this : other, low = leads ? other : *this;
    const Real top = larger(unit, other.unit);
    return {top, high.sum + low.sum * term(low.unit, top, invert(top), p)};
  }

  // The norm divided by the unit.
  DEVICE Real root(Real p) const {
    if constexpr (kKind == kSumNorm) return sum;
    if constexpr (kKind == kEuclideanNorm) return square_root(sum);
    if constexpr (kKind == kCubicNorm) return cube_root(sum);
    if constexpr (kKind == kQuarticNorm) return square_root(square_root(sum));
    if constexpr (kKind == kMaxNorm) return 1;
    return exact_power(sum, 1 / p);
  }

  // Like a slope, it is rounded before it is subtracted from another, so that equal ones cancel.
  DEVICE Real length(Real root) const {
    return kKind == kSumNorm ? root : kKind == kAnyNorm ? rounded_product(unit, root) : unit * root;
  }

  // The gradient times `share`. A zero norm has none.
  DEVICE Slope slope(Real root, Real share) const {
    Real factor = root * reciprocal(sum);
    if constexpr (kKind == kSumNorm) factor = 1;
    if constexpr (kKind == kEuclideanNorm) factor = reciprocal(root);
    if (kIsHigher && sum > Limits<Real>::kHuge) factor = 1 / kSteepest;
    return {unit, share * (sum == 0 ? Real(0) : factor)};
  }

 private:
  // No finite entry of a higher norm reaches this slope. Infinite ones are cut to it, and end as 1.
  static constexpr Real kSteepest = 512;

  // The greater of the two. For the max norm it keeps a NaN, which other norms pass on through
  // their sum.
  DEVICE static Real larger(Real a, Real b) {
    return kKind == kMaxNorm ? (a > b || a != a ? a : b) : maximum(a, b);
  }

  // A factor that brings `top` into the range where its reciprocal neither is flushed to 0 nor
  // overflows.
  DEVICE static Real headroom(Real top) { return top > 1 ? Real(0.25) : Real(0x1p60); }

  DEVICE static Real invert(Real top) {
    if constexpr (kHasBinaryUnit) return invert_power_of_two(top);
    return reciprocal(top * headroom(top));
  }

  // size / top, exactly 1 at the top and never above it: a large p magnifies any excess. Below the
  // top, an inverse that is good to 1 ulp cannot make it round to more.
  DEVICE static Real ratio(Real size, Real top, Real inverse) {
    return size == top ? Real(1) : size * headroom(top) * inverse;
  }

  // x^(p - kLess)
  template <int kLess = 0>
  DEVICE static Real raised(Real x, Real p) {
    if constexpr (kKind == kMildNorm) return power(x, p - kLess);
    constexpr int kPower = kKind - kLess;
    return (x * x) * (kPower == 2 ? Real(1) : kPower == 3 ? x : x * x);
  }

  // (size / top)^p
  DEVICE static Real term(Real size, Real top, Real inverse, Real p) {
    if constexpr (kHasBinaryUnit) return raised(size * inverse, p);
    if constexpr (kKind == kMaxNorm) return Real(size == top);
    return power(ratio(size, top, inverse), p);
  }
};

}  // namespace cupyloss
