// For an index along the fast axis, as in x[:, index]. Neighbouring threads take neighbouring keys,
// so that their stores coalesce, and each sums its key's sorted entries in a strip of kGroups
// columns. With kStages the loads coalesce too: a block first copies its strips of the source into
// shared memory, in sorted order. With kOneStrip it takes one, whose addresses it works out once.
#pragma once

#include "core/sort.hip"
#include "skeletons/scatter.hip"

namespace cupyloss {

// Where each key's run of sorted items begins and the last one ends, and where each entry went.
template <class C>
struct RunStarts {
  using Arguments = Addresses<C>;
  using Key = typename C::Key;
  using Index = typename C::Index;

  struct Geometry {
    i64 entries, keys;
    i64 items, starts, ranks;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Item<C>* const items = a.template buffer<Item<C>>(g.items);
    const Index first = blockIdx.x * Index(blockDim.x) + threadIdx.x;
    const Index step = gridDim.x * Index(blockDim.x);
    for (Index rank = first; rank < Index(g.entries); rank += step) {
      a.template buffer<Index>(g.ranks)[items[rank].entry] = rank;
    }
    for (Index key = first; key <= Index(g.keys); key += step) {
      const Key wanted[1] = {Key(key)};
      Index below[1];
      count_below(items, Index(g.entries), wanted, below);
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
  static constexpr int kGroups = C::kGroups, kTurns = C::kTurns;

  struct Geometry {
    ScatterLayout<C> layout;
    Divisor keys, entries;
    i64 strips;                // A strip has every strips-th column.
    i64 staged_strips;         // Of a block.
    i64 items, starts, ranks;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Task keys = Task(g.keys.value);
    if constexpr (C::kStages) {
      const Index most = Index(g.staged_strips);
      for (Index first = blockIdx.x * most; first < Index(g.strips); first += gridDim.x * most) {
        const int count = C::kOneStrip ? 1 : int(lesser(most, Index(g.strips) - first));
        stage(g, a, first, count);
        __syncthreads();
        sum_runs(g, a, first, 0, count * keys, C::kThreads);
        __syncthreads();
      }
    } else {
      const Task step = C::kThreads;
      sum_runs(g, a, 0, blockIdx.x * step, Task(g.strips) * keys, gridDim.x * step);
    }
  }

 private:
  using Source = typename C::Source;
  using Staged = Pack<typename Source::Type, kGroups>;

  template <class Number>
  struct Sums {
    Number of[kGroups];

    DEVICE Sums& operator+=(const Sums& other) {
      UNROLL for (int j = 0; j < kGroups; ++j) of[j] += other.of[j];
      return *this;
    }
  };

  struct Strip {
    const Geometry& g;
    const Index number;

    DEVICE bool has(int j) const {
      return number + j * Index(g.strips) < Index(g.layout.packs.size);
    }

    DEVICE Offsets<2> column(int j) const {
      return g.layout.packs.locate(has(j) ? number + j * Index(g.strips) : number, g.layout.start);
    }

    DEVICE const char* find(const Arguments& a, Index entry, int j) const {
      return a.address[kSourceAddress] + g.layout.entries.locate(entry, {{column(j)[kSource]}})[0];
    }
  };

  DEVICE static void stage(const Geometry& g, const Arguments& a, Index first_strip, int strips) {
    const int size = strips * int(g.entries.value);
    NO_UNROLL for (int first = threadIdx.x; first < size; first += C::kDepth * C::kThreads) {
      typename Source::template Loaded<1> values[C::kDepth][kGroups];
      int places[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        const int number = lesser(first + i * C::kThreads, size - 1);
        const int entry = C::kOneStrip ? number : g.entries.remainder(number);
        const Strip strip{g, first_strip + (C::kOneStrip ? 0 : g.entries.quotient(number))};
        places[i] = number - entry + int(a.template buffer<Index>(g.ranks)[entry]);
        UNROLL for (int j = 0; j < kGroups; ++j) {
          values[i][j] = Source::template load<1>(strip.find(a, entry, j), 0);
        }
      }
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        Staged pack;
        UNROLL for (int j = 0; j < kGroups; ++j) pack.set(j, values[i][j].get(0));
        if (first + i * C::kThreads < size) as<Staged>(dynamic_shared())[places[i]] = pack;
      }
    }
  }

