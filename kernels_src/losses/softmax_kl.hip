// The Kullback-Leibler divergence KL(q | p) of two softmaxes, from one sweep.
//
// Let P and Q be the exponentials less their running maxima, and d = log(P / Q). The divergence is
// log(sum P / sum Q) - mean(d), with the mean under q. Where the two nearly agree that cancels, so
// the sums also hold P - Q - Q d, which is of second order in d and never negative.
//
// The gradient by the logits of q is q (mean(d) - d). Where q is confident and p disagrees, both
// are large and nearly equal at q's top column. So for this gradient d is measured from its value
// in that column, the anchor.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

template <class P, bool kReverse>
struct SoftmaxKl {
  using Real = typename P::Real;
  static constexpr int kP = kReverse, kQ = !kReverse;  // The first input is the student.
  static constexpr bool kAnchors = kReverse ? P::kGradient : P::kTargetGradient;

  Real scale;  // One over the temperature.

  struct Sums {
    Real top_p = -Limits<Real>::kHuge, top_q = -Limits<Real>::kHuge;
    Real p = 0, q = 0, lead = 0, excess = 0;  // Of P, Q, Q d and P - Q - Q d.
    Real anchor = -Limits<Real>::kHuge;       // The logit of p in q's top column.
    Real tilt = 0;                            // Of Q (d - the anchor's d) / scale.
  };

  struct Slopes {
    Real top_p, top_q, per_p, per_q;
    Real ratio, ratio_rest;  // They add up to sum P / sum Q. Near 1, the first is exactly 1.
    Real anchor, mean_tilt, upstream;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    Sums piece{sums.top_p, sums.top_q};
    UNROLL for (const Column<P>& column : columns) {
      piece.top_p = maximum(piece.top_p, column.x[kP]);
      piece.top_q = maximum(piece.top_q, column.x[kQ]);
    }
    if constexpr (kAnchors) {
      piece.anchor = sums.anchor;
      UNROLL for (const Column<P>& column : columns) {
        if (column.x[kQ] == piece.top_q) piece.anchor = column.x[kP];
      }
    }
    UNROLL for (const Column<P>& column : columns) {
      const Real x = column.x[kP] - piece.top_p, y = column.x[kQ] - piece.top_q,
                 d = (x - y) * scale;
      const Real p = exponential(x, scale), q = exponential(y, scale), lead = times(q, d);
      piece.p += p;
      piece.q += q;
      piece.lead += lead;
      piece.excess += select(magnitude(d) < Real(0.5), lead * d * exp_remainder(d), (p - q) - lead);
      if constexpr (kAnchors) piece.tilt += times(q, (column.x[kP] - piece.anchor) - y);
    }
    absorb(piece, sums);
    sums = piece;
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    const bool leads = a.top_p > b.top_p || (a.top_p == b.top_p && a.top_q >= b.top_q);
    Sums sums{maximum(a.top_p, b.top_p), maximum(a.top_q, b.top_q)};
    if constexpr (kAnchors) {
      sums.anchor = a.top_q == b.top_q  ? maximum(a.anchor, b.anchor)
                    : a.top_q > b.top_q ? a.anchor
                                        : b.anchor;
    }
    absorb(sums, leads ? Sums(a) : Sums(b));
    absorb(sums, leads ? Sums(b) : Sums(a));
    return sums;
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>&, Real upstream, Slopes& slopes) const {
    const Real per_q = reciprocal(sums.q), mean_lead = sums.lead * per_q,
               excess = sums.excess * per_q;
    const Real log_ratio = log_one_plus(mean_lead + excess);
    const bool is_close = magnitude(log_ratio) < Real(0.5) && excess < 1;
    slopes = {sums.top_p,
              sums.top_q,
              reciprocal(sums.p),
              per_q,
              is_close ? Real(1) : sums.p * per_q,
              is_close ? mean_lead + excess : Real(0),
              sums.anchor,
              sums.tilt * per_q,
              upstream * scale};
    return rectify(is_close ? excess - log_ratio * log_ratio * exp_remainder(log_ratio)
                            : logarithm(sums.p * per_q) - mean_lead);
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& s, const Column<P>& column) const {
    const Real y = column.x[kQ] - s.top_q;
    const Real p = exponential(column.x[kP] - s.top_p, scale), q = exponential(y, scale);
    const Real pull = times(q, s.mean_tilt - ((column.x[kP] - s.anchor) - y));
    const Real own = kReverse ? q * s.per_q : p * s.per_p, per_pull = s.per_q * scale;
    Terms<Real, 2> terms;
    // The terms are subtracted before either is divided by its total, so equal ones cancel exactly.
    terms.gradient[kP] = ((p - q * s.ratio) - q * s.ratio_rest) * (s.per_p * s.upstream);
    terms.gradient[kQ] = pull * (per_pull * s.upstream);
    terms.least_hessian = own * (1 - own) * (s.upstream * scale);
    terms.hessian =
        terms.least_hessian + (kReverse ? (1 - 2 * own) * terms.gradient[kQ] * scale : Real(0));
    return terms;
  }

 private:
  // Adds `part`, whose maxima are no higher. Raising them moves each of its d by `shift`.
  DEVICE void absorb(Sums& sums, const Sums& part) const {
    const Real rise_p = sums.top_p - part.top_p, rise_q = sums.top_q - part.top_q;
    const Real fade = exponential(-rise_q, scale), shift = (rise_q - rise_p) * scale;
    const Real p = part.p * exponential(-rise_p, scale), q = part.q * fade;
    const Real lead = times(fade, part.lead) + times(q, shift),
               bow = shift * shift * exp_remainder(shift);
    const Real near =
        fade * (part.excess + (shift + bow) * (part.excess + part.lead) + bow * part.q);
    sums.p += p;
    sums.q += q;
    sums.lead += lead;
    sums.excess += select(magnitude(shift) < Real(0.5) && near == near, near, (p - q) - lead);
    if constexpr (kAnchors) {
      const Real offset = (part.anchor - sums.anchor) + rise_q;
      sums.tilt += times(fade, part.tilt) + times(q, offset);
    }
  }
};

}  // namespace cupyloss
