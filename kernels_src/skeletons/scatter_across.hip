// For an index along the fast axis, as in x[:, index]. Neighbouring threads take neighbouring keys,
// so that their stores coalesce, and each sums its key's sorted entries in kGroups columns.
#pragma once

#include "core/sort.hip"
#include "skeletons/scatter.hip"

namespace cupyloss {

// Where each key's run of sorted items begins, and where the last one ends.
template <class C>
struct RunStarts {
  using Arguments = Addresses<C>;
  using Key = typename C::Key;
  using Index = typename C::Index;

  struct Geometry {
    i64 entries, keys;
    i64 items, starts;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    for (Key key = blockIdx.x * Key(blockDim.x) + threadIdx.x; key <= Key(g.keys);
         key += gridDim.x * Key(blockDim.x)) {
      const Key wanted[1] = {key};
      Index below[1];
      count_below(a.template buffer<Item<C>>(g.items), Index(g.entries), wanted, below);
      a.template buffer<Index>(g.starts)[key] = below[0];
    }
  }
};

template <class C>
struct ScatterAcross {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Task = typename C::Task;
  static constexpr int kGroups = C::kGroups;

  struct Geometry {
    ScatterLayout<C> layout;
    Divisor keys;
    i64 strips;         // A strip has every strips-th column.
    i64 items, starts;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Task tasks = Task(g.keys.value * g.strips), lane = threadIdx.x % kWave;
    for (Task first = blockIdx.x * Task(blockDim.x) + threadIdx.x - lane; first < tasks;
         first += gridDim.x * Task(blockDim.x)) {
      const bool is_live = first + lane < tasks;
      const Run own(g, a, is_live ? first + lane : first);
      const bool is_long = own.end - own.begin > kWave;
      if (is_live && !is_long && (!C::kAccumulates || own.begin < own.end)) {
        own.write(own.template sum<Real>(0, 1));
      }
      // The whole wave takes a hot key's run. It may be long enough for floats to drift.
      for (LaneMask hot = ballot(is_live && is_long); hot; hot &= hot - 1) {
        const Run run(g, a, first + count_lanes(~hot & (hot - 1)));
        const auto sums = wave_reduce(run.template sum<double>(lane, kWave), kWave,
                                      [](Sums<double> x, const Sums<double>& y) { return x += y; });
        if (lane == 0) run.write(sums);
      }
    }
  }

 private:
  template <class Number>
  struct Sums {
    Number of[kGroups];

    DEVICE Sums& operator+=(const Sums& other) {
      UNROLL for (int j = 0; j < kGroups; ++j) of[j] += other.of[j];
      return *this;
    }
  };

  // The entries of one key, in one strip.
  struct Run {
    const Geometry& g;
    const Arguments& a;
    const Index key, strip;
    const Index begin = a.template buffer<Index>(g.starts)[key];
    const Index end = a.template buffer<Index>(g.starts)[key + 1];

    DEVICE Run(const Geometry& g, const Arguments& a, Task task)
        : g(g), a(a), key(Index(g.keys.remainder(task))), strip(Index(g.keys.quotient(task))) {}

    template <class Number>
    DEVICE Sums<Number> sum(Index first, int step) const {
      Sums<Number> sums{};
      NO_UNROLL for (Index i = begin + first; i < end; i += step) {
        const Index entry = a.template buffer<Item<C>>(g.items)[i].entry;
        const char* const row = a.address[kSourceAddress] + g.layout.entries.locate(entry)[0];
        Sums<Number> values;
        UNROLL for (int j = 0; j < kGroups; ++j) {
          values.of[j] = C::Source::template get<Real>(row + column(j)[kSource]);
        }
        sums += values;
      }
      return sums;
    }

    template <class Number>
    DEVICE void write(const Sums<Number>& sums) const {
      char* const row = a.address[kTargetAddress] + g.layout.cells.locate(key)[0];
      Pack<typename C::Target::Type, 1> old[kGroups] = {};
      UNROLL for (int j = 0; j < kGroups; ++j) {
        if (C::kAccumulates && has(j)) {
          old[j] = C::Target::template load<1>(row + column(j)[kTarget], 0);
        }
      }
      UNROLL for (int j = 0; j < kGroups; ++j) {
        const Real sum[1] = {Real(sums.of[j])};
        if (has(j)) store_sums<C>(row + column(j)[kTarget], sum, old[j]);
      }
    }

    DEVICE Index number(int j) const { return strip + j * Index(g.strips); }
    DEVICE bool has(int j) const { return number(j) < Index(g.layout.packs.size); }

    DEVICE Offsets<2> column(int j) const {
      return g.layout.packs.locate(has(j) ? number(j) : strip, g.layout.start);
    }
  };
};

}  // namespace cupyloss
