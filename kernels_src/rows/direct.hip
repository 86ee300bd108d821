// A row loss read straight into registers. A team of blockDim.x lanes takes each row, and a block
// has blockDim.y teams. A lane holds a batch of kDepth packs of kWidth elements.
//
// A row that fits in one batch is read once for value and gradient. A kLong row is streamed, and
// for its gradient read again, last batch first, while the L2 cache still has it. With kStashes its
// first batches wait in shared memory instead. Their gradient is written as the block's next row
// takes their place, so that loads and stores overlap as they do in a copy. A row too long for one
// block's shared memory may go to a cluster of kCluster blocks, which merge their parts' sums.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

template <class C>
struct RowsDirect {
  using L = Loss<C>;
  using R = Rows<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = typename R::Place;

  struct Geometry {
    typename R::Layout layout;
    Space<C::kRank, L::kSlots> rows;
    i64 stashed_packs;  // Of a row, a whole number of batches.
    i64 alignment;      // In elements, a power of two: where a peeled row's packs begin.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.layout.buffers, a);
    const Index tasks = count_tasks(g), teams = blockDim.y;
    Totals totals;
    Stashed stashed{-1};
    for (Index first = blockIdx.x * teams; first < tasks; first += gridDim.x * teams) {
      // A team without a task still takes part in the shuffles, with an empty row.
      const bool is_live = first + Index(threadIdx.y) < tasks;
      Index task = is_live ? first + threadIdx.y : first;
      // The parts that were read last are the likeliest to be in the cache.
      if constexpr (C::kPhase == kDifferentiate) task = tasks - 1 - task;
      const Walk walk(g, a, task, is_live);
      const Index next_task = task + gridDim.x * teams;
      const auto state = walk.run(scales, is_live && threadIdx.x == 0, stashed, next_task, totals);
      stashed = {R::is_void(state) ? -1 : task, state};
    }
    if (C::kStashes && stashed.task >= 0) {
      const Walk walk(g, a, stashed.task, true);
      NO_UNROLL for (Index first = 0; first < Index(g.stashed_packs); first += walk.stride) {
        walk.write_stashed(stashed.state, first);
      }
      walk.store_label(stashed.state);
    }
    R::end(totals, g.layout.buffers, a);
  }

 private:
  static constexpr bool kPeels = C::kAlignedSlot >= 0;
  static constexpr bool kHasParts = C::kPhase != kWhole || C::kCluster > 1;

  template <int kSlot>
  using Array = typename L::template Array<kSlot>;

  DEVICE static Index count_tasks(const Geometry& g) {
    return Index(g.rows.size * (kHasParts ? g.layout.parts.value : 1));
  }

  struct Batch {
    Packs<C, C::kWidth> packs[C::kDepth];
  };

  // The row whose batches are in shared memory, if `task` is not negative.
  struct Stashed {
    Index task;
    typename R::State state;
  };

  // One lane's way through one row, or through one part of it.
  struct Walk {
    const Geometry& g;
    const Arguments& a;
    const Index lane = threadIdx.x, lanes = blockDim.x, stride = lanes * C::kDepth;
    Place at;
    Index part = 0;
    Index body = 0, packs;  // The column of the first whole pack, and how many there are.
    Index edge[C::kEdges];  // This lane's columns among those before and after them, or -1.

