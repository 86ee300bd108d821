// All that a transducer reads of a row: the log-probabilities of the blank, and of the label.
#pragma once

#include "core/softmax.hip"
#include "rows/rows.hip"

namespace cupyloss {

template <class P, int kBlank>
struct BlankAndLabel {
  using Real = typename P::Real;
  using Pair = Several<Real, 2>;

  struct Sums {
    Softmax<Real> softmax;
    Real at_blank = 0;  // Only one piece of the row adds to it.
  };

  // The gradient of a log-probability is `own` in its class, and elsewhere `per_term` times the
  // class's exponential.
  struct Pull {
    Real own, per_term;
  };

  struct Slopes {
    Real top;
    Pull blank, label;
  };

  template <int N>
  DEVICE void add(Sums& sums, const Sample<P>&, const Column<P> (&columns)[N]) const {
    Softmax<Real> piece = sums.softmax.piece(columns, 0);
    UNROLL for (const Column<P>& column : columns) {
      piece.add(column.x[0] - piece.top);
      if (column.index == kBlank) sums.at_blank = column.x[0];
    }
    sums.softmax = piece.absorbed(sums.softmax, 1);
  }

  DEVICE Sums merge(const Sums& a, const Sums& b) const {
    return {a.softmax.merged(b.softmax, 1), a.at_blank + b.at_blank};
  }

  DEVICE Pair finish(const Sums& sums, const Sample<P>& sample, Pair upstream,
                     Slopes& slopes) const {
    const Softmax<Real>& softmax = sums.softmax;
    const Real blank = sums.at_blank - softmax.top, label = sample.at_label[0] - softmax.top;
    const auto pull = [&](Real shifted, Real upstream) {
      const Real others = shifted == 0 ? softmax.rest() : softmax.total() - exponential(shifted);
      const Real per_total = upstream * reciprocal(softmax.total());
      return Pull{per_total * others, -per_total};
    };
    slopes = {softmax.top, pull(blank, upstream.of[0]), pull(label, upstream.of[1])};
    return {{blank - softmax.log_total(), label - softmax.log_total()}};
  }

  DEVICE Terms<Real, 1> differentiate(const Slopes& s, const Column<P>& column) const {
    const Real term = exponential(column.x[0] - s.top);
    return {0,
            {select(column.index == kBlank, s.blank.own, term * s.blank.per_term) +
             select(column.is_label, s.label.own, term * s.label.per_term)}};
  }
};

}  // namespace cupyloss
