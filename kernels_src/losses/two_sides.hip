// A divergence of two sets of logits, each with a scale and a soft cap of its own.
#pragma once

#include "losses/jensen_shannon.hip"
#include "losses/logit_transform.hip"
#include "losses/softmax_kl.hip"

namespace cupyloss {

template <class Real>
struct Sides {
  struct {
    Real scale, per_cap;  // As in Transformed.
  } sides[2];
};

template <class P, class Inner, int kStudent, int kTeacher>
struct TwoSided : Sides<typename P::Real>, Inner {
  using Real = typename P::Real;
  using Sums = typename Inner::Sums;
  using Slopes = typename Inner::Slopes;

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>& sample, const Column<P> (&columns)[N]) const {
    Column<P> own[N];
    Real slopes[2];
    UNROLL for (int i = 0; i < N; ++i) own[i] = transformed(columns[i], slopes);
    Inner::add(sums, sample, own);
  }

  DEVICE Terms<Real, 2> differentiate(const Slopes& state, const Column<P>& column) const {
    Real slopes[2];
    Terms<Real, 2> terms = Inner::differentiate(state, transformed(column, slopes));
    UNROLL for (int k = 0; k < 2; ++k) terms.gradient[k] *= slopes[k];
    return terms;
  }

 private:
  // Each product is rounded at once, so that every sweep compares the same bits with its maximum.
  DEVICE Column<P> transformed(Column<P> column, Real (&slopes)[2]) const {
    UNROLL for (int k = 0; k < 2; ++k) {
      const int transform = k ? kTeacher : kStudent;
      const Real scale = this->sides[k].scale, per_cap = this->sides[k].per_cap;
      Real& x = column.x[k];
      slopes[k] = transform == kNoTransform ? Real(1) : scale;
      if (transform == kSoftCap) {
        const Tangent<Real> tanh(rounded_product(x, per_cap));
        slopes[k] *= per_cap * tanh.slope;
        // A logit of -inf stays masked under the cap.
        x = select(x < -Limits<Real>::kHuge, x, tanh.value);
      }
      if (transform != kNoTransform) x = rounded_product(x, scale);
    }
    return column;
  }
};

template <class P, int kStudent, int kTeacher, bool kReverse>
using TwoSidedSoftmaxKl = TwoSided<P, SoftmaxKl<P, kReverse>, kStudent, kTeacher>;

template <class P, int kStudent, int kTeacher>
using TwoSidedTwoSoftmaxes = TwoSided<P, TwoSoftmaxes<P>, kStudent, kTeacher>;

template <class P, int kStudent, int kTeacher>
using TwoSidedJensenShannon = TwoSided<P, JensenShannon<P>, kStudent, kTeacher>;

}  // namespace cupyloss
