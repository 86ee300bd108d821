// Jensen-Shannon divergence of two softmaxes p and q: a KL(p | m) + b KL(q | m), where m = a p + b
// q and b is beta. A term needs both denominators, so a first sweep finds those.
//
// The mixture is never formed, as it may underflow where its logarithm is needed. The ratios to it
// follow from the lead of log p over log q. For a small lead, the logarithm of a ratio near 1 has
// few digits, and a class's two terms cancel, so both come from series in the lead instead.
// Logarithms are to base 2 until the end.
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

  Real scale;       // One over the temperature.
  Real weights[2];  // a and b
  // From the lowest power on: of (log(p / m) - b lead) / lead^2, and of a class's term / (q
  // lead^2).
  Real ratio_series[13], term_series[13];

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
  using TwoSoftmaxes<P>::weights;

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
      const Real lead = own.lead, *const p = own.probability;
      const Several<Real, 2> ratios = both_ratios(lead);
      const Real terms[2] = {p[0] * ratios.of[0], p[1] * ratios.of[1]};
      const Real near = p[1] * lead * lead * series(this->term_series, lead);
      piece.value += select(is_near(lead), near, weight(0) * terms[0] + weight(1) * terms[1]);
      UNROLL for (int k = 0; k < 2; ++k) {
        piece.divergence[k] += terms[k];
        if (column.x[k] != prior.top[k]) piece.rivals[k] += terms[k];
        piece.mass[k] += p[k];
      }
      piece.overlap += p[0] * any_exponential(ratios.of[1] * Real(kLog2));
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
    slopes.upstream = unless_nan(sums.value, upstream * scale);
    return rectify(sums.value) * Real(kLog2);
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& s, const Column<P>& column) const {
    const Shares own = shares(s.prior, column);
    const Real p = own.probability[0], flow = weight(0) * s.upstream;
    const auto pull_on = [&](int k) {
      return select(column.x[k] == s.peak[k], s.at_peak[k],
                    own.probability[k] * (ratio(k, own.lead) - s.divergence[k]));
    };
    const Real pull = pull_on(0), q_over_m = any_exponential(ratio(1, own.lead) * Real(kLog2));
    const Real bend = weight(1) * p * (q_over_m * (1 - 2 * p) + p * s.overlap);
    return {0,
            {pull * (flow * Real(kLog2)), pull_on(1) * (weight(1) * s.upstream * Real(kLog2))},
            (bend + (1 - 2 * p) * pull * Real(kLog2)) * (flow * scale),
            rectify(bend) * (flow * scale)};
  }

 private:
  // How many of the inputs need sums for a gradient.
  static constexpr int kDifferentiated = P::kTargetGradient ? 2 : P::kGradient;
  static constexpr int kTerms = sizeof(Real) == 4 ? 8 : 13;
  // The ratios' series would take a sixth more time, for digits that a 16-bit gradient lacks.
  static constexpr bool kRefinesRatios =
      !kIsHalf<At<0, typename P::InputTypes>> ||
      (P::kTargetGradient && !kIsHalf<At<1, typename P::InputTypes>>);
  // Past this lead the smaller probability no longer counts. The bound also makes the ratios of a
  // masked class finite, so that they vanish under its probability of 0.
  static constexpr Real kFarthest = sizeof(Real) == 4 ? 126 : 900;

  struct Shares {
    Real probability[2], lead;
  };

  DEVICE Shares shares(const Prior& prior, const Column<P>& column) const {
    const Real x = column.x[0] - prior.top[0], y = column.x[1] - prior.top[1];
    const Real rate = scale * Real(kLog2E), *const logs = prior.log_total;
    // Both differences come before their factors, so that equal logits have a lead of exactly 0.
    return {{binary_exponential(x * rate - logs[0] * Real(kLog2E)),
             binary_exponential(y * rate - logs[1] * Real(kLog2E))},
            (x - y) * rate - (logs[0] - logs[1]) * Real(kLog2E)};
  }

  // The smaller keeps its digits, and the two add up to exactly 1.
  DEVICE Real weight(int k) const { return weights[k] > 0.5f ? 1 - weights[1 - k] : weights[k]; }

  DEVICE static bool is_near(Real lead) {
    return magnitude(lead) < Real((sizeof(Real) == 4 ? 0.75 : 0.25) * kLog2E);
  }

  DEVICE static Real series(const Real (&coefficients)[13], Real lead) {
    Real sum = coefficients[kTerms - 1];
    UNROLL for (int k = kTerms - 2; k >= 0; --k) sum = sum * lead + coefficients[k];
    return sum;
  }

  DEVICE Real refined(int k, Real lead, Real ratio) const {
    const Real slope = (k ? -weight(0) : weight(1)) + lead * series(this->ratio_series, lead);
    return select(kRefinesRatios && is_near(lead), lead * slope, ratio);
  }

  // log(p / m), or for a k of 1 log(q / m).
  DEVICE Real ratio(int k, Real lead) const {
    const Real other = binary_exponential(minimum(k ? lead : -lead, kFarthest));
    return refined(k, lead, -binary_logarithm(fma(weight(1 - k), other, weight(k))));
  }

  // The same two for one logarithm: that of the larger probability.
  DEVICE Several<Real, 2> both_ratios(Real lead) const {
    const Real gap = minimum(magnitude(lead), kFarthest), other = binary_exponential(-gap);
    const Real larger = -binary_logarithm(lead > 0 ? fma(weight(1), other, weight(0))
                                                   : fma(weight(0), other, weight(1)));
    return {{refined(0, lead, lead > 0 ? larger : larger - gap),
             refined(1, lead, lead > 0 ? larger - gap : larger)}};
  }
};

}  // namespace cupyloss
