// Multi-margin loss: w[y] / C * sum over j != y of max(0, margin - x[y] + x[j])^p.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

template <class P, bool kSquares>
struct MultiMargin {
  using Real = typename P::Real;

  Real margin, p;

  struct Sums {
    Real value = 0, slope = 0;
  };

  struct Slopes {
    Real score, scale, at_label;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>& sample, const Column<P> (&columns)[N]) const {
    Sums piece;
    UNROLL for (const Column<P>& column : columns) {
      const Real excess = violation(column, sample.at_label[0]);
      if (column.is_label || excess <= 0) continue;  // A NaN goes on.
      piece.value += kSquares ? excess * excess : excess;
      if constexpr (P::kGradient) piece.slope += kSquares ? excess : Real(1);
    }
    sums = merge(sums, piece);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    return {a.value + b.value, P::kGradient ? a.slope + b.slope : Real(0)};
  }

  DEVICE Real finish(const Sums& sums, const Sample<P>& sample, Real upstream,
                     Slopes& slopes) const {
    const Real share = sample.class_weight * sample.per_class, scale = p * share * upstream;
    slopes = {sample.at_label[0], scale,
              sums.value != sums.value ? sums.value : -sums.slope * scale};
    return sums.value * share;
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes& slopes, const Column<P>& column) const {
    const Real hinge = rectify(violation(column, slopes.score));
    const Real slope = !kSquares && hinge > 0 ? Real(1) : hinge;
    return {0, {column.is_label ? slopes.at_label : slope * slopes.scale}};
  }

 private:
  // Scores are subtracted first: a large shared offset would swallow the margin.
  DEVICE Real violation(const Column<P>& column, Real score) const {
    return (column.x[0] - score) + margin;
  }
};

}  // namespace cupyloss
