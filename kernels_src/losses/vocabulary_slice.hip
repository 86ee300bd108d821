// A softmax whose rows come in slices, of which only one is in memory. SliceSums carries each row's
// sums from slice to slice. The host turns them into the loss, and into the coefficients from which
// SliceGradient writes the gradient of any slice.
#pragma once

#include "losses/logit_transform.hip"

namespace cupyloss {

enum Moment { kNoMoment, kWeightedSum, kMean };

// Its inputs for each row are the label, and its own three results for the slices so far: the
// log-sum-exp of all logits but the label's, the label's logit, and a moment. That is the sum of
// all logits times their class weights, or the mean of all but the label's under their softmax.
template <class P, int kMoment>
struct PlainSliceSums {
  using Real = typename P::Real;
  using Results = Several<Real, 3>;

  Real first;  // The slice's first word.

  struct Sums {
    Real top = -Limits<Real>::kHuge, others = 0, at_label = 0, moment = 0;
  };

  struct Slopes {
    Real nothing;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>& sample, const Column<P> (&columns)[N],
                  Real scale) const {
    const int label = int(sample.inputs.of[0] - first);
    Sums piece{sums.top};
    Real x[N];
    UNROLL for (int i = 0; i < N; ++i) {
      const bool is_label = int(columns[i].index) == label;
      const Real scaled = rounded_product(columns[i].x[0], scale);
      if (is_label) piece.at_label = scaled;
      x[i] = is_label ? -infinity<Real>() : scaled;
      piece.top = maximum(piece.top, x[i]);
    }
    UNROLL for (int i = 0; i < N; ++i) {
      const Real term = exponential(x[i] - piece.top);
      piece.others += term;
      if constexpr (kMoment == kWeightedSum)
        piece.moment += times(columns[i].class_weight, columns[i].x[0] * scale);
      if constexpr (kMoment == kMean) piece.moment += times(term, x[i]);
    }
    sums = absorb(piece, sums);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b, Real) const {
    const bool leads = a.top >= b.top;
    return absorb(leads ? Sums(a) : Sums(b), leads ? Sums(b) : Sums(a));
  }

  DEVICE Results finish(const Sums& sums, const Sample<P>& sample, Results, Slopes&,
                        Real scale) const {
    const auto& [label, others, at_label, moment] = sample.inputs.of;
    const bool is_empty = others < -Limits<Real>::kHuge;
    const Sums all =
        merge(sums, {is_empty ? Sums{}.top : others, Real(!is_empty), at_label, moment}, scale);
    const Real share = kMoment == kMean ? reciprocal_or_zero(all.others) : Real(1);
    return {{all.top + logarithm(all.others), all.at_label, all.moment * share}};
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes&, const Column<P>&, Real) const { return {}; }

 private:
  DEVICE static Sums absorb(const Sums& high, const Sums& low) {
    const Real fade = exponential(low.top - high.top);
    return {high.top, high.others + low.others * fade, high.at_label + low.at_label,
            high.moment + (kMoment == kMean ? low.moment * fade : low.moment)};
  }
};

// Beside the label, the gradient by a logit x of class weight w is
//   exp(x - log_total) * (level + tilt * (x - centre)) - soft * w.
template <class P, int kMoment>
struct PlainSliceGradient {
  using Real = typename P::Real;

  Real first;

  struct Sums {
    Real nothing = 0;
  };

  struct Slopes {
    Real label, log_total, level, at_label, soft, tilt, centre;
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
    const Real x = rounded_product(column.x[0], scale), p = any_exponential(x - s.log_total);
    Real gradient = kMoment == kMean ? p * s.level + s.tilt * times(p, x - s.centre) : p * s.level;
    if (int(column.index) == int(s.label)) gradient = s.at_label;
    return {0, {kMoment == kWeightedSum ? gradient - s.soft * column.class_weight : gradient}};
  }
};

template <class P, int kMoment, int kTransform>
using SliceSums = Transformed<P, PlainSliceSums<P, kMoment>, kTransform>;

template <class P, int kMoment, int kTransform>
using SliceGradient = Transformed<P, PlainSliceGradient<P, kMoment>, kTransform>;

}  // namespace cupyloss
