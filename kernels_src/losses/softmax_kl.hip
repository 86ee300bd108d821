// The Kullback-Leibler divergence KL(q | p) of two softmaxes, from one sweep.
//
// Let P and Q be the exponentials less their running maxima, and d = log(P / Q). The divergence is
// log(sum P / sum Q) - mean(d), with the mean under q. Where the two nearly agree that cancels, so
// the sums also hold P - Q - Q d, which is of second order in d and never negative.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

template <class P, bool kReverse>
struct SoftmaxKl {
  using Real = typename P::Real;
  static constexpr int kP = kReverse, kQ = !kReverse;  // The first input is the student.

  Real scale;  // One over the temperature.

  struct Sums {
    Real top_p = -Limits<Real>::kHuge, top_q = -Limits<Real>::kHuge;
    Real p = 0, q = 0, lead = 0, excess = 0;  // Of P, Q, Q d and P - Q - Q d.
  };

  struct Slopes {
    Real top_p, top_q, per_p, per_q, mean_lead, upstream;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    Sums piece{sums.top_p, sums.top_q};
    UNROLL for (const Column<P>& column : columns) {
      piece.top_p = maximum(piece.top_p, column.x[kP]);
      piece.top_q = maximum(piece.top_q, column.x[kQ]);
    }
    const Real rate = scale * Real(kLog2E);
    UNROLL for (const Column<P>& column : columns) {
      const Real x = column.x[kP] - piece.top_p, y = column.x[kQ] - piece.top_q,
                 d = (x - y) * scale;
      const Real p = binary_exponential(x * rate), q = binary_exponential(y * rate),
                 lead = times(q, d);
      piece.p += p;
      piece.q += q;
      piece.lead += lead;
      piece.excess += select(magnitude(d) < Real(0.5), lead * d * exp_remainder(d), (p - q) - lead);
    }
    absorb(piece, sums);
    sums = piece;
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    const bool leads = a.top_p > b.top_p || (a.top_p == b.top_p && a.top_q >= b.top_q);
    Sums sums{maximum(a.top_p, b.top_p), maximum(a.top_q, b.top_q)};
    absorb(sums, leads ? Sums(a) : Sums(b));
    absorb(sums, leads ? Sums(b) : Sums(a));
    return sums;
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>&, Real upstream, Slopes& slopes) const {
    const Real per_q = reciprocal(sums.q), mean_lead = sums.lead * per_q,
               excess = sums.excess * per_q;
    slopes = {sums.top_p, sums.top_q, reciprocal(sums.p), per_q, mean_lead, upstream * scale};
    const Real log_ratio = log_one_plus(mean_lead + excess);
    const bool is_close = magnitude(log_ratio) < Real(0.5) && excess < 1;
    return rectify(is_close ? excess - log_ratio * log_ratio * exp_remainder(log_ratio)
                            : logarithm(sums.p * per_q) - mean_lead);
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& s, const Column<P>& column) const {
    const Real x = column.x[kP] - s.top_p, y = column.x[kQ] - s.top_q, rate = scale * Real(kLog2E);
    const Real p = binary_exponential(x * rate) * s.per_p,
               q = binary_exponential(y * rate) * s.per_q;
    const Real pull = times(q, s.mean_lead - (x - y) * scale), own = kReverse ? q : p;
    Terms<Real, 2> terms;
    terms.gradient[kP] = (p - q) * s.upstream;
    terms.gradient[kQ] = pull * s.upstream;
    terms.least_hessian = own * (1 - own) * (s.upstream * scale);
    terms.hessian =
        terms.least_hessian + (kReverse ? (1 - 2 * q) * pull * (s.upstream * scale) : Real(0));
    return terms;
  }

 private:
  // Adds `part`, whose maxima are no higher. Raising them moves each of its d by `shift`.
  DEVICE void absorb(Sums& sums, const Sums& part) const {
    const Real rise_p = (sums.top_p - part.top_p) * scale,
               rise_q = (sums.top_q - part.top_q) * scale;
    const Real fade = exponential(-rise_q), shift = rise_q - rise_p;
    const Real p = part.p * exponential(-rise_p), q = part.q * fade;
    const Real lead = times(fade, part.lead) + times(q, shift),
               bow = shift * shift * exp_remainder(shift);
    const Real near =
        fade * (part.excess + (shift + bow) * (part.excess + part.lead) + bow * part.q);
    sums.p += p;
    sums.q += q;
    sums.lead += lead;
    sums.excess += select(magnitude(shift) < Real(0.5) && near == near, near, (p - q) - lead);
  }
};

}  // namespace cupyloss
