// The Hessians of the two softmax cross-entropies, times a vector v. Each is a row functor whose
// last input is v, and whose gradient is the product.
//
// By logits z with probabilities p and targets c, the gradient is mass * p - c, and the product is
// mass * p * (v - mean), where the mean of v is weighted by p.
#pragma once

#include "core/softmax.hip"
#include "losses/logit_transform.hip"

namespace cupyloss {

// A softmax, and the sums of term * v over its ties and over its rivals. With the two apart, v less
// its mean keeps its digits in the top column of a confident row.
template <class Real>
struct SoftmaxMean {
  Softmax<Real> softmax;
  Real tied = 0, rivalled = 0, mass = 0;

  template <int N>
  DEVICE void add(const Real (&z)[N], const Real (&v)[N], Real piece_mass, Real scale) {
    SoftmaxMean piece{{softmax.top}, 0, 0, piece_mass};
    UNROLL for (Real own : z) piece.softmax.top = maximum(piece.softmax.top, own);
    UNROLL for (int i = 0; i < N; ++i) {
      const Real shifted = (z[i] - piece.softmax.top) * scale, term = piece.softmax.add(shifted);
      piece.tied += select(shifted == 0, v[i], Real(0));
      piece.rivalled += select(shifted == 0, Real(0), term * v[i]);
    }
    *this = piece.absorbed(*this, scale);
  }

  DEVICE SoftmaxMean merged(const SoftmaxMean& other, Real scale) const {
    const bool leads = softmax.top >= other.softmax.top;
    return (leads ? SoftmaxMean(*this) : SoftmaxMean(other))
        .absorbed(leads ? SoftmaxMean(other) : SoftmaxMean(*this), scale);
  }

  DEVICE SoftmaxMean absorbed(const SoftmaxMean& low, Real scale) const {
    const Real rise = (softmax.top - low.softmax.top) * scale;
    const Real faded = (low.tied + low.rivalled) * exponential(-rise);
    return {softmax.absorbed(low.softmax, scale), tied + (rise == 0 ? low.tied : Real(0)),
            rivalled + (rise == 0 ? low.rivalled : faded), mass + low.mass};
  }

  DEVICE Real per_total() const { return reciprocal(softmax.total()); }

  DEVICE Real probability(Real z, Real scale) const {
    return exponential((z - softmax.top) * scale) * per_total();
  }

  DEVICE Real mean() const { return (tied + rivalled) * per_total(); }

  DEVICE Real less_mean(Real v) const {
    return ((v * softmax.ties - tied) + (v * softmax.rivals - rivalled)) * per_total();
  }
};

template <class P>
struct SoftCrossEntropyProduct {
  using Real = typename P::Real;
  using Sums = SoftmaxMean<Real>;
  using Slopes = Sums;  // Its mass is multiplied by the upstream gradient.

  Real smoothing;

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    Real z[N], v[N], mass = 0;
    UNROLL for (int i = 0; i < N; ++i) {
      const Column<P>& column = columns[i];
      z[i] = column.x[0], v[i] = column.x[2];
      mass += column.class_weight * ((1 - smoothing) * column.x[1] + smoothing * column.per_class);
    }
    sums.add(z, v, mass, 1);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const { return a.merged(b, 1); }

  DEVICE Real finish(const Sums& sums, const Sample<P>&, Real upstream, Slopes& slopes) const {
    slopes = sums;
    slopes.mass *= upstream;
    return 0;
  }

  DEVICE Terms<Real, 3> differentiate(const Slopes& s, const Column<P>& column) const {
    return {0, {s.mass * s.probability(column.x[0], 1) * s.less_mean(column.x[2])}};
  }
};

// The options are those of TransformedCrossEntropy. The penalty adds 2 z_loss logsumexp to the
// mass. A cap multiplies v and the product by its slope, and its curvature brings in the gradient.
template <class P, bool kSmooths, bool kPenalises, int kTransform>
struct CrossEntropyProduct {
  using Real = typename P::Real;
  using Sums = SoftmaxMean<Real>;  // Its mass is the sum of the class weights.
  static constexpr bool kCaps = kTransform == kSoftCap;

  Real smoothing, z_loss, scale, per_cap;

  struct Slopes {
    Sums sums;
    Real hard, mass, upstream;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    Real z[N], v[N], weights = 0;
    UNROLL for (int i = 0; i < N; ++i) {
      z[i] = capped(columns[i]), v[i] = moved(columns[i]);
      if constexpr (kSmooths) weights += columns[i].class_weight;
    }
    sums.add(z, v, weights, scale);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const { return a.merged(b, scale); }

  DEVICE Real finish(const Sums& sums, const Sample<P>& sample, Real upstream,
                     Slopes& slopes) const {
    const Real hard = rounded_product(1 - smoothing, sample.class_weight);
    slopes = {sums, hard, hard + smoothing * sample.per_class * sums.mass, upstream};
    if constexpr (kPenalises) {
      slopes.mass += 2 * z_loss * (sums.softmax.top * scale + sums.softmax.log_total());
    }
    return 0;
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& s, const Column<P>& column) const {
    const Real z = capped(column), v = moved(column), p = s.sums.probability(z, scale);
    Real product = s.mass * p * s.sums.less_mean(v);
    if constexpr (kPenalises) product += 2 * z_loss * p * s.sums.mean();
    if constexpr (kCaps) {
      Real c = column.is_label ? s.hard : Real(0);
      if constexpr (kSmooths) c += smoothing * column.per_class * column.class_weight;
      const Real at_top = (s.mass - c) - s.mass * (s.sums.softmax.rest() * s.sums.per_total());
      const Real gradient = select(z == s.sums.softmax.top, at_top, s.mass * p - c);
      product -= 2 * per_cap * Tangent<Real>(column.x[0] * per_cap).value * gradient * column.x[1];
    }
    return {0, {product * slope(column) * s.upstream}};
  }

 private:
  DEVICE Real capped(const Column<P>& column) const {
    const Real x = column.x[0];
    return kCaps ? select(x < -Limits<Real>::kHuge, x, Tangent<Real>(x * per_cap).value) : x;
  }

  // Of the transformed logit.
  DEVICE Real slope(const Column<P>& column) const {
    return kCaps ? scale * per_cap * Tangent<Real>(column.x[0] * per_cap).slope : scale;
  }

  DEVICE Real moved(const Column<P>& column) const {
    return rounded_product(slope(column), column.x[1]);
  }
};

}  // namespace cupyloss
