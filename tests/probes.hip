// Row functors that mean nothing, but use all that a skeleton must give a loss.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

template <class P>
struct Mean {
  using Real = typename P::Real;

  struct Sums {
    Real total = 0;
  };
  using Slopes = Sums;

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    UNROLL for (const Column<P>& column : columns) sums.total += column.x[0];
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const { return {a.total + b.total}; }

  DEVICE Real finish(const Sums& sums, const Sample<P>& sample, Real, Slopes& mean) const {
    return mean.total = sums.total * sample.per_class;
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes&, const Column<P>&) const { return {}; }
};

template <class P>
struct LabelledProbe {
  using Real = typename P::Real;

  struct Sums {
    Real squares = 0, tilt = 0;
  };

  struct Slopes {
    Real mean, tilt, scale, at_label;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>& sample, const Column<P> (&columns)[N]) const {
    Sums piece;
    UNROLL for (const Column<P>& column : columns) {
      const Real away = column.x[0] - sample.prior.of[0],
                 pull = factor(column) * column.x[1] * away;
      piece = merge(piece, {pull * away, pull});
    }
    sums = merge(sums, piece);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    return {a.squares + b.squares, a.tilt + b.tilt};
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>& sample, Real upstream, Slopes& s) const {
    const Real scale = (2 + sample.inputs.of[0]) * sample.per_class;
    s = {sample.prior.of[0], sums.tilt, scale * upstream, sample.class_weight * upstream};
    return sample.class_weight * sample.at_label[0] * sample.at_label[1] + scale * sums.squares;
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& s, const Column<P>& column) const {
    const Real away = column.x[0] - s.mean, own = column.is_label ? s.at_label : Real(0);
    return {0,
            {2 * s.scale * (factor(column) * column.x[1] * away - s.tilt * column.per_class) +
                 own * column.x[1],
             s.scale * factor(column) * away * away + own * column.x[0]}};
  }

 private:
  DEVICE static Real factor(const Column<P>& column) {
    return column.class_weight * Real(1 + int(column.index) % 3);
  }
};

template <class P>
struct PairedProbe {
  using Real = typename P::Real;
  using Pair = Several<Real, 2>;

  struct Sums {
    Real joint = 0, own = 0;
  };
  using Slopes = Sums;

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    Sums piece;
    UNROLL for (const Column<P>& column : columns) {
      piece = merge(piece, {pull(column) * (column.x[0] + column.x[1]), column.x[0] * column.x[0]});
    }
    sums = merge(sums, piece);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    return {a.joint + b.joint, a.own + b.own};
  }

  DEVICE Pair finish(const Sums& sums, const Sample<P>& sample, Pair upstream, Slopes& s) const {
    s = {2 * upstream.of[0], times(2 * upstream.of[1], sample.inputs.of[0])};
    return {{sums.joint, sample.inputs.of[0] * sums.own}};
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& s, const Column<P>& column) const {
    const Real joint = times(s.joint, pull(column));
    return {0, {joint + times(s.own, column.x[0]), joint}};
  }

 private:
  DEVICE static Real pull(const Column<P>& column) {
    return Real(1 + int(column.index) % 3) * (column.x[0] + column.x[1]);
  }
};

}  // namespace cupyloss
