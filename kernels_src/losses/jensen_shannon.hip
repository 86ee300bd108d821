// Jensen-Shannon divergence of two softmaxes p and q: (1 - beta) KL(p | m) + beta KL(q | m), where
// m = (1 - beta) p + beta q. A term needs both denominators, so a first sweep finds those.
//
// The mixture is never formed, as it may underflow where its logarithm is needed. The ratios to it
// follow from the gap between log p and log q. As that gap closes, a class's two terms cancel, and
// their sum comes from its series in (p - q) / m instead. Logarithms are to base 2 until the end.
//
// The gradient is p (log(p / m) - KL(p | m)), which cancels in the top column of a confident row.
// It sums to 0 along the row, so there it comes from the other columns, the rivals.
#pragma once

#include "core/softmax.hip"
#include "rows/rows.hip"

namespace cupyloss {

template <class P>
struct TwoSoftmaxes {
  using Real = typename P::Real;

  Real scale, beta;  // The first is one over the temperature.

  using Sums = Several<Softmax<Real>, 2>;

  struct Slopes {
    Real top[2], log_total[2];
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    UNROLL for (int k = 0; k < 2; ++k) {
      Softmax<Real> piece = sums.of[k].piece(columns, k);
      UNROLL for (const Column<P>& column : columns) piece.add((column.x[k] - piece.top) * scale);
      sums.of[k] = piece.absorbed(sums.of[k], scale);
    }
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    return {{a.of[0].merged(b.of[0], scale), a.of[1].merged(b.of[1], scale)}};
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>&, Real, Slopes& slopes) const {
    slopes = {{sums.of[0].top, sums.of[1].top}, {sums.of[0].log_total(), sums.of[1].log_total()}};
    return 0;
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes&, const Column<P>&) const { return {}; }
};

template <class P>
struct JensenShannon : TwoSoftmaxes<P> {
  using Real = typename P::Real;
  using Prior = typename TwoSoftmaxes<P>::Slopes;
  using TwoSoftmaxes<P>::scale;
  using TwoSoftmaxes<P>::beta;

  // Of each pair, the first is the student's and the second the teacher's.
  struct Sums {
    Real value = 0;
    Real divergence[2] = {};  // From the mixture.
    Real rivals[2] = {};      // The part of it that lies beside the top column.
    Real mass[2] = {};  // Of the probabilities: 1 but for their rounding, which it divides out.
    Real overlap = 0;   // For the Hessian: of p * q / m.
  };

  struct Slopes {
    Prior prior;
    Real divergence[2];
    Real peak[2];     // The top logit of a confident row, or else NaN, which no column equals.
    Real at_peak[2];  // The gradient there, before its constant factors.
    Real overlap, upstream;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>& sample, const Column<P> (&columns)[N]) const {
    const Prior prior = bit_cast<Prior>(sample.prior);
    Sums piece;
    UNROLL for (const Column<P>& column : columns) {
      const Shares own = shares(prior, column);
      const Real terms[2] = {own.p * own.p_ratio, own.q * own.q_ratio};
      const Real far = (1 - beta) * terms[0] + beta * terms[1];
      const Real mixture = (1 - beta) * own.p + beta * own.q;
      piece.value += select(magnitude(own.lean) < kReach, mixture * series(own.lean), far);
      UNROLL for (int k = 0; k < 2; ++k) {
        piece.divergence[k] += terms[k];
        if (column.x[k] != prior.top[k]) piece.rivals[k] += terms[k];
        piece.mass[k] += k ? own.q : own.p;
      }
      piece.overlap += own.p * (1 - (1 - beta) * own.lean);
    }
    sums = merge(sums, piece);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    Sums sums{a.value + b.value};
    UNROLL for (int k = 0; k < kDifferentiated; ++k) {
      sums.divergence[k] = a.divergence[k] + b.divergence[k];
      sums.rivals[k] = a.rivals[k] + b.rivals[k];
      sums.mass[k] = a.mass[k] + b.mass[k];
    }
    if constexpr (P::kHessian) sums.overlap = a.overlap + b.overlap;
    return sums;
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>& sample, Real upstream,
                     Slopes& slopes) const {
    const Prior prior = slopes.prior = bit_cast<Prior>(sample.prior);
    UNROLL for (int k = 0; k < 2; ++k) {
      slopes.divergence[k] = sums.divergence[k] / sums.mass[k];
      // Two columns that tied for the top would make the total at least 2.
      slopes.peak[k] = prior.log_total[k] < Real(0.5) ? prior.top[k] : not_a_number<Real>();
      const Real rivals_mass = -exp_minus_one(-prior.log_total[k]);
      slopes.at_peak[k] = slopes.divergence[k] * rivals_mass - sums.rivals[k];
    }
    slopes.overlap = sums.overlap;
    slopes.upstream = upstream * scale;
    return rectify(sums.value) * Real(kLog2);
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& s, const Column<P>& column) const {
    const Shares own = shares(s.prior, column);
    const auto pull_on = [&](int k, Real probability, Real ratio) {
      return select(column.x[k] == s.peak[k], s.at_peak[k],
                    probability * (ratio - s.divergence[k]));
    };
    const Real pull = pull_on(0, own.p, own.p_ratio), flow = (1 - beta) * s.upstream;
    const Real teacher_share = 1 - (1 - beta) * own.lean;
    const Real bend = beta * own.p * (teacher_share * (1 - 2 * own.p) + own.p * s.overlap);
    return {0,
            {pull * (flow * Real(kLog2)),
             pull_on(1, own.q, own.q_ratio) * (beta * s.upstream * Real(kLog2))},
            (bend + (1 - 2 * own.p) * pull * Real(kLog2)) * (flow * scale),
            rectify(bend) * (flow * scale)};
  }

