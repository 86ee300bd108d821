// The little compile-time machinery that the kernels need, in place of <type_traits>.
#pragma once

#include "core/platform.hip"

namespace cupyloss {

template <class... Ts>
struct List {};

template <int kIndex, class L>
struct Pick;
template <class T, class... Ts>
struct Pick<0, List<T, Ts...>> {
  using Type = T;
};
template <int kIndex, class T, class... Ts>
struct Pick<kIndex, List<T, Ts...>> : Pick<kIndex - 1, List<Ts...>> {};

template <int kIndex, class L>
using At = typename Pick<kIndex, L>::Type;

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

template <int kBytes>
using Unsigned = At<(kBytes > 1) + (kBytes > 2) + (kBytes > 4), List<u8, u16, u32, u64>>;

// An array that can be returned, and may have no elements.
template <class T, int N>
struct Several {
  T of[N > 0 ? N : 1];
};

template <int kNumber>
struct Constant {
  static constexpr int kValue = kNumber;
};

// Calls `body(Constant<i>)` for each i below kCount: a loop over operands of different types.
template <int kCount, class Body>
DEVICE void static_for(const Body& body) {
  if constexpr (kCount > 0) {
    static_for<kCount - 1>(body);
    body(Constant<kCount - 1>{});
  }
}

template <class T, int N>
DEVICE constexpr int count_of(const T (&)[N]) {
  return N;
}

template <class T>
DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

}  // namespace cupyloss
