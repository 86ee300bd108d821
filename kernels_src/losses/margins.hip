// Losses of a score and a sign of -1 or 1. The drop-in also passes 0, and gets PyTorch's result.
#pragma once

#include "elements/elements.hip"

namespace cupyloss {

// 1 where `excess` is above 0, or with kAtKink equal to it too. A NaN goes on.
template <bool kAtKink, class Real>
DEVICE Real is_active(Real excess) {
  return (kAtKink ? excess >= 0 : excess > 0) ? Real(1) : rectify(excess);
}

template <class P>
struct SoftMargin {
  using Real = typename P::Real;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Real x = inputs[0], sign = inputs[1];
    const Logistic<Real> z(sign * x);
    const Real miss = z.flipped ? z.likely : z.unlikely;
    return {z.flipped ? z.size + z.tail : z.tail,
            {-sign * miss, times(miss, -x)},
            z.likely * z.unlikely};
  }
};

template <class P>
struct Hinge {
  using Real = typename P::Real;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Real x = inputs[0], sign = inputs[1], excess = 1 - sign * x,
               flow = is_active<false>(excess);
    return {rectify(excess), {-sign * flow, times(flow, -x)}, 0 * flow};
  }
};

template <class P, bool kAtKink = true>
struct HingeEmbedding {
  using Real = typename P::Real;

  Real margin;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Real sign = inputs[1], x = unless_nan(sign, inputs[0]), excess = margin - x;
    const Real pull = sign < 0 ? Real(0) : x, push = sign > 0 ? Real(0) : rectify(excess);
    const bool is_pushed = sign <= 0 && (kAtKink ? excess >= 0 : excess > 0);
    const Real slope = unless_nan(x, Real(sign >= 0) - Real(is_pushed));
    return {pull + push, {slope, 0 * slope}, 0 * slope};
  }
};

template <class P, bool kAtKink = true>
struct MarginRanking {
  using Real = typename P::Real;

  Real margin;

  DEVICE Terms<Real, 3> operator()(const Real (&inputs)[3]) const {
    const Real lead = inputs[0] - inputs[1], sign = inputs[2], excess = margin - sign * lead;
    const Real flow = is_active<kAtKink>(excess);
    return {rectify(excess), {-sign * flow, sign * flow, times(flow, -lead)}, 0 * flow};
  }
};

}  // namespace cupyloss
