// Losses of probabilities and their logarithms, which take no sigmoid or softmax.
#pragma once

#include "elements/elements.hip"
#include "rows/rows.hip"

namespace cupyloss {

// One of p and 1 - p is at most 1/2, and exact. Both logarithms come from that one.
template <class P>
struct LogLoss {
  using Real = typename P::Real;
  // In the place of an infinite slope at 0 and 1: PyTorch's, or else the most that float16 holds.
  static constexpr Real kSteepest = kIsSame<At<0, typename P::InputTypes>, f16> ? 65504 : 1e12;
  // A smaller share counts as this one, so that a slope has room for a weight or a loss scale.
  static constexpr Real kLeast = Limits<Real>::kTiny * 0x1p17f;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Real p = inputs[0], t = inputs[1];
    const bool is_high = p > Real(0.5);
    const Real small = is_high ? 1 - p : p, per_large = reciprocal(1 - small);
    const Real against = is_high ? 1 - t : t, along = is_high ? t : 1 - t;
    const Real log_small = maximum(rough_logarithm(small), Real(-100));
    const Real log_large = log1p_unit(-small, -small * per_large);
    const Real per_small = select(small == 0, kSteepest, reciprocal(maximum(small, kLeast)));
    const Real at_end = along - against * kSteepest;

    Terms<Real, 2> terms{-(against * log_small + along * log_large)};
    terms.gradient[0] = small == 0 ? (is_high ? -at_end : at_end) : (p - t) * per_large * per_small;
    terms.gradient[1] = unless_nan(t, is_high ? log_small - log_large : log_large - log_small);
    terms.hessian = against * per_small * per_small + along * per_large * per_large;
    return terms;
  }
};

// PyTorch's gradient, whose denominator is at least 1e-12.
template <class P>
struct ClampedLogLoss : LogLoss<P> {
  using Real = typename P::Real;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Real p = inputs[0], spread = p * (1 - p);
    const Real inverse = reciprocal(maximum(spread, Real(1e-12f)));
    Terms<Real, 2> terms = LogLoss<P>::operator()(inputs);
    terms.gradient[0] = (p - inputs[1]) * select(spread == 0, LogLoss<P>::kSteepest, inverse);
    return terms;
  }
};

template <class P, bool kLogTarget>
struct KlTerm {
  using Real = typename P::Real;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Real x = inputs[0], t = kLogTarget ? any_exponential(inputs[1]) : inputs[1];
    const Real log_t = kLogTarget ? inputs[1] : logarithm(t), gap = log_t - x;
    const Real by_target = kLogTarget ? times(t, gap + 1) : t == 0 ? log_t : gap + 1;
    return {unless_nan(x, times(t, gap)), {unless_nan(x, -t), by_target}, unless_nan(x, 0 * t)};
  }
};

template <class P, bool kLogTarget>
struct KlDivergence : KlTerm<P, kLogTarget> {
  using Real = typename P::Real;

  struct Sums {
    Real total = 0;
  };

  struct Slopes {
    Real upstream;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    Real piece = 0;
    UNROLL for (const Column<P>& column : columns) piece += (*this)(column.x).value;
    sums.total += piece;
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const { return {a.total + b.total}; }

  DEVICE Real finish(const Sums& sums, const Sample<P>&, Real upstream, Slopes& slopes) const {
    slopes.upstream = unless_nan(sums.total, upstream);
    return sums.total;
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& slopes, const Column<P>& column) const {
    const Terms<Real, 2> terms = (*this)(column.x);
    return {0,
            {terms.gradient[0] * slopes.upstream, terms.gradient[1] * slopes.upstream},
            0 * slopes.upstream};
  }
};

// It looks at the label's column alone, so the compiler drops the loads of all others.
template <class P>
struct NegativeLogLikelihood {
  using Real = typename P::Real;

  struct Sums {
    Real nothing = 0;
  };

  struct Slopes {
    Real at_label;
  };

  template <int N>
  DEVICE void add(Sums&, const Sample<P>&, const Column<P> (&)[N]) const {}

  DEVICE Sums merge(const Sums&, const Sums&) const { return {}; }

  DEVICE Real finish(const Sums&, const Sample<P>& sample, Real upstream, Slopes& slopes) const {
    slopes.at_label = -sample.class_weight * upstream;
    return -sample.class_weight * sample.at_label[0];
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes& slopes, const Column<P>& column) const {
    return {0, {column.is_label ? slopes.at_label : Real(0)}};
  }
};

}  // namespace cupyloss
