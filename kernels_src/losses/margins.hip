// Losses of a score and a sign of -1 or 1.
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

template <class P>
struct HingeEmbedding {
  using Real = typename P::Real;

  Real margin;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    const Real x = inputs[0], sign = inputs[1], excess = (x - margin) * sign;
    const Real slope = sign > 0 ? unless_nan(x, sign) : -is_active<true>(excess);
    return {sign > 0 ? x : rectify(excess), {slope, 0 * slope}, 0 * slope};
  }
};

template <class P>
struct MarginRanking {
  using Real = typename P::Real;

  Real margin;

  DEVICE Terms<Real, 3> operator()(const Real (&inputs)[3]) const {
    const Real lead = inputs[0] - inputs[1], sign = inputs[2], excess = margin - sign * lead;
    const Real flow = is_active<true>(excess);
    return {rectify(excess), {-sign * flow, sign * flow, times(flow, -lead)}, 0 * flow};
  }
};

}  // namespace cupyloss