    DEVICE Walk(const Geometry& g, const Arguments& a, Index task, bool is_live) : g(g), a(a) {
      Index length = Index(g.layout.columns);
      if constexpr (kHasParts) {
        part = g.layout.parts.remainder(task);
        task = g.layout.parts.quotient(task);
        body = part * Index(g.layout.part_columns);
        length = lesser(length - body, Index(g.layout.part_columns));
      }
      at = g.rows.locate(task);
      UNROLL for (int slot = kFirstInput; slot < kInput<C::kInputs>; ++slot) at.bytes[slot] =
          keep(at[slot]);
      if (!is_live) length = 0;
      Index head = 0;
      if constexpr (kPeels) {
        const char* const start = find<C::kAlignedSlot>(body);
        head = elements_to_boundary<Array<C::kAlignedSlot>>(start, u32(g.alignment));
        head = lesser(head, length);
      }
      packs = Unsigned<sizeof(Index)>(length - head) / C::kWidth;
      UNROLL for (int i = 0; i < C::kEdges; ++i) {
        const Index number = lane + i * lanes;
        const Index column = number < head ? number : number + packs * C::kWidth;
        edge[i] = kPeels && column < length ? body + column : -1;
      }
      body = kPeels ? keep(body + head) : body;
    }

    DEVICE typename R::State run(const typename L::Scales& scales, bool reports,
                                 const Stashed& stashed, Index next_task, Totals& totals) const {
      Batch batch;
      Packs<C, 1> at_edge[C::kEdges];
      Index last = 0;
      typename R::State state{};
      if constexpr (C::kPhase == kDifferentiate) {
        if (packs > 0) last = (packs - 1) / stride * stride;
        load(batch, last);
        for_each_edge([&](int i) { load(at_edge[i], edge[i]); });
        state = R::saved_state(g.layout.buffers, a, at);
      } else {
        const auto header = R::fetch(g.layout, a, at);
        load(batch, 0);
        for_each_edge([&](int i) { load(at_edge[i], edge[i]); });
        // Without this barrier, the compiler may wait for the label before it has issued the loads
        // above.
        if constexpr (C::kLoadsFirst) wave_barrier();
        auto row = R::resolve(g.layout, a, header, at);
        const auto sum_the_rest = [&](const auto& op, auto sums) {
          UNROLL for (int i = 0; i < C::kDepth; ++i) {
            if (has(last, i)) add(op, sums, row, batch.packs + i, column_of(last, i));
          }
          for_each_edge([&](int i) { add(op, sums, row, at_edge + i, edge[i]); });
          return team_reduce(sums, lanes, R::merger(op));
        };
        if constexpr (C::kBothSweeps) {
          const auto op = R::first_op(a);
          R::set_prior(op, sum_the_rest(op, typename C::FirstOp::Sums{}), row);
        }
        typename R::Sums sums;
        if constexpr (C::kLong) {
          const Walk before(g, a, greater(stashed.task, Index(0)), true);
          for (; last + stride < packs; last += stride) {
            Batch next;
            load(next, last + stride);
            if constexpr (C::kPrefetches) prefetch_batch(last + 2 * stride);
            if (C::kStashes && last < Index(g.stashed_packs)) {
              if (stashed.task >= 0) before.write_stashed(stashed.state, last);
              UNROLL for (int i = 0; i < C::kDepth; ++i) stash<true>(batch.packs[i], last, i);
            }
            add(sums, row, batch, last);
            batch = next;
          }
          if (C::kStashes && stashed.task >= 0) before.store_label(stashed.state);
        }
        if (C::kPrefetches && next_task < count_tasks(g)) {
          Walk(g, a, next_task, true).prefetch_start();
        }
        sums = sum_the_rest(a.op, sums);
        if constexpr (C::kCluster > 1) {
          sums = cluster_reduce<C::kCluster>(sums, R::merger(a.op));
          reports &= part == 0;
        }
        if constexpr (C::kPhase == kAccumulate) {
          if (reports) R::saved_sums(g.layout, a, at, part) = sums;
        } else {
          typename R::Tally tally;
          state = R::conclude(g.layout, a, scales, at, header, row, sums, reports, tally);
          tally.add_to(totals);
          // In place, no lane may overwrite the label's score before all have read it.
          if constexpr (C::kDifferentiates && R::kHasLabels) wave_barrier();
        }
      }
      if constexpr (C::kDifferentiates) {
        if (R::is_void(state)) {
          fill(state);
        } else {
          for_each_edge([&](int i) { write(state, at_edge[i], edge[i]); });
          write_back_from(last, state, batch);
          if constexpr (!C::kStashes) store_label(state);
        }
      }
      return state;
    }

