// For a loss with kernels of its own: how a sample's weight and upstream gradient apply to it.
#pragma once

#include "core/loss.hip"

namespace cupyloss {

template <class C>
struct Samples {
  using L = Loss<C>;
  using Real = typename C::Real;

  const typename L::Arguments& a;
  const typename L::Scales& scales;
  const Offsets<L::kSlots>& at;

  DEVICE Real weight() const { return a.template get<kSampleWeight>(at[kSampleWeight]); }
  DEVICE bool is_masked() const { return L::is_masked(weight()); }

  // Whether a result gives the sample a gradient of exactly 0, whatever its inputs hold.
  template <int kResult = 0>
  DEVICE bool has_no_gradient() const {
    return is_masked() || L::is_zero_upstream(a, stored_upstream<kResult>());
  }

  template <int kResult = 0>
  DEVICE Real upstream() const {
    return scales.gradient * weight() * stored_upstream<kResult>();
  }

  // One thread calls this for each sample.
  template <int kResult = 0>
  DEVICE void report(double loss, Totals& totals) const {
    constexpr int kSlot = L::template kValueOf<kResult>;
    if constexpr (C::kReduces) {
      if (!is_masked()) totals.value += loss * weight();
    } else {
      const Real value = is_masked() ? Real(0) : Real(loss * weight() * scales.value);
      L::template Array<kSlot>::put(a.address[kSlot] + at[kSlot], value);
    }
  }

  template <int kResult>
  DEVICE Real stored_upstream() const {
    constexpr int kSlot = L::template kUpstreamOf<kResult>;
    return a.template get<kSlot>(at[kSlot]);
  }
};

// Calls `visit(task)` for the tasks of this thread's wave.
template <class Index, class Visit>
DEVICE void for_each_task_of_wave(Index tasks, const Visit& visit) {
  const Index waves = blockDim.x / kWave;
  NO_UNROLL for (Index task = blockIdx.x * waves + threadIdx.x / kWave; task < tasks;
                 task += gridDim.x * waves) {
    visit(task);
  }
}

template <class T>
DEVICE T wave_sum(T value, int lanes = kWave) {
  return wave_reduce(value, lanes, [](T x, T y) { return x + y; });
}

}  // namespace cupyloss
