// For an index along the fast axis, as in x[:, index]. Neighbouring threads take neighbouring keys,
// so that their stores coalesce, and each sums its key's sorted entries in a strip of kGroups
// columns. With kStages the loads coalesce too: a block first copies its strips of the source into
// shared memory, in sorted order. With kOneStrip it takes one, whose addresses it works out once.
// A block that stages loads packs of kEntryWidth entries, and stores packs of kWidth keys.
#pragma once

#include "core/sort.hip"
#include "scatter/scatter.hip"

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
    Keys<C> keys;
    i64 items, starts, probes, ranks;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Item<C>* const items = a.template buffer<Item<C>>(g.items);
    const Index entries = Index(g.keys.entries.size), step = gridDim.x * Index(blockDim.x);
    // A thread's number is both a key and a rank, so that the two searches overlap.
    for (Index own = blockIdx.x * Index(blockDim.x) + threadIdx.x;
         own < greater(entries, Index(g.keys.count + 1)); own += step) {
      const Item<C> item = items[lesser(own, entries - 1)];
      const Key wanted[3] = {Key(own), item.key, item.key + 1};
      Index below[3];
      count_below(items, entries, wanted, below);
      if (own <= Index(g.keys.count)) a.template buffer<Index>(g.starts)[own] = below[0];
      if (own >= entries) continue;
      const bool has_key = item.key != g.keys.none();
      if constexpr (C::kStages) {
        Index* const ranks = a.template buffer<Index>(g.ranks);
        if (has_key) ranks[item.entry] = own;
        // A sort may drop an entry without a key. That gets no rank, and is not staged.
        if (items[entries - 1].key == g.keys.none() && !is_in_range(g, a, own)) ranks[own] = -1;
      }
      const bool leads = has_key && below[2] - below[1] > kWave && own - below[1] < kWave;
      if (own % kWave == 0) a.template buffer<Index>(g.probes)[own / kWave] = leads ? item.key : -1;
    }
  }

 private:
  DEVICE static bool is_in_range(const Geometry& g, const Arguments& a, Index entry) {
    const Index entries[1] = {entry};
    Key keys[1];
    g.keys.fetch(a, entries, keys);
    return keys[0] != g.keys.none();
  }
};

template <class C>
struct ScatterAcross {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Task = typename C::Task;
  static constexpr int kGroups = C::kGroups, kTurns = C::kTurns, kHotDepth = C::kHotDepth;
  static constexpr int kWidth = C::kWidth, kEntryWidth = C::kEntryWidth;
  static_assert(kWidth == 1 || (C::kStages && !C::kAccumulates));