 private:
  // How many of the inputs need sums for a gradient.
  static constexpr int kDifferentiated = P::kTargetGradient ? 2 : P::kGradient;
  static constexpr Real kReach = sizeof(Real) == 4 ? 0.25 : 0.1;
  static constexpr int kLastPower = sizeof(Real) == 4 ? 8 : 15;

  struct Shares {
    Real p, q;
    Real p_ratio, q_ratio;  // log(p / m) and log(q / m)
    Real lean;              // (p - q) / m
  };

  // A class's term over m: the sum of u^k (a (-b)^k + b a^k) / (k (k - 1)), for shares a and b.
  DEVICE Real series(Real u) const {
    Real of_student[kLastPower + 1] = {1 - beta}, of_teacher[kLastPower + 1] = {beta}, sum = 0;
    UNROLL for (int k = 1; k <= kLastPower; ++k) {
      of_student[k] = of_student[k - 1] * -beta;
      of_teacher[k] = of_teacher[k - 1] * (1 - beta);
    }
    UNROLL for (int k = kLastPower; k >= 2; --k) {
      sum = sum * u + (of_student[k] + of_teacher[k]) * Real(kLog2E / (k * (k - 1)));
    }
    return sum * u * u;
  }

  DEVICE Shares shares(const Prior& prior, const Column<P>& column) const {
    // A masked class gets a finite logit, whose ratios vanish under its probability of 0.
    constexpr Real kLowest = -1e20;
    const Real x = maximum(column.x[0] - prior.top[0], kLowest),
               y = maximum(column.x[1] - prior.top[1], kLowest);
    const Real rate = scale * Real(kLog2E), of_p = prior.log_total[0] * Real(kLog2E),
               of_q = prior.log_total[1] * Real(kLog2E);
    // Both differences come before their factors, so that equal logits have a lead of exactly 0.
    const Real lead = (x - y) * rate - (prior.log_total[0] - prior.log_total[1]) * Real(kLog2E);
    const Real gap = magnitude(lead);
    const Real shortfall = 1 - binary_exponential(-gap);
    const Real mixture =
        1 - (lead > 0 ? beta : 1 - beta) * shortfall;  // Over the larger of the two.
    const Real larger = -binary_logarithm(mixture);
    return {binary_exponential(x * rate - of_p), binary_exponential(y * rate - of_q),
            larger + minimum(lead, Real(0)), larger - maximum(lead, Real(0)),
            with_sign_of(lead, shortfall * reciprocal(mixture))};
  }
};

}  // namespace cupyloss