    DEVICE void prefetch_batch(Index first) const {
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        static_for<C::kInputs>([&](auto k) {
          if (has(first, i)) prefetch(find<kInput<decltype(k)::kValue>>(column_of(first, i)));
        });
      }
    }

    // Starts to fetch this row's label and first two batches. It is called for a block's next row,
    // as memory would otherwise idle while the block merges the sums of its current one.
    DEVICE void prefetch_start() const {
      if constexpr (R::kHasLabels) prefetch(a.address[kLabels] + at[kLabels]);
      prefetch_batch(0);
      prefetch_batch(stride);
    }

    DEVICE void fill(const typename R::State& state) const {
      for_each_edge([&](int i) { R::template fill<1>(state, writer(edge[i])); });
      NO_UNROLL for (Index first = 0; has(first, 0); first += lanes) {
        R::template fill<C::kWidth>(state, writer(column_of(first, 0)));
      }
    }

    DEVICE void write_back_from(Index first, const typename R::State& state, Batch& batch) const {
      const Index end = C::kStashes ? Index(g.stashed_packs) : 0;
      Batch next;
      if (C::kLong && first > end) load<true>(next, first - stride);
      write_batch<false>(state, batch, first);
      while (C::kLong && first > end) {
        batch = next;
        first -= stride;
        if (first > end) load<true>(next, first - stride);
        write_batch<true>(state, batch, first);
      }
    }

