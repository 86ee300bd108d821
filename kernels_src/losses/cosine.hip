// Cosine embedding loss: 1 - cos for a sign of 1, and max(0, cos - margin) for one of -1. The
// drop-in also passes a sign of 0, which costs nothing.
//
// Each vector is scaled by a power of two near its largest entry so far, so no square overflows or
// vanishes. Where the two nearly coincide, 1 - cos comes from their difference and does not cancel.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

// With kAtKink, a pair that is exactly on the margin has a gradient.
template <class P, bool kAtKink = true>
struct CosineEmbedding {
  using Real = typename P::Real;

  Real margin;

  struct Sums {
    Real unit[2] = {Limits<Real>::kTiny, Limits<Real>::kTiny};
    Real squares[2] = {}, product = 0;
    Real apart = 0;  // The squares of the difference, in the greater unit.
  };

  struct Slopes {
    Real per_unit[2], per_length[2], cosine, flow;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    Sums piece;
    Real inverse[2];
    UNROLL for (int k = 0; k < 2; ++k) {
      Real top = sums.unit[k];
      UNROLL for (const Column<P>& column : columns) top = maximum(top, magnitude(column.x[k]));
      inverse[k] = invert_power_of_two(piece.unit[k] = power_of_two_below(top));
    }
    UNROLL for (const Column<P>& column : columns) {
      const Real x = column.x[0] * inverse[0], y = column.x[1] * inverse[1];
      const Real step = (column.x[0] - column.x[1]) * minimum(inverse[0], inverse[1]);
      piece.squares[0] += x * x;
      piece.squares[1] += y * y;
      piece.product += x * y;
      piece.apart += step * step;
    }
    sums = merge(sums, piece);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    Sums sum{{maximum(a.unit[0], b.unit[0]), maximum(a.unit[1], b.unit[1])}};
    absorb(sum, a);
    absorb(sum, b);
    return sum;
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>& sample, Real upstream,
                     Slopes& slopes) const {
    Real length[2];  // In the greater unit.
    UNROLL for (int k = 0; k < 2; ++k) {
      const Real root = square_root(sums.squares[k]);
      length[k] = root * (sums.unit[k] * invert_power_of_two(greater_unit(sums)));
      // A vector of zeros counts as having length 1, so its gradient is the other's direction.
      slopes.per_unit[k] = root == 0 ? Real(1) : invert_power_of_two(sums.unit[k]);
      slopes.per_length[k] = reciprocal(root == 0 ? Real(1) : root);
    }
    const Real cosine = sums.product * slopes.per_length[0] * slopes.per_length[1];
    const Real both = length[0] * length[1], longer = length[0] - length[1];
    const Real close = (sums.apart - longer * longer) * reciprocal(2 * both);
    const Real sign = sample.inputs.of[0], excess = times(-sign, cosine - margin);
    slopes.cosine = cosine;
    const bool is_active = sign > 0 || (kAtKink ? excess >= 0 : excess > 0);
    slopes.flow = upstream * (is_active ? -sign : rectify(excess));
    return rectify(sign > 0 ? (4 * sums.apart < both ? close : 1 - cosine) : excess);
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& s, const Column<P>& column) const {
    const auto direction = [&](int k) { return column.x[k] * s.per_unit[k] * s.per_length[k]; };
    const auto turn = [&](int k) {
      const Real across = direction(1 - k) - s.cosine * direction(k);
      return across * (s.flow * s.per_length[k]) * s.per_unit[k];
    };
    return {0, {turn(0), turn(1)}};
  }

 private:
  DEVICE static Real greater_unit(const Sums& sums) { return maximum(sums.unit[0], sums.unit[1]); }

  DEVICE static void absorb(Sums& sum, const Sums& part) {
    const Real x = part.unit[0] * invert_power_of_two(sum.unit[0]);
    const Real y = part.unit[1] * invert_power_of_two(sum.unit[1]);
    const Real both = greater_unit(part) * invert_power_of_two(greater_unit(sum));
    sum.squares[0] += part.squares[0] * (x * x);
    sum.squares[1] += part.squares[1] * (y * y);
    sum.product += part.product * (x * y);
    sum.apart += part.apart * (both * both);
  }
};

// PyTorch adds 1e-12 to each squared length, as two more columns would that hold its root.
template <class P, bool kAtKink>
struct PaddedCosineEmbedding : CosineEmbedding<P, kAtKink> {
  using Base = CosineEmbedding<P, kAtKink>;
  using Real = typename P::Real;

  DEVICE Real finish(typename Base::Sums sums, const Sample<P>& sample, Real upstream,
                     typename Base::Slopes& slopes) const {
    const Column<P> padding[] = {{{Real(1e-6), 0}}, {{0, Real(1e-6)}}};
    Base::add(sums, sample, padding);
    return Base::finish(sums, sample, upstream, slopes);
  }
};

}  // namespace cupyloss
