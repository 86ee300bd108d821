// A softmax whose rows come in slices, of which only one is in memory. SliceSums carries each row's
// sums from slice to slice. The host turns them into the loss, and into the coefficients from which
// SliceGradient writes the gradient of any slice.
//
// Below, the lag of a logit x is (x - top) * scale, where top is the highest logit of the row. The
// top is never added to a logarithm, which large logits would leave with no digits.
#pragma once

#include "core/softmax.hip"
#include "losses/log_prob_and_entropy.hip"
#include "losses/logit_transform.hip"

namespace cupyloss {

// What weights each lag in the moment: nothing, the class weight, or the exponential of the lag.
// With the last, a row may have several labels, and the host takes care of their columns.
enum Moment { kNoMoment, kWeightedSum, kMean };

// Its inputs for each row are the label, and its own results for the slices so far.
template <class P, int kMoment>
struct PlainSliceSums {
  using Real = typename P::Real;
  using Results = Several<Real, 5>;

  Real first;  // The slice's first word.

  struct Sums {
    Softmax<Real> softmax;
    Real at_label = 0;  // The label's logit.
    Real mass = 0;      // Of the class weights.
    Real moment = 0;    // Of the weighted lags.
  };

  struct Slopes {
    Real nothing;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>& sample, const Column<P> (&columns)[N],
                  Real scale) const {
    const int label = int(sample.inputs.of[0] - first);
    Sums piece{sums.softmax.piece(columns, 0)};
    UNROLL for (const Column<P>& column : columns) {
      const Real lag = (column.x[0] - piece.softmax.top) * scale, term = piece.softmax.add(lag);
      if (kMoment != kMean && int(column.index) == label) piece.at_label = column.x[0];
      if constexpr (kMoment == kMean) piece.moment += term * finite_lag(lag);
      if constexpr (kMoment == kWeightedSum) {
        piece.mass += column.class_weight;
        piece.moment += times(column.class_weight, lag);
      }
    }
    sums = absorb(piece, sums, scale);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b, Real scale) const {
    const bool leads = a.softmax.top >= b.softmax.top;
    return absorb(leads ? Sums(a) : Sums(b), leads ? Sums(b) : Sums(a), scale);
  }

  DEVICE Results finish(const Sums& sums, const Sample<P>& sample, Results, Slopes&,
                        Real scale) const {
    const auto& [label, top, rest, at_label, mass, moment] = sample.inputs.of;
    const Sums all = merge(sums, {{top, 1, rest}, at_label, mass, moment}, scale);
    return {{all.softmax.top, all.softmax.rest(), all.at_label, all.mass, all.moment}};
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes&, const Column<P>&, Real) const { return {}; }

 private:
  DEVICE static Sums absorb(const Sums& high, const Sums& low, Real scale) {
    const Real drop = (low.softmax.top - high.softmax.top) * scale;
    Sums all{high.softmax.absorbed(low.softmax, scale), high.at_label + low.at_label};
    if constexpr (kMoment == kMean) {
      const Real lags = low.moment + low.softmax.total() * finite_lag(drop);
      all.moment = high.moment + exponential(drop) * lags;
    } else if constexpr (kMoment == kWeightedSum) {
      all.mass = high.mass + low.mass;
      all.moment = high.moment + (low.moment + times(low.mass, drop));
    }
    return all;
  }
};

// The gradient by a logit of class weight w is
//   exp(lag) * (level + tilt * (lag - centre)) - soft * w,
// but for the label's logit `own` takes the place of the first term.
template <class P, int kMoment>
struct PlainSliceGradient {
  using Real = typename P::Real;

  Real first;

  struct Sums {
    Real nothing = 0;
  };

  struct Slopes {
    Real label, top, level, own, soft, tilt, centre;
  };

  template <int N>
  DEVICE void add(Sums&, const Sample<P>&, const Column<P> (&)[N], Real) const {}

  DEVICE Sums merge(const Sums&, const Sums&, Real) const { return {}; }

  DEVICE Real finish(const Sums&, const Sample<P>& sample, Real, Slopes& slopes, Real) const {
    slopes = bit_cast<Slopes>(sample.inputs);
    slopes.label -= first;
    return 0;
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes& s, const Column<P>& column, Real scale) const {
    const Real shifted = column.x[0] - s.top, term = exponential(shifted, scale);
    Real gradient = term * s.level;
    if constexpr (kMoment == kMean) gradient += s.tilt * times(term, shifted * scale - s.centre);
    if (kMoment != kMean && int(column.index) == int(s.label)) gradient = s.own;
    return {0, {kMoment == kWeightedSum ? gradient - s.soft * column.class_weight : gradient}};
  }
};

template <class P, int kMoment, int kTransform>
using SliceSums = Transformed<P, PlainSliceSums<P, kMoment>, kTransform>;

template <class P, int kMoment, int kTransform>
using SliceGradient = Transformed<P, PlainSliceGradient<P, kMoment>, kTransform>;

}  // namespace cupyloss