  struct Geometry {
    ScatterLayout<C> layout;
    Divisor key_packs, entry_packs, probe_count;
    i64 strips;                        // A strip has every strips-th column.
    i64 staged_strips;                 // Of a block.
    i64 resident;                      // The blocks that run at once.
    i64 items, starts, probes, ranks;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    if constexpr (C::kStages) {
      const Index most = Index(g.staged_strips);
      for (Index first = blockIdx.x * most; first < Index(g.strips); first += gridDim.x * most) {
        const int count = C::kOneStrip ? 1 : int(lesser(most, Index(g.strips) - first));
        stage(g, a, first, count);
        if constexpr (C::kOneStrip) prefetch_strip(g, a, first + Index(g.resident));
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

    DEVICE void add(const Staged& pack) {
      UNROLL for (int j = 0; j < kGroups; ++j) of[j] += widen<Real>(pack.get(j));
    }

    template <class Other>
    DEVICE Sums& operator+=(const Sums<Other>& other) {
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
    using Ranks = Pack<Index, kEntryWidth>;
    const int size = strips * int(g.entry_packs.value);
    NO_UNROLL for (int first = threadIdx.x; first < size; first += C::kDepth * C::kThreads) {
      typename Source::template Loaded<kEntryWidth> values[C::kDepth][kGroups];
      Ranks ranks[C::kDepth];
      Staged* starts[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        const int number = lesser(first + i * C::kThreads, size - 1);
        const int own = C::kOneStrip ? number : g.entry_packs.remainder(number);
        const Strip strip{g, first_strip + (C::kOneStrip ? 0 : g.entry_packs.quotient(number))};
        starts[i] = as<Staged>(dynamic_shared()) + (number - own) * kEntryWidth;
        ranks[i] = a.template buffer<Ranks>(g.ranks)[own];
        UNROLL for (int j = 0; j < kGroups; ++j) {
          values[i][j] = Source::template load<kEntryWidth>(strip.find(a, own * kEntryWidth, j), 0);
        }
      }
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        UNROLL for (int k = 0; k < kEntryWidth; ++k) {
          Staged pack;
          UNROLL for (int j = 0; j < kGroups; ++j) pack.set(j, values[i][j].get(k));
          const int rank = int(ranks[i].get(k));
          if (first + i * C::kThreads < size && rank >= 0) starts[i][rank] = pack;
        }
      }
    }
  }

  // Memory would idle while a block sums what it has staged. So the block first starts to bring
  // strip `number` into the L2 cache, for the block that will run in its place when it ends.
  DEVICE static void prefetch_strip(const Geometry& g, const Arguments& a, Index number) {
    constexpr int kLine = C::kLineBytes / Source::kBytes;  // The entries of a cache line.
    if (number >= Index(g.strips)) return;
    NO_UNROLL for (int entry = threadIdx.x * kLine; entry < int(g.layout.entries.size);
                   entry += C::kThreads * kLine) {
      UNROLL for (int j = 0; j < kGroups; ++j) prefetch(Strip{g, number}.find(a, entry, j));
    }
  }

  // The entries of N neighbouring keys, in one strip.
  template <int N>
  struct Runs {
    Index key, strip, bounds[N + 1];
    int staged;  // Where the strip begins in shared memory.

    Runs() = default;

    DEVICE Runs(const Geometry& g, const Arguments& a, Index first_strip, Index later, Index pack)
        : key(pack * N),
          strip(first_strip + later),
          staged(C::kStages ? int(later) * int(g.layout.entries.size) : 0) {
      const auto starts = a.template buffer<Pack<Index, N>>(g.starts)[pack];
      UNROLL for (int k = 0; k < N; ++k) bounds[k] = starts.get(k);
      bounds[N] = a.template buffer<Index>(g.starts)[key + N];
    }

    DEVICE Index length(int k) const { return bounds[k + 1] - bounds[k]; }

    DEVICE Staged load(const Geometry& g, const Arguments& a, Index rank) const {
      if constexpr (C::kStages) return as<Staged>(dynamic_shared())[staged + int(rank)];
      const Index entry = a.template buffer<Item<C>>(g.items)[rank].entry;
      Staged pack;
      UNROLL for (int j = 0; j < kGroups; ++j) {
        pack.set(j, Source::read(Strip{g, strip}.find(a, entry, j)));
      }
      return pack;
    }

    // The sum of key k's entries, or 0 if its run is hot: `sum_hot` takes those.
    DEVICE Sums<Real> sum_short(const Geometry& g, const Arguments& a, int k) const {
      const Index end = length(k) > kWave ? 0 : bounds[k + 1];
      Sums<Real> sums{};
      NO_UNROLL for (Index rank = bounds[k]; rank < end; ++rank) sums.add(load(g, a, rank));
      return sums;
    }

    // A lane's share of a hot run, which may be long enough for floats to drift.
    DEVICE Sums<double> sum_hot(const Geometry& g, const Arguments& a, int lane) const {
      Sums<double> totals{};
      NO_UNROLL for (Index first = bounds[0] + lane; first < bounds[1];
                     first += kHotDepth * kWave) {
        Staged packs[kHotDepth] = {};
        UNROLL for (int i = 0; i < kHotDepth; ++i) {
          if (first + i * kWave < bounds[1]) packs[i] = load(g, a, first + i * kWave);
        }
        Sums<Real> sums{};
        UNROLL for (const Staged& pack : packs) sums.add(pack);
        totals += sums;
      }
      return totals;
    }

    template <class Number>
    DEVICE void write(const Geometry& g, const Arguments& a, const Sums<Number> (&sums)[N],
                      const Offsets<kGroups>& targets) const {
      char* const row = keep(a.address[kTargetAddress] + g.layout.cells.locate(key)[0]);
      typename C::Target::template Loaded<N> old[kGroups] = {};
      UNROLL for (int j = 0; j < kGroups && C::kAccumulates; ++j) {
        old[j] = C::Target::template load<N>(row + targets[j], 0);
      }
      UNROLL for (int j = 0; j < kGroups; ++j) {
        Real pack[N];
        UNROLL for (int k = 0; k < N; ++k) pack[k] = Real(sums[k].of[j]);
        store_sums<C>(row + targets[j], pack, old[j]);
      }
    }
  };

  // One thread's share of the work on some strips, which `threads` threads divide. Tasks are
  // numbered through one strip after another.
  struct Share {
    const Geometry& g;
    const Arguments& a;
    const Index first_strip, strips;
    const Task thread, threads;

    DEVICE void sum() const {
      sum_short_runs();
      // Storing a whole pack has written 0 for any hot key in it. That store must be done before
      // another thread writes the hot key's sum.
      if constexpr (kWidth > 1) __syncthreads();
      sum_hot_runs();
    }

    // A thread takes kTurns packs at once, so that the loads of their bounds overlap.
    DEVICE void sum_short_runs() const {
      const Task tasks = strips * Task(g.key_packs.value);
      const auto targets = Strip{g, first_strip}.targets();
      for (Task first = thread; first < tasks; first += kTurns * threads) {
        Runs<kWidth> runs[kTurns];
        UNROLL for (int i = 0; i < kTurns; ++i) {
          const Task task = lesser(first + i * threads, tasks - 1);
          runs[i] = {g, a, first_strip, strip_of(task, g.key_packs),
                     within_strip(task, g.key_packs)};
        }
        UNROLL for (int i = 0; i < kTurns; ++i) {
          if (first + i * threads >= tasks) break;
          finish_short(runs[i], C::kOneStrip ? targets : Strip{g, runs[i].strip}.targets());
        }
      }
    }

    DEVICE void finish_short(const Runs<kWidth>& runs, const Offsets<kGroups>& targets) const {
      if (kWidth == 1 && (runs.length(0) > kWave || (C::kAccumulates && !runs.length(0)))) return;
      Sums<Real> sums[kWidth];
      UNROLL for (int k = 0; k < kWidth; ++k) sums[k] = runs.sum_short(g, a, k);
      runs.write(g, a, sums, targets);
    }

    // A whole wave sums each hot run. Hot keys tend to be neighbours, so neighbouring probes go to
    // different waves.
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
          const Runs<1> run(g, a, first_strip, strip_of(task, g.probe_count), key_of(task));
          const Sums<double> sums[1] = {
              wave_reduce(run.sum_hot(g, a, lane), kWave,
                          [](Sums<double> x, const Sums<double>& y) { return x += y; })};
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
