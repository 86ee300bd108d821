// The Dice loss of hits and errors that have been added up elsewhere, as over Dask's blocks.
#pragma once

#include "elements/elements.hip"

namespace cupyloss {

template <class P>
struct DiceRatio {
  using Real = typename P::Real;

  Real smooth;

  DEVICE Terms<Real, 2> operator()(const Real (&sums)[2]) const {
    const Real rest = sums[0] + smooth / 2, per_all = reciprocal_or_zero(rest + sums[1]);
    const Real loss = sums[1] * per_all;
    return {loss, {-loss * per_all, rest * per_all * per_all}};
  }
};

}  // namespace cupyloss
