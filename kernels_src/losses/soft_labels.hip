// Softmax cross-entropy of soft labels: the sum of c[j] * (log(total) + top - x[j]), where c holds
// the smoothed and weighted targets. No term is negative, so a confident row keeps its digits.
#pragma once

#include "core/softmax.hip"
#include "rows/rows.hip"

namespace cupyloss {

template <class P>
struct SoftCrossEntropy {
  using Real = typename P::Real;

  Real smoothing;

  struct Sums {
    Softmax<Real> softmax;
    Real mass = 0, gaps = 0;  // Of c, and of c * (top - x).
  };

  struct Slopes {
    Real top, per_total, rest, log_total, mass, upstream;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    Sums piece{sums.softmax.piece(columns, 0)};
    UNROLL for (const Column<P>& column : columns) {
      const Real shifted = column.x[0] - piece.softmax.top, c = share(column);
      piece.softmax.add(shifted);
      piece.mass += c;
      piece.gaps -= times(c, shifted);
    }
    sums = absorb(piece, sums);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    const bool leads = a.softmax.top >= b.softmax.top;
    return absorb(leads ? Sums(a) : Sums(b), leads ? Sums(b) : Sums(a));
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>&, Real upstream, Slopes& slopes) const {
    const Softmax<Real>& softmax = sums.softmax;
    slopes = {softmax.top, reciprocal(softmax.total()),    softmax.rest(), softmax.log_total(),
              sums.mass,   unless_nan(sums.mass, upstream)};
    return sums.mass * slopes.log_total + sums.gaps;
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& s, const Column<P>& column) const {
    const Real shifted = column.x[0] - s.top, p = exponential(shifted) * s.per_total;
    const Real c = share(column), other = shifted == 0 ? s.rest * s.per_total : 1 - p;
    const Real by_logit = shifted == 0 ? (s.mass - c) - s.mass * other : s.mass * p - c;
    const Real by_target = times((1 - smoothing) * column.class_weight, s.log_total - shifted);
    return {0, {by_logit * s.upstream, by_target * s.upstream}, s.mass * s.upstream * p * other};
  }

 private:
  DEVICE Real share(const Column<P>& column) const {
    // The mass less the top class's share must be 0 where that class has it all.
    const Real smoothed = (1 - smoothing) * column.x[1] + smoothing * column.per_class;
    return rounded_product(column.class_weight, smoothed);
  }

  DEVICE static Sums absorb(const Sums& high, const Sums& low) {
    const Real rise = high.softmax.top - low.softmax.top;
    return {high.softmax.absorbed(low.softmax, 1), high.mass + low.mass,
            high.gaps + (low.gaps + times(low.mass, rise))};
  }
};

}  // namespace cupyloss
