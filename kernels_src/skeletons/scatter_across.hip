// For an index along the fast axis, as in x[:, index]. Neighbouring threads take neighbouring keys,
// so that their stores coalesce, and each sums its key's sorted entries in a strip of kGroups
// columns. With kStages the loads coalesce too: a block first copies its strips of the source into
// shared memory, in sorted order. With kOneStrip it takes one, whose addresses it works out once.
#pragma once

#include "core/sort.hip"
#include "skeletons/scatter.hip"

namespace cupyloss {

// Where each key's run of sorted items begins and the last one ends, and with kStages where each
// entry went. A run longer than a wave is hot. It must hold one of the probes, which are every
// kWave-th item, and the first of those gets its key. All other probes get -1.
template <class C>
struct RunStarts {
  using Arguments = Addresses<C>;
  using Key = typename C::Key;
  using Index = typename C::Index;

  struct Geometry {
    i64 entries, keys;
    i64 items, starts, probes, ranks;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Item<C>* const items = a.template buffer<Item<C>>(g.items);
    const Index entries = Index(g.entries), step = gridDim.x * Index(blockDim.x);
    // A thread's number is both a key and a rank, so that the two searches overlap.
    for (Index own = blockIdx.x * Index(blockDim.x) + threadIdx.x;
         own < greater(entries, Index(g.keys + 1)); own += step) {
      const Item<C> item = items[lesser(own, entries - 1)];
      const Key wanted[3] = {Key(own), item.key, item.key + 1};
      Index below[3];
      count_below(items, entries, wanted, below);
      if (own <= Index(g.keys)) a.template buffer<Index>(g.starts)[own] = below[0];
      if (own >= entries) continue;
      if constexpr (C::kStages) a.template buffer<Index>(g.ranks)[item.entry] = own;
      const bool leads = below[2] - below[1] > kWave && own - below[1] < kWave;
      if (own % kWave == 0) a.template buffer<Index>(g.probes)[own / kWave] = leads ? item.key : -1;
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
    Divisor keys, entries, probe_count;
    i64 strips;                        // A strip has every strips-th column.
    i64 staged_strips;                 // Of a block.
    i64 items, starts, probes, ranks;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    if constexpr (C::kStages) {
      const Index most = Index(g.staged_strips);
      for (Index first = blockIdx.x * most; first < Index(g.strips); first += gridDim.x * most) {
        const int count = C::kOneStrip ? 1 : int(lesser(most, Index(g.strips) - first));
        stage(g, a, first, count);
        __syncthreads();
        Share{g, a, first, count, Task(threadIdx.x), C::kThreads}.sum();
        __syncthreads();
      }
    } else {
      const Task thread = Task(blockIdx.x) * C::kThreads + threadIdx.x;
      Share{g, a, 0, Index(g.strips), thread, Task(gridDim.x) * C::kThreads}.sum();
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

    // In place of a column that it lacks, a strip sums and writes its first one again.
    DEVICE Offsets<2> column(int j) const {
      const Index own = number + j * Index(g.strips);
      return g.layout.packs.locate(own < Index(g.layout.packs.size) ? own : number, g.layout.start);
    }

    DEVICE Offsets<kGroups> targets() const {
      Offsets<kGroups> at;
      UNROLL for (int j = 0; j < kGroups; ++j) at.bytes[j] = keep(column(j)[kTarget]);
      return at;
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

    DEVICE Run(const Geometry& g, const Arguments& a, Index first_strip, Index later, Index key)
        : key(key),
          strip(first_strip + later),
          begin(a.template buffer<Index>(g.starts)[key]),
          end(a.template buffer<Index>(g.starts)[key + 1]),
          staged(C::kStages ? int(later) * int(g.entries.value) : 0) {}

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
    DEVICE void write(const Geometry& g, const Arguments& a, const Sums<Number>& sums,
                      const Offsets<kGroups>& targets) const {
      char* const row = keep(a.address[kTargetAddress] + g.layout.cells.locate(key)[0]);
      typename C::Target::template Loaded<1> old[kGroups] = {};
      UNROLL for (int j = 0; j < kGroups && C::kAccumulates; ++j) {
        old[j] = C::Target::template load<1>(row + targets[j], 0);
      }
      UNROLL for (int j = 0; j < kGroups; ++j) {
        const Real sum[1] = {Real(sums.of[j])};
        store_sums<C>(row + targets[j], sum, old[j]);
      }
    }
  };

  // What one of `threads` threads does of some strips. Tasks count through one strip after another.
  struct Share {
    const Geometry& g;
    const Arguments& a;
    const Index first_strip, strips;
    const Task thread, threads;

    DEVICE void sum() const {
      sum_hot_runs();
      sum_short_runs();
    }

    // A thread takes kTurns keys at once, so that the loads of their bounds overlap.
    DEVICE void sum_short_runs() const {
      const Task tasks = strips * Task(g.keys.value);
      const auto targets = Strip{g, first_strip}.targets();
      for (Task first = thread; first < tasks; first += kTurns * threads) {
        Run runs[kTurns];
        UNROLL for (int i = 0; i < kTurns; ++i) {
          const Task task = lesser(first + i * threads, tasks - 1);
          runs[i] = Run(g, a, first_strip, strip_of(task, g.keys), within_strip(task, g.keys));
        }
        UNROLL for (int i = 0; i < kTurns; ++i) {
          const Index length = runs[i].end - runs[i].begin;
          const bool is_own = first + i * threads < tasks && length <= kWave;
          if (is_own && (length > 0 || !C::kAccumulates)) {
            runs[i].write(g, a, runs[i].template sum<Real>(g, a, 0, 1),
                          C::kOneStrip ? targets : Strip{g, runs[i].strip}.targets());
          }
        }
      }
    }

    // A whole wave takes each. Hot keys tend to be neighbours, so its probes lie far apart.
    DEVICE void sum_hot_runs() const {
      const Task tasks = strips * Task(g.probe_count.value), waves = threads / kWave;
      const int lane = threadIdx.x % kWave;
      const auto key_of = [&](Task task) {
        return a.template buffer<Index>(g.probes)[within_strip(task, g.probe_count)];
      };
      NO_UNROLL for (Task first = thread / kWave; first < tasks; first += threads) {
        const Task own = first + lane * waves;
        for (LaneMask hot = ballot(own < tasks && key_of(own) >= 0); hot; hot &= hot - 1) {
          const Task task = first + first_lane(hot) * waves;
          const Run run(g, a, first_strip, strip_of(task, g.probe_count), key_of(task));
          // It may be long enough for floats to drift.
          const auto sums =
              wave_reduce(run.template sum<double>(g, a, lane, kWave), kWave,
                          [](Sums<double> x, const Sums<double>& y) { return x += y; });
          if (lane == 0) run.write(g, a, sums, Strip{g, run.strip}.targets());
        }
      }
    }

    DEVICE static Index strip_of(Task task, const Divisor& each) {
      return Index(C::kOneStrip ? 0 : each.quotient(task));
    }

    DEVICE static Index within_strip(Task task, const Divisor& each) {
      return Index(C::kOneStrip ? task : each.remainder(task));
    }
  };
};

}  // namespace cupyloss