    DEVICE void write_stashed(const typename R::State& state, Index first) const {
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        Packs<C, C::kWidth> in;
        stash<false>(in, first, i);
        load_slot<kClassWeight>(in, column_of(first, i));
        write(state, in, column_of(first, i));
      }
    }

    // With kLabelApart, the label's column has been written like any other. The lane that wrote
    // that column now overwrites it with the label's own results.
    DEVICE void store_label(const typename R::State& state) const {
      if constexpr (C::kLabelApart) {
        using Count = Unsigned<sizeof(Index)>;
        const Count pack = Count(state.label - body) / C::kWidth;
        bool is_own = pack < Count(packs) && Index(pack & (lanes - 1)) == lane;
        UNROLL for (const Index column : edge) is_own |= column == state.label;
        if (is_own) R::store_label(state, writer(state.label));
      }
    }

    template <class Body>
    DEVICE void for_each_edge(const Body& body) const {
      UNROLL for (int i = 0; i < C::kEdges; ++i) {
        if (edge[i] >= 0) body(i);
      }
    }

    DEVICE bool has(Index first, int i) const { return first + i * lanes + lane < packs; }

    DEVICE Index column_of(Index first, int i) const {
      return body + (first + i * lanes + lane) * C::kWidth;
    }

    template <int kSlot>
    DEVICE char* find(Index column) const {
      return a.address[kSlot] + at[kSlot] + column * Array<kSlot>::distance(g.layout.step[kSlot]);
    }

    template <int kSlot, int N>
    DEVICE void load_slot(Packs<C, N>& in, Index column) const {
      in.template of<kSlot>() =
          Array<kSlot>::template load<N>(find<kSlot>(column), g.layout.step[kSlot]);
    }

    template <int N>
    DEVICE void load(Packs<C, N>& in, Index column) const {
      static_for<C::kInputs>([&](auto k) { load_slot<kInput<decltype(k)::kValue>>(in, column); });
      load_slot<kClassWeight>(in, column);
    }

    // All batches but a row's last are whole: every lane has all its packs.
    template <bool kIsWhole = false>
    DEVICE void load(Batch& batch, Index first) const {
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (kIsWhole || has(first, i)) load(batch.packs[i], column_of(first, i));
      }
    }

    // Puts a pack of each input into shared memory, or takes it back. A thread takes back only its
    // own packs, so no barrier is needed.
    template <bool kPuts>
    DEVICE void stash(Packs<C, C::kWidth>& in, Index first, int i) const {
      char* shared = dynamic_shared();
      static_for<C::kInputs>([&](auto k) {
        constexpr int kSlot = kInput<decltype(k)::kValue>, N = C::kWidth;
        using Dense = Pack<typename Array<kSlot>::Type, N>;
        Dense& cell = as<Dense>(shared)[int(first + i * lanes + lane)];
        if constexpr (kPuts) {
          cell = repack<Dense, N>(in.template of<kSlot>());
        } else {
          in.template of<kSlot>() =
              repack<typename Array<kSlot>::template Loaded<N>, N>(Dense(cell));
        }
        shared += int(g.stashed_packs) * sizeof(Dense);
      });
    }

    // Whether the label lies outside the N columns from `column` on, which can then skip the test
    // for it. Only long rows gain by this branch, since the wave that holds the label runs both
    // sides.
    template <int N>
    DEVICE static bool is_plain(Index label, Index column) {
      return C::kLabelIsRare && Unsigned<sizeof(Index)>(label - column) >= N;
    }

    template <bool kIsPlain, int N>
    DEVICE void unpack(const Packs<C, N>& in, Index column, Index label,
                       typename R::Column* columns) const {
      const int labelled = kIsPlain ? N : int(lesser<Unsigned<sizeof(Index)>>(label - column, N));
      const auto& weights = in.template of<kClassWeight>();
      UNROLL for (int i = 0; i < N; ++i) {
        columns[i] = R::column(g.layout, in, i, column + i, widen<Real>(weights.get(i)));
        columns[i].is_label = R::kHasLabels && labelled == i;
      }
    }

    // Adds kCount packs of N elements. A functor has a cost for each call, so it gets them at once.
    template <int kCount = 1, bool kIsPlain = false, class Op, int N>
    DEVICE void add(const Op& op, typename Op::Sums& sums, const typename R::Row& row,
                    const Packs<C, N>* in, Index column) const {
      typename R::Column columns[kCount * N];
      UNROLL for (int i = 0; i < kCount; ++i) {
        unpack<kIsPlain>(in[i], column + i * lanes * N, row.label, columns + i * N);
      }
      op.add(sums, row.sample, columns);
    }

    DEVICE void add(typename R::Sums& sums, const typename R::Row& row, const Batch& batch,
                    Index first) const {
      constexpr int kCount = lesser(C::kDepth, 16 / C::kWidth);
      UNROLL for (int i = 0; i < C::kDepth; i += kCount) {
        bool are_plain = true;
        UNROLL for (int j = i; j < i + kCount; ++j) {
          are_plain &= is_plain<C::kWidth>(row.label, column_of(first, j));
        }
        if (are_plain) {
          add<kCount, true>(a.op, sums, row, batch.packs + i, column_of(first, i));
        } else {
          add<kCount>(a.op, sums, row, batch.packs + i, column_of(first, i));
        }
      }
    }

    DEVICE auto writer(Index column) const {
      return [this, column](auto slot, const auto& results) {
        constexpr int kSlot = decltype(slot)::kValue;
        Array<kSlot>::store(find<kSlot>(column), g.layout.step[kSlot],
                            narrow<typename Array<kSlot>::Type>(results));
      };
    }

    template <int N>
    DEVICE void write(const typename R::State& state, const Packs<C, N>& in, Index column) const {
      typename R::Column columns[N];
      unpack<C::kLabelApart>(in, column, state.label, columns);
      R::differentiate(a, state, columns, writer(column));
    }

    template <bool kIsWhole>
    DEVICE void write_batch(const typename R::State& state, const Batch& batch, Index first) const {
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (kIsWhole || has(first, i)) write(state, batch.packs[i], column_of(first, i));
      }
    }
  };
};

}  // namespace cupyloss
