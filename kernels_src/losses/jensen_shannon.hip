// Jensen-Shannon divergence of two softmaxes p and q: (1 - beta) KL(p | m) + beta KL(q | m), where
// m = (1 - beta) p + beta q. A term needs both denominators, so a first sweep finds those.
//
// The mixture is never formed, as it may underflow where its logarithm is needed. The ratios to it
// follow from the gap between log p and log q, and keep their digits as that gap closes.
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

  struct Sums {
    Real student = 0, teacher = 0;  // Each one's divergence from the mixture.
    Real overlap = 0;               // For the Hessian: of p * q / m.
  };

  struct Slopes {
    Prior prior;
    Sums sums;
    Real upstream;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>& sample, const Column<P> (&columns)[N]) const {
    Sums piece;
    UNROLL for (const Column<P>& column : columns) {
      const Shares own = shares(bit_cast<Prior>(sample.prior), column);
      piece = merge(piece, {times(own.p, own.p_ratio), times(own.q, own.q_ratio),
                            own.p * teacher_share(own)});
    }
    sums = merge(sums, piece);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    return {a.student + b.student, a.teacher + b.teacher,
            P::kHessian ? a.overlap + b.overlap : Real(0)};
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>& sample, Real upstream,
                     Slopes& slopes) const {
    slopes = {bit_cast<Prior>(sample.prior), sums, upstream * scale};
    return rectify((1 - beta) * sums.student + beta * sums.teacher);
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& slopes, const Column<P>& column) const {
    const Shares own = shares(slopes.prior, column);
    const Real pull = times(own.p, own.p_ratio - slopes.sums.student),
               flow = (1 - beta) * slopes.upstream;
    const Real bend =
        beta * own.p * (teacher_share(own) * (1 - 2 * own.p) + own.p * slopes.sums.overlap);
    return {
        0,
        {pull * flow, times(own.q, own.q_ratio - slopes.sums.teacher) * (beta * slopes.upstream)},
        (bend + (1 - 2 * own.p) * pull) * (flow * scale),
        rectify(bend) * (flow * scale)};
  }

 private:
  struct Shares {
    Real p, q;
    Real p_ratio, q_ratio;  // log(p / m) and log(q / m)
  };

  DEVICE static Real teacher_share(const Shares& own) {
    return own.p == 0 ? Real(0) : any_exponential(own.q_ratio);
  }

  DEVICE Shares shares(const Prior& prior, const Column<P>& column) const {
    const Real x = column.x[0] - prior.top[0], y = column.x[1] - prior.top[1];
    const Real lead = (x - y) * scale - (prior.log_total[0] - prior.log_total[1]);
    const Real gap = magnitude(lead), smaller_weight = lead > 0 ? beta : 1 - beta;
    const Real larger = -log_one_plus(smaller_weight * exp_minus_one(-gap)), smaller = larger - gap;
    return {exponential(x * scale - prior.log_total[0]),
            exponential(y * scale - prior.log_total[1]), lead > 0 ? larger : smaller,
            lead > 0 ? smaller : larger};
  }
};

}  // namespace cupyloss
