// What the kernels of an elementwise loss share. Its functor is
//
//   Terms<Real, kInputs> operator()(const Real (&inputs)[kInputs]) const;
//
// An input that is outside its domain arrives as NaN, and every term must then be NaN. Labels
// arrive as one more input, after the others: 1 in the label's column, and 0 elsewhere.
#pragma once

#include "core/loss.hip"

namespace cupyloss {

template <class C>
struct Elements {
  using L = Loss<C>;
  using Real = typename C::Real;

  static constexpr bool kHasLabels = C::kHasLabels;
  static constexpr int kGiven = C::kInputs + kHasLabels;

  // Whether the upstream gradient is a number, or the same all along a row of packs.
  static constexpr bool kUpstreamRepeats = !L::template Array<kUpstream>::kPresent ||
                                           L::template Array<kUpstream>::kAccess == kBroadcast;

  template <int kSlot>
  static constexpr bool kIsRead = kSlot == kSampleWeight || kSlot == kUpstream ||
                                  (kHasLabels && (kSlot == kLabels || kSlot == kColumn)) ||
                                  (kSlot >= kFirstInput && (kSlot - kFirstInput) % 2 == 0);

  // Calls `body(Constant<slot>)` for each operand that is read once per element.
  template <class Body>
  DEVICE static void for_each_read(const Body& body) {
    static_for<L::kSlots>([&](auto slot) {
      if constexpr (kIsRead<decltype(slot)::kValue>) body(slot);
    });
  }

  // Widens N elements of each input, and holds them to their domains.
  template <int N>
  DEVICE static void unpack(const Packs<C, N>& in, Real (&inputs)[N][kGiven]) {
    static_for<C::kInputs>([&](auto k) {
      constexpr int kIndex = decltype(k)::kValue;
      using Domain = At<kIndex, typename C::Domains>;
      using Stored = typename L::template Array<kInput<kIndex>>::Type;
      Real values[N];
      widen_within<Domain, Stored>(in.template of<kInput<kIndex>>(), values);
      UNROLL for (int i = 0; i < N; ++i) inputs[i][kIndex] = values[i];
    });
  }

  // Evaluates N elements, hands each result to `store(Constant<slot>, pack)`, and returns the sum
  // of the weighted values. With kOneUpstream, all N have the same upstream gradient. kRows is
  // 1 or 2 if they lie in no more rows than that, each with one label, and else 0.
  template <bool kOneUpstream, int kRows = 0, int N, class Store>
  DEVICE static Real evaluate(const Packs<C, N>& in, const typename L::Arguments& a,
                              const typename L::Scales& scales, const Store& store,
                              const Labels& labels = {}) {
    Real inputs[N][kGiven], values[N], outputs[L::kOutputs][N], sum = 0;
    unpack(in, inputs);
    if constexpr (kHasLabels && kRows != 1) spoil_bad_labels<kRows == 2>(in, labels, inputs);
    const auto upstream = [&](int i) { return widen<Real>(in.template of<kUpstream>().get(i)); };
    UNROLL for (int i = 0; i < N; ++i) {
      Real weight = widen<Real>(in.template of<kSampleWeight>().get(i));
      bool is_masked = L::is_masked(weight);
      if constexpr (kHasLabels) {
        const i64 label = widen<i64>(in.template of<kLabels>().get(i));
        const auto column = in.template of<kColumn>().get(i);
        inputs[i][C::kInputs] = Real(decltype(column)(label) == column);
        is_masked |= labels.ignores<C>(label);
        // This folds into one choice for the pack, which is quicker than a branch.
        if (kRows == 1 && labels.lacks(label)) weight = not_a_number<Real>();
      }
      const auto terms = a.op(inputs[i]);
      const Real slope = scales.gradient * weight * upstream(i);
      if (!is_masked) sum += terms.value * weight;
      values[i] = is_masked ? Real(0) : terms.value * (weight * scales.value);
      if constexpr (!kOneUpstream) is_masked |= L::is_zero_upstream(a, upstream(i));
      static_for<L::kOutputs>([&](auto k) {
        constexpr int kIndex = decltype(k)::kValue;
        outputs[kIndex][i] = is_masked ? Real(0) : L::template output<kIndex>(terms) * slope;
      });
    }
    if constexpr (!C::kReduces) emit<kValue>(values, false, store);
    const bool are_zero = kOneUpstream && L::is_zero_upstream(a, upstream(0));
    static_for<L::kOutputs>([&](auto k) {
      constexpr int kIndex = decltype(k)::kValue;
      emit<L::template kOutput<kIndex>>(outputs[kIndex], are_zero, store);
    });
    return sum;
  }

 private:
  // A label that is out of range makes its element NaN. So may one that is ignored, as its element
  // is masked afterwards.
  template <bool kTwoRows, int N>
  DEVICE static void spoil_bad_labels(const Packs<C, N>& in, const Labels& labels,
                                      Real (&inputs)[N][kGiven]) {
    const auto lacks = [&](int i) {
      return labels.lacks(widen<i64>(in.template of<kLabels>().get(i)));
    };
    if (kTwoRows && __builtin_expect(!lacks(0) && !lacks(N - 1), true)) return;
    // For a choice in the place of this sum, AMD's compiler would split the pack's load.
    UNROLL for (int i = 0; i < N; ++i) inputs[i][0] += lacks(i) ? not_a_number<Real>() : -Real(0);
  }

  // Zeroing the pack's words takes fewer instructions than zeroing each 16-bit result would.
  template <int kSlot, int N, class Store>
  DEVICE static void emit(const Real (&results)[N], bool are_zero, const Store& store) {
    using Array = typename L::template Array<kSlot>;
    if constexpr (Array::kPresent) {
      auto pack = narrow<typename Array::Type>(results);
      if (__builtin_expect(are_zero, false)) pack = {};
      store(Constant<kSlot>{}, pack);
    }
  }
};

}  // namespace cupyloss
