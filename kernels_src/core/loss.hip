// What every kernel of a loss shares: its operands, its scale, and the sum of its values.
//
// A skeleton takes a Config, which cupyloss/_plan/builder.py writes. For all losses it holds
//   Real, Index       the types of arithmetic and of positions
//   Op, Pass          the functor from losses/, and the Traits that it is given
//   Operands          an Operand for each slot
//   kInputs           how many inputs have a number for every element
//   kRowInputs        how many have one for each row, besides labels
//   kValues           how many results the loss has
//   Domains           the values that each of those inputs may hold
//   kHasLabels        whether there are labels; with kIgnores, one may be that to ignore
//   kMasksAll         whether the sample weight is the number 0
//   kReduces          whether the value is summed
//   kMeanByWeight     whether the divisor is the sum of the labels' weights
//   kPositive         whether the Hessian is raised to the functor's lower bound
#pragma once

#include "core/domain.hip"
#include "core/space.hip"
#include "core/team.hip"

namespace cupyloss {

// Numbered as in cupyloss/_core/slots.py. Each input is followed by its gradient.
enum Slot {
  kLabels,
  kClassWeight,
  kSampleWeight,
  kUpstream,
  kDivisor,
  kValue,
  kHessian,
  kWorkspace,
  kColumn,
  kFirstInput
};

template <int kIndex>
constexpr int kInput = kFirstInput + 2 * kIndex;
template <int kIndex>
constexpr int kGradient = kInput<kIndex> + 1;

// The first template argument of every functor: what it may know of a call when it is compiled.
template <class C>
struct Traits {
  using Real = typename C::Real;
  using InputTypes = typename C::InputTypes;
  static constexpr int kInputs = C::kInputs, kRowInputs = C::kRowInputs, kPrior = C::kPrior;
  static constexpr bool kGradient = C::kWantsGradient, kHessian = C::kWantsHessian;
  static constexpr bool kTargetGradient = C::kWantsTargetGradient;  // Whether one is by a target.
  static constexpr bool kOneColumn = C::kOneColumn;                 // Whether rows have length 1.

  // Whether an input can hold nothing but 0 and 1.
  template <int kIndex>
  static constexpr bool kIsBinary = kIsSame<At<kIndex, InputTypes>, Bool>;

  // An optional input that is not given reads as 1.
  template <int kIndex>
  static constexpr bool kIsGiven = !kIsSame<At<kIndex, InputTypes>, void>;
};

// What a functor gives for one element. It fills in all; what is not stored is never computed.
template <class Real, int kInputs>
struct Terms {
  Real value = 0;
  Real gradient[kInputs] = {};
  Real hessian = 0;
  Real least_hessian = 0;  // What the positive form of the Hessian never falls below.
};

// Stands in for the functor in a kernel that all losses with options of one size can share.
template <int kBytes>
struct Unused {
  char bytes[kBytes];
};

// Offsets of the workspace's sub-buffers.
struct Buffers {
  i64 weight, totals, partials, states, priors, arrivals;
};

// In double, since a float that grows by small steps drifts. It is added to once per batch.
struct Totals {
  double value = 0, weight = 0;
};

template <class C>
constexpr int kSlotCount = kInput<C::kInputs> + C::kRowInputs + 2 * (C::kValues - 1);

// A pack of N elements for every slot. Those that a kernel leaves unused take no registers.
template <class C, int N, int kSlot = kSlotCount<C> - 1>
struct Packs : Packs<C, N, kSlot - 1> {
  typename At<kSlot, typename C::Operands>::template Loaded<N> own;

  template <int kWanted>
  DEVICE auto& of() {
    return static_cast<Packs<C, N, kWanted>&>(*this).own;
  }
  template <int kWanted>
  DEVICE const auto& of() const {
    return static_cast<const Packs<C, N, kWanted>&>(*this).own;
  }
};
template <class C, int N>
struct Packs<C, N, -1> {};

template <class C>
struct Loss {
  using Real = typename C::Real;
  static constexpr int kSlots = kSlotCount<C>;

  template <int kIndex>
  static constexpr int kRowInput = kInput<C::kInputs> + kIndex;
  template <int kIndex>
  static constexpr int kValueOf = kIndex ? kRowInput<C::kRowInputs> + 2 * (kIndex - 1) : kValue;
  template <int kIndex>
  static constexpr int kUpstreamOf = kIndex ? kValueOf<kIndex> + 1 : kUpstream;

  template <int kSlot>
  using Array = At<kSlot, typename C::Operands>;

  struct Arguments {
    char* address[kSlots];
    double value_scale, gradient_scale;
    typename C::Op op;

