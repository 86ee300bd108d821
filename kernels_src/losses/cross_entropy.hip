// Softmax cross-entropy: sum of c[j] * (log(total) + top - x[j]), where top is the row's maximum,
// total the sum of exp(x[j] - top), and c[j] = hard * [j = y] + soft[j].
//
// The sums follow a running maximum, so a row is read once. The label's own term stays out of
// them: for a confident row, loss and gradient are then small sums and not differences from 1.
#pragma once

#include "losses/logit_transform.hip"

namespace cupyloss {

// With kPenalises, z_loss * logsumexp^2 is added. The logits count as multiplied by `scale`.
template <class P, bool kSmooths, bool kPenalises>
struct CrossEntropy {
  using Real = typename P::Real;

  Real smoothing, z_loss;

  struct Sums {
    Real top = -Limits<Real>::kHuge;  // Finite, so that a masked -inf minus it is not NaN.
    Real others = 0;                  // Of exp(x - top), without the label.
    Real soft = 0, gaps = 0;          // Of soft, and of soft * (top - x).
    Real ties = 0, rivals = 0;        // For the Hessian: how many are at the top, and the rest.
  };

  struct Slopes {
    Real top, per_term, at_label, soft, total, rivals, penalty;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N], Real scale) const {
    Real top = sums.top;
    UNROLL for (const Column<P>& column : columns) top = maximum(top, column.x[0]);
    Sums piece{top};
    const Real per_weight = smoothing * columns[0].per_class * scale;
    UNROLL for (const Column<P>& column : columns) {
      const Real shifted = column.x[0] - top, term = exponential(shifted, scale);
      if (!column.is_label) piece.others += term;
      if constexpr (kSmooths) {
        piece.soft += column.class_weight;
        // A class of weight 0 may be masked with -inf.
        if (column.class_weight != 0) piece.gaps -= per_weight * column.class_weight * shifted;
      }
      if constexpr (P::kHessian) {
        piece.ties += Real(shifted == 0);
        piece.rivals += shifted == 0 ? Real(0) : term;
      }
    }
    if constexpr (kSmooths) piece.soft *= smoothing * columns[0].per_class;
    sums = absorb(piece, sums, scale);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b, Real scale) const {
    const bool leads = a.top >= b.top;
    return absorb(leads ? Sums(a) : Sums(b), leads ? Sums(b) : Sums(a), scale);
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>& sample, Real upstream, Slopes& slopes,
                     Real scale) const {
    const Real gap = sums.top - sample.at_label[0], own = exponential(-gap, scale),
               total = sums.others + own;
    const Real hard = kSmooths ? (1 - smoothing) * sample.class_weight : sample.class_weight;
    const Real soft = kSmooths ? sums.soft : Real(0), share = upstream * reciprocal(total);
    slopes.top = sums.top;
    slopes.per_term = (hard + soft) * share;
    slopes.at_label = (soft * own - hard * sums.others) * share;
    slopes.soft = smoothing * sample.per_class * upstream;
    slopes.total = total;
    slopes.rivals = sums.rivals + (sums.ties - 1);
    const Real log_total = log_one_plus(sums.others + (own - 1));
    Real value = (hard + soft) * log_total + times(hard, gap * scale);
    if constexpr (kPenalises) {
      const Real log_sum = sums.top * scale + log_total, pull = 2 * z_loss * log_sum * share;
      slopes.per_term += pull;
      slopes.at_label += pull * own;
      slopes.penalty = 2 * z_loss * share * reciprocal(total);
      value += z_loss * log_sum * log_sum;
    }
    return kSmooths ? value + sums.gaps : value;
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes& slopes, const Column<P>& column,
                                      Real scale) const {
    const Real shifted = column.x[0] - slopes.top, term = exponential(shifted, scale);
    Terms<Real, 1> terms;
    terms.gradient[0] = column.is_label ? slopes.at_label : term * slopes.per_term;
    if constexpr (kSmooths) terms.gradient[0] -= slopes.soft * column.class_weight;
    const Real rest = shifted == 0 ? slopes.rivals : slopes.total - term;
    terms.hessian = terms.least_hessian =
        term * slopes.per_term * (rest * reciprocal(slopes.total));
    if constexpr (kPenalises) {
      terms.hessian += slopes.penalty * term * term;
      terms.least_hessian = 0;
    }
    return terms;
  }

 private:
  DEVICE static Sums absorb(Sums high, const Sums& low, Real scale) {
    const Real rise = high.top - low.top, fade = exponential(-rise, scale);
    high.others += low.others * fade;
    if constexpr (kSmooths) {
      high.gaps += low.gaps + times(low.soft, rise * scale);
      high.soft += low.soft;
    }
    if constexpr (P::kHessian) {
      high.ties += rise == 0 ? low.ties : Real(0);
      high.rivals += rise == 0 ? low.rivals : (low.rivals + low.ties) * fade;
    }
    return high;
  }
};

template <class P, bool kSmooths, bool kPenalises, int kTransform>
using TransformedCrossEntropy = Transformed<P, CrossEntropy<P, kSmooths, kPenalises>, kTransform>;

}  // namespace cupyloss
