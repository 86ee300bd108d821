// Triplet margin loss: max(0, margin + near - far), where near = d(anchor, positive) and
// far = d(anchor, negative), or with kSwaps the lesser of that and other = d(positive, negative).
#pragma once

#include "core/norm.hip"
#include "rows/rows.hip"

namespace cupyloss {

// With kAtKink, a triplet that is exactly on the margin has a gradient.
template <class P, int kKind, bool kSwaps, bool kAtKink = true>
struct Triplet {
  using Real = typename P::Real;
  // Of a single number, every norm is the magnitude.
  using Distance = Norm<Real, P::kOneColumn ? kSumNorm : kKind>;

  Real margin, p, eps;

  struct Sums {
    Distance near, far, other;
  };

  struct Slopes {
    typename Distance::Slope near, far, other;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    extend<0, 1>(sums.near, columns);
    extend<0, 2>(sums.far, columns);
    if constexpr (kSwaps) extend<1, 2>(sums.other, columns);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    return {a.near.merged(b.near, p), a.far.merged(b.far, p),
            kSwaps ? a.other.merged(b.other, p) : Distance{}};
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>&, Real upstream, Slopes& slopes) const {
    const Real near = sums.near.root(p), far = sums.far.root(p), other = sums.other.root(p);
    Real least = sums.far.length(far), share = 1;
    if constexpr (kSwaps) {
      const Real rival = sums.other.length(other);
      share = least == rival ? Real(0.5) : Real(least < rival);
      least = least < rival || least != least ? least : rival;
    }
    const Real excess = (sums.near.length(near) - least) + margin;
    const bool is_active = kAtKink ? excess >= 0 : excess > 0;
    const Real flow = upstream * (is_active ? Real(1) : rectify(excess));
    slopes = {sums.near.slope(near, flow), sums.far.slope(far, flow * share),
              sums.other.slope(other, flow * (1 - share))};
    return rectify(excess);
  }

  DEVICE Terms<Real, 3> differentiate(const Slopes& slopes, const Column<P>& column) const {
    const Real near = slopes.near.at(difference<0, 1>(column), p);
    const Real far = slopes.far.at(difference<0, 2>(column), p);
    if constexpr (!kSwaps) return {0, {near - far, -near, far}};
    const Real other = slopes.other.at(difference<1, 2>(column), p);
    return {0, {near - far, -near - other, far + other}};
  }

 private:
  template <int kFrom, int kTo>
  DEVICE Real difference(const Column<P>& column) const {
    return (column.x[kFrom] - column.x[kTo]) + eps;
  }

  template <int kFrom, int kTo, int N>
  DEVICE void extend(Distance& distance, const Column<P> (&columns)[N]) const {
    Real differences[N];
    UNROLL for (int i = 0; i < N; ++i) differences[i] = difference<kFrom, kTo>(columns[i]);
    distance.add(differences, p);
  }
};

}  // namespace cupyloss
