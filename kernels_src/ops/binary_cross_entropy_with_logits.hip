// Binary cross-entropy: w t softplus(-x) + (1 - t) softplus(x).
#pragma once

#include "skeletons/elements.hip"

namespace cupyloss {

template <class P>
struct BinaryCrossEntropy {
  using Real = typename P::Real;

  DEVICE Terms<Real, 3> operator()(const Real (&inputs)[3]) const {
    const Logistic<Real> z(inputs[0]);
    const Real t = inputs[1], w = inputs[2], positive = w * t, negative = 1 - t;
    const Real against = z.flipped ? positive : negative, along = z.flipped ? negative : positive;
    const Real mass = positive + negative, base = mass * z.tail;

    Terms<Real, 3> terms;
    terms.value = against == 0 ? base : against * z.size + base;
    terms.gradient[0] = z.unfold(against * z.likely - along * z.unlikely);
    terms.gradient[1] = (w - 1) * z.tail + times(z.flipped ? w : Real(-1), z.size);
    terms.hessian = mass * z.likely * z.unlikely;
    return terms;
  }
};

}  // namespace cupyloss
