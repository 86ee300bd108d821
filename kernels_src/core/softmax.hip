// The denominator of a softmax, accumulated in pieces beside a running maximum.
#pragma once

#include "core/maths.hip"

namespace cupyloss {

// The terms at the maximum are counted apart from the others. For a confident row, the logarithm
// of the total and one less the top probability are then small sums and not differences from 1.
template <class Real>
struct Softmax {
  Real top = -Limits<Real>::kHuge;  // Finite, so that a masked -inf minus it is not NaN.
  Real ties = 0, rivals = 0;        // Of exp((x - top) * scale).

  // An empty piece, whose top is that of this one and of `input` in `columns`.
  template <class Column, int N>
  DEVICE Softmax piece(const Column (&columns)[N], int input) const {
    Softmax empty{top};
    UNROLL for (const Column& column : columns) empty.top = maximum(empty.top, column.x[input]);
    return empty;
  }

  // Takes (x - top) * scale, and returns its exponential.
  DEVICE Real add(Real shifted) {
    const Real term = exponential(shifted);
    if (shifted == 0) ties += 1;
    if (shifted != 0) rivals += term;
    return term;
  }

  // The same bits in either order.
  DEVICE Softmax merged(const Softmax& other, Real scale) const {
    const bool leads = top >= other.top;
    return (leads ? Softmax(*this) : Softmax(other))
        .absorbed(leads ? Softmax(other) : Softmax(*this), scale);
  }

  // The same, where `low` is known to have no higher top.
  DEVICE Softmax absorbed(const Softmax& low, Real scale) const {
    const Real rise = (top - low.top) * scale, faded = low.total() * exponential(-rise);
    return {top, ties + (rise == 0 ? low.ties : Real(0)),
            rivals + (rise == 0 ? low.rivals : faded)};
  }

  DEVICE Real total() const { return rivals + ties; }
  DEVICE Real rest() const { return rivals + (ties - 1); }  // The total less one top term.
  DEVICE Real log_total() const { return log_one_plus(rest()); }
};

}  // namespace cupyloss
