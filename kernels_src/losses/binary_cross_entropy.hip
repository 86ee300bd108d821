// Binary cross-entropy: w t softplus(-x) + (1 - t) softplus(x).
#pragma once

#include "elements/elements.hip"

namespace cupyloss {

template <class P>
struct BinaryCrossEntropy {
  using Real = typename P::Real;

  DEVICE Terms<Real, 3> operator()(const Real (&inputs)[3]) const {
    const Real t = inputs[1], w = inputs[2], positive = w * t, negative = 1 - t;
    const Real mass = positive + negative;
    // A positive of weight 0 is masked, even if its logit is NaN.
    const bool is_masked = P::template kIsGiven<2> && positive == 0 && negative == 0;
    const Logistic<Real> z(is_masked ? Real(0) : inputs[0]);
    const Real against = z.flipped ? positive : negative, along = z.flipped ? negative : positive;
    const Real base = mass * z.tail;

    Terms<Real, 3> terms;
    terms.value = against == 0 ? base : against * z.size + base;
    terms.gradient[0] = z.unfold(against * z.likely - along * z.unlikely);
    terms.gradient[1] = t != t ? t : target_gradient(Logistic<Real>(inputs[0]), w);
    terms.hessian = mass * z.likely * z.unlikely;
    return terms;
  }

 private:
  DEVICE static Real target_gradient(const Logistic<Real>& z, Real w) {
    return (w - 1) * z.tail + times(z.flipped ? w : Real(-1), z.size);
  }
};

}  // namespace cupyloss
