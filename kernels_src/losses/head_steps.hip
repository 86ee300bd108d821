// Two small steps of a language model's head, which run on the skeletons of the losses.
#pragma once

#include "elements/elements.hip"
#include "rows/rows.hip"

namespace cupyloss {

// A product in which a 0 on either side masks a NaN on the other.
template <class P>
struct MaskedProduct {
  using Real = typename P::Real;

  DEVICE Terms<Real, 2> operator()(const Real (&inputs)[2]) const {
    return {inputs[0] == 0 ? Real(0) : times(inputs[1], inputs[0])};
  }
};

// A row's highest logit, and the first column that has it. NaN is passed over, and a row with
// nothing above -inf gives column 0.
template <class P>
struct Highest {
  using Real = typename P::Real;
  using Results = Several<Real, 2>;

  struct Sums {
    Real top = -infinity<Real>(), column = 0;
  };

  struct Slopes {
    Real nothing;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    Real top = columns[0].x[0];
    UNROLL for (const Column<P>& column : columns) top = maximum(top, column.x[0]);
    using Index = Unsigned<sizeof(Real)>;
    Index first = ~Index(0);
    UNROLL for (const Column<P>& column : columns) {
      if (column.x[0] == top && Index(column.index) < first) first = Index(column.index);
    }
    sums = merge(sums, {top, Real(first)});
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    const bool leads = b.top > a.top || (b.top == a.top && b.column < a.column);
    return {select(leads, b.top, a.top), select(leads, b.column, a.column)};
  }

  DEVICE Results finish(const Sums& sums, const Sample<P>&, Results, Slopes&) const {
    return {{sums.top, sums.column}};
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes&, const Column<P>&) const { return {}; }
};

}  // namespace cupyloss