    template <int kSlot, class Number = Real>
    DEVICE Number get(i64 offset) const {
      return Array<kSlot>::template get<Number>(address[kSlot] + offset);
    }

    template <class T>
    DEVICE T* buffer(i64 offset) const {
      return as<T>(address[kWorkspace] + offset);
    }
  };

  struct Scales {
    Real value, gradient;
  };

  DEVICE static Scales scales(const Buffers& buffers, const Arguments& a) {
    Scales scales{Real(a.value_scale), Real(a.gradient_scale)};
    if constexpr (Array<kDivisor>::kPresent) {
      const Real divisor = a.template get<kDivisor>(0);
      scales = {scales.value / divisor, scales.gradient / divisor};
    } else if constexpr (C::kMeanByWeight && C::kWantsGradient) {
      const Real weight = *a.template buffer<Real>(buffers.weight);
      scales.gradient = weight == 0 ? Real(0) : scales.gradient / weight;
    }
    return scales;
  }

  // A sample weight of 0 gives results of exactly 0, where a product could give NaN.
  DEVICE static bool is_masked(Real sample_weight) { return C::kMasksAll || sample_weight == 0; }

  // An upstream gradient of 0 does the same to the derivatives, and leaves the value alone.
  // `upstream` is as stored. One that was given as a number is a factor of the gradient's scale.
  DEVICE static bool is_zero_upstream(const Arguments& a, Real upstream) {
    return Array<kUpstream>::kPresent ? upstream == 0 : Real(a.gradient_scale) == 0;
  }

  // The slots that are written once per element: the gradients, then the Hessian.
  static constexpr int kOutputs = C::kInputs + 1;
  template <int kIndex>
  static constexpr int kOutput = kIndex < C::kInputs ? kGradient<kIndex> : int(kHessian);

  template <int kIndex, int kTerms>
  DEVICE static Real output(const Terms<Real, kTerms>& terms) {
    if constexpr (kIndex < C::kInputs) {
      return terms.gradient[kIndex];
    } else {
      const bool is_raised = C::kPositive && terms.hessian < terms.least_hessian;
      return is_raised ? terms.least_hessian : terms.hessian;
    }
  }

  static constexpr bool kSums = C::kReduces && Array<kValue>::kPresent;

  // Ends the first stage of a sum, which for a grid of one block is also the last.
  DEVICE static void commit(Totals totals, const Buffers& buffers, const Arguments& a) {
    totals = of_block(totals);
    if (thread_in_block() != 0) return;
    if (gridDim.x == 1) return publish(totals, buffers, a);
    double* const part = partial_totals(buffers, a, blockIdx.x);
    part[0] = totals.value;
    if constexpr (C::kMeanByWeight) part[1] = totals.weight;
  }

  // The last stage: one block adds what `blocks` of them committed.
  DEVICE static void finish_sum(int blocks, const Buffers& buffers, const Arguments& a) {
    constexpr int kDepth = 4;
    Totals totals;
    for (int first = thread_in_block(); first < blocks; first += kDepth * block_threads()) {
      Totals batch[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        const int block = first + i * block_threads();
        const double* const part = partial_totals(buffers, a, block);
        if (block < blocks) batch[i] = {part[0], C::kMeanByWeight ? part[1] : 0};
      }
      UNROLL for (const Totals& part : batch) {
        totals = {totals.value + part.value, totals.weight + part.weight};
      }
    }
    totals = of_block(totals);
    if (thread_in_block() == 0) publish(totals, buffers, a);
  }

 private:
  // Where a block leaves its totals. A single block reads all of these, so they have no room for a
  // weight unless one is needed.
  DEVICE static double* partial_totals(const Buffers& buffers, const Arguments& a, int block) {
    return a.template buffer<double>(buffers.totals) + block * (C::kMeanByWeight ? 2 : 1);
  }

  DEVICE static Totals of_block(const Totals& totals) {
    return block_reduce(totals, [](const Totals& x, const Totals& y) {
      return Totals{x.value + y.value, C::kMeanByWeight ? x.weight + y.weight : 0};
    });
  }

  // Writes the value, or else the total weight that the gradient's launch will divide by.
  DEVICE static void publish(const Totals& totals, const Buffers& buffers, const Arguments& a) {
    if constexpr (Array<kValue>::kPresent) {
      const double divisor = C::kMeanByWeight ? totals.weight : a.template get<kDivisor, double>(0);
      Array<kValue>::put(a.address[kValue], Real(totals.value * a.value_scale / divisor));
    } else {
      *a.template buffer<Real>(buffers.weight) = Real(totals.weight);
    }
  }
};

}  // namespace cupyloss
