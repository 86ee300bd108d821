// The logarithm of the label's probability, and the entropy log(total) - mean(x - top). Neither
// part of that is negative, so a confident row keeps its digits.
#pragma once

#include "core/softmax.hip"
#include "losses/logit_transform.hip"

namespace cupyloss {

// Keeps a masked logit's -inf from making NaN of its product with its own exponential, which is 0
// either way.
template <class Real>
DEVICE Real finite_lag(Real shifted) {
  return maximum(shifted, Real(-1e4));
}

template <class P>
struct PlainLogProbAndEntropy {
  using Real = typename P::Real;
  using Pair = Several<Real, 2>;

  struct Sums {
    Softmax<Real> softmax;
    Real moment = 0;  // Of (x - top) * exp(x - top).
  };

  // The gradient by a logit of this lag is exp(lag) * (level + tilt * lag).
  struct Slopes {
    Real top, level, tilt, at_label;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N], Real scale) const {
    Sums piece{sums.softmax.piece(columns, 0)};
    UNROLL for (const Column<P>& column : columns) {
      const Real shifted = (column.x[0] - piece.softmax.top) * scale;
      piece.moment += piece.softmax.add(shifted) * finite_lag(shifted);
    }
    sums = absorb(piece, sums, scale);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b, Real scale) const {
    const bool leads = a.softmax.top >= b.softmax.top;
    return absorb(leads ? Sums(a) : Sums(b), leads ? Sums(b) : Sums(a), scale);
  }

  DEVICE Pair finish(const Sums& sums, const Sample<P>& sample, Pair upstream, Slopes& slopes,
                     Real scale) const {
    const Softmax<Real>& softmax = sums.softmax;
    const Real shifted = (sample.at_label[0] - softmax.top) * scale;
    const Real per_total = reciprocal(softmax.total());
    const Real term = exponential(shifted);
    const Real others = shifted == 0 ? softmax.rest() : softmax.total() - term;
    const Real mean = sums.moment * per_total, by_log_prob = upstream.of[0] * per_total;
    const Real tilt = -upstream.of[1] * per_total;
    slopes = {softmax.top, -tilt * mean - by_log_prob, tilt,
              by_log_prob * others + tilt * term * (finite_lag(shifted) - mean)};
    return {{shifted - softmax.log_total(), softmax.log_total() - mean}};
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes& s, const Column<P>& column, Real scale) const {
    const Real shifted = (column.x[0] - s.top) * scale, term = exponential(shifted);
    return {0, {column.is_label ? s.at_label : term * (s.level + s.tilt * finite_lag(shifted))}};
  }

 private:
  DEVICE static Sums absorb(const Sums& high, const Sums& low, Real scale) {
    const Real fall = finite_lag((low.softmax.top - high.softmax.top) * scale);
    const Real moment = (low.moment + fall * low.softmax.total()) * exponential(fall);
    return {high.softmax.absorbed(low.softmax, scale), high.moment + moment};
  }
};

template <class P, int kTransform>
using LogProbAndEntropy = Transformed<P, PlainLogProbAndEntropy<P>, kTransform>;

}  // namespace cupyloss