  // The entries of one key, in one strip.
  struct Run {
    Index key, strip, begin, end;
    int staged;  // Where the strip begins in shared memory.

    Run() = default;

    DEVICE Run(const Geometry& g, const Arguments& a, Index first_strip, Task task)
        : key(Index(C::kOneStrip ? task : g.keys.remainder(task))),
          strip(first_strip + Index(C::kOneStrip ? 0 : g.keys.quotient(task))),
          begin(a.template buffer<Index>(g.starts)[key]),
          end(a.template buffer<Index>(g.starts)[key + 1]),
          staged(int(strip - first_strip) * int(g.entries.value)) {}

    template <class Number>
    DEVICE Sums<Number> sum(const Geometry& g, const Arguments& a, Index first, int step) const {
      Sums<Number> sums{};
      NO_UNROLL for (Index rank = begin + first; rank < end; rank += step) {
        Staged pack;
        if constexpr (C::kStages) {
          pack = as<Staged>(dynamic_shared())[staged + int(rank)];
        } else {
          const Index entry = a.template buffer<Item<C>>(g.items)[rank].entry;
          UNROLL for (int j = 0; j < kGroups; ++j) {
            pack.set(j, Source::read(Strip{g, strip}.find(a, entry, j)));
          }
        }
        UNROLL for (int j = 0; j < kGroups; ++j) sums.of[j] += widen<Real>(pack.get(j));
      }
      return sums;
    }

    template <class Number>
    DEVICE void write(const Geometry& g, const Arguments& a, const Sums<Number>& sums) const {
      const Strip columns{g, strip};
      char* const row = a.address[kTargetAddress] + g.layout.cells.locate(key)[0];
      typename C::Target::template Loaded<1> old[kGroups] = {};
      UNROLL for (int j = 0; j < kGroups; ++j) {
        if (C::kAccumulates && columns.has(j)) {
          old[j] = C::Target::template load<1>(row + columns.column(j)[kTarget], 0);
        }
      }
      UNROLL for (int j = 0; j < kGroups; ++j) {
        const Real sum[1] = {Real(sums.of[j])};
        if (columns.has(j)) store_sums<C>(row + columns.column(j)[kTarget], sum, old[j]);
      }
    }
  };

  // Tasks count the keys of one strip after another, from `first_strip` on. A thread takes kTurns
  // of them at once, so that the loads of their bounds overlap.
  DEVICE static void sum_runs(const Geometry& g, const Arguments& a, Index first_strip, Task begin,
                              Task end, Task step) {
    const Task lane = threadIdx.x % kWave;
    const auto run_of = [&](Task task) { return Run(g, a, first_strip, lesser(task, end - 1)); };
    for (Task first = begin + threadIdx.x - lane; first < end; first += kTurns * step) {
      Run runs[kTurns];
      UNROLL for (int i = 0; i < kTurns; ++i) runs[i] = run_of(first + i * step + lane);
      u32 hot_turns = 0;
      UNROLL for (int i = 0; i < kTurns; ++i) {
        const Index length = runs[i].end - runs[i].begin;
        if (first + i * step + lane >= end || (C::kAccumulates && length == 0)) continue;
        if (length > kWave) {
          hot_turns |= 1 << i;
        } else {
          runs[i].write(g, a, runs[i].template sum<Real>(g, a, 0, 1));
        }
      }
      if (!ballot(hot_turns)) continue;
      // The whole wave takes a hot key's run. It may be long enough for floats to drift.
      NO_UNROLL for (int i = 0; i < kTurns; ++i) {
        for (LaneMask hot = ballot(hot_turns >> i & 1); hot; hot &= hot - 1) {
          const Run run = run_of(first + i * step + first_lane(hot));
          const auto sums =
              wave_reduce(run.template sum<double>(g, a, lane, kWave), kWave,
                          [](Sums<double> x, const Sums<double>& y) { return x += y; });
          if (lane == 0) run.write(g, a, sums);
        }
      }
    }
  }
};

}  // namespace cupyloss
