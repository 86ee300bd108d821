// What the generated functor of a row loss builds on: the accumulators that make up its Sums. Each
// is neutral as constructed, takes in N columns, and merges to the same bits in either order.
#pragma once

#include "core/softmax.hip"
#include "formula/functions.hip"
#include "rows/rows.hip"

namespace cupyloss {

template <class Real>
struct Total {
  Real sum = 0;

  template <int N>
  DEVICE void add(const Real (&terms)[N]) {
    Real piece = terms[0];
    UNROLL for (int i = 1; i < N; ++i) piece += terms[i];
    sum += piece;
  }

  DEVICE Total merged(const Total& other) const { return {sum + other.sum}; }
};

// The greatest term, and the sum of the weights of the columns that have it.
template <class Real>
struct Peak {
  Real top = -infinity<Real>(), sum = 0;

  template <int N>
  DEVICE void add(const Real (&terms)[N], const Real (&weights)[N]) {
    Peak piece{terms[0]};
    UNROLL for (int i = 1; i < N; ++i) piece.top = greater_or_nan(piece.top, terms[i]);
    UNROLL for (int i = 0; i < N; ++i) piece.sum += select(terms[i] == piece.top, weights[i], {});
    *this = merged(piece);
  }

  DEVICE Peak merged(const Peak& other) const {
    const Real high = greater_or_nan(top, other.top) + 0;  // Zeros of either sign give the same.
    return {high, select(top == high, sum, {}) + select(other.top == high, other.sum, {})};
  }
};

template <class Real>
struct LogSum : Softmax<Real> {
  template <int N>
  DEVICE void add(const Real (&terms)[N]) {
    Real high = this->top;
    Softmax<Real> piece{high};
    UNROLL for (Real term : terms) piece.top = maximum(piece.top, term);
    UNROLL for (Real term : terms) piece.add(term - piece.top);
    *this = {piece.absorbed(*this, 1)};
    // A term of +inf makes the sum NaN too. The top tells the two apart, but `maximum` drops NaN.
    if (__builtin_expect(this->rivals != this->rivals, false)) {
      UNROLL for (Real term : terms) high = greater_or_nan(high, term);
      this->top = high;
    }
  }

  DEVICE LogSum merged(const LogSum& other) const {
    LogSum both{Softmax<Real>::merged(other, 1)};
    both.top = greater_or_nan(this->top, other.top);
    return both;
  }
};

// The sum of weight * exp(term - top).
template <class Real>
struct SoftSum {
  Real top = -Limits<Real>::kHuge, sum = 0;

  template <int N>
  DEVICE void add(const Real (&terms)[N], const Real (&weights)[N]) {
    Real high = top;
    UNROLL for (Real term : terms) high = maximum(high, term);
    *this = {high, under(high)};
    UNROLL for (int i = 0; i < N; ++i) sum += times(exponential(terms[i] - high), weights[i]);
  }

  DEVICE SoftSum merged(const SoftSum& other) const {
    const Real high = maximum(top, other.top);
    return {high, under(high) + other.under(high)};
  }

  DEVICE Real under(Real high) const { return rounded_product(sum, exponential(top - high)); }
};

}  // namespace cupyloss
