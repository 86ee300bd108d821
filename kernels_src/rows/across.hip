// A row loss whose class axis is slow in memory, and too long for a tile to hold. A pack holds one
// column of kWidth neighbouring rows. A block takes blockDim.x packs side by side, and blockDim.y
// threads share their columns in turn, kDepth at a time. Where rows are split over blocks, the
// columns are dealt in turn to the threads of all those blocks.
//
// For the gradient, the columns are read again: from the cache, or by a launch of its own.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

template <class C>
struct RowsAcross {
  using L = Loss<C>;
  using R = Rows<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = typename R::Place;
  using Sums = typename R::Sums;
  using State = typename R::State;

  struct Geometry {
    typename R::Layout layout;
    Space<C::kRank, L::kSlots> packs;
    Divisor groups;  // Of blockDim.x packs each.
    Divisor pitch;   // From a thread's column to its next.
    Place row_stride, pitch_step;
    i64 states_start;  // In shared memory, which begins with the sums to be merged.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.layout.buffers, a);
    const Index tasks = Index(g.groups.value * g.layout.parts.value);
    Totals totals;
    for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
      // What was read last is the likeliest to be in the cache.
      Walk(g, a, C::kPhase == kDifferentiate ? tasks - 1 - task : task).run(scales, totals);
    }
    R::end(totals, g.layout.buffers, a);
  }

 private:
  static constexpr int kRows = C::kWidth, kDepth = C::kDepth;

  struct Batch {
    Packs<C, kRows> packs[kDepth];
  };

  // A thread's way through its columns of kRows rows, or of one part of them.
  struct Walk {
    const Geometry& g;
    const Arguments& a;
    const int lanes = blockDim.x;
    Index part;
    bool exists;
    Place at;
    Index begin, count;  // This thread's first column, and how many.

    // Neighbouring groups share cache lines, so they run together.
    DEVICE Walk(const Geometry& g, const Arguments& a, Index task)
        : g(g), a(a), part(C::kPhase == kWhole ? 0 : g.groups.quotient(task)) {
      const Index pack = (task - part * Index(g.groups.value)) * lanes + threadIdx.x;
      exists = pack < Index(g.packs.size);
      at = g.packs.locate(exists ? pack : 0);
      UNROLL for (int slot = kFirstInput; slot < kInput<C::kInputs>; ++slot) {
        at.bytes[slot] = keep(at[slot]);
      }
      begin = part * blockDim.y + threadIdx.y;
      const Index left = Index(g.layout.columns) - begin;
      count = exists && left > 0 ? g.pitch.quotient(left - 1) + 1 : 0;
    }

    DEVICE void run(const typename L::Scales& scales, Totals& totals) const {
      if constexpr (C::kPhase != kDifferentiate) {
        add_up();
        // The header is fetched before the barrier, so that its loads overlap with the wait.
        const Place own = row(is_concluding() ? threadIdx.y : 0);
        const auto header = R::fetch(g.layout, a, own);
        const auto resolved = R::resolve(g.layout, a, header, own);
        __syncthreads();
        if (is_concluding()) conclude(scales, own, header, resolved, totals);
        __syncthreads();
      }
      if constexpr (C::kDifferentiates) {
        if (count > 0) write_gradient();
      }
    }

    DEVICE Place row(int r) const { return at.advanced(r, g.row_stride); }

    DEVICE Sums& of_wave(int wave, int r) const {
      return as<Sums>(dynamic_shared())[(wave * kRows + r) * lanes + threadIdx.x];
    }

    DEVICE State& state_of(int r) const {
      return as<State>(dynamic_shared() + g.states_start)[r * lanes + threadIdx.x];
    }

    // Leaves each wave's sums in shared memory.
    DEVICE void add_up() const {
      typename R::Header headers[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) headers[r] = R::fetch(g.layout, a, row(r));
      Batch batch = {};
      load(batch, 0);
      typename R::Row rows[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) {
        rows[r] = R::resolve(g.layout, a, headers[r], row(r));
        rows[r].label = own_number(rows[r].label);
      }
      Sums sums[kRows];
      Index first = 0;
      NO_UNROLL for (; first + kDepth <= count; first += kDepth) {
        add<kDepth>(sums, rows, batch.packs, first);
        load(batch, first + kDepth);
      }
      UNROLL for (int i = 0; i < kDepth - 1; ++i) {
        if (first + i < count) add<1>(sums, rows, batch.packs + i, first + i);
      }
      const int thread = thread_in_block();
      UNROLL for (int r = 0; r < kRows; ++r) {
        NO_UNROLL for (int mask = lanes; mask < kWave; mask *= 2) {
          sums[r] = a.op.merge(sums[r], exchange(sums[r], mask));
        }
        if (thread % kWave < lanes) of_wave(thread / kWave, r) = sums[r];
      }
    }

    // Whether this thread merges the waves' sums for row threadIdx.y of its pack, and works out
    // that row's loss and state.
    DEVICE bool is_concluding() const { return exists && threadIdx.y < kRows; }

    DEVICE void conclude(const typename L::Scales& scales, const Place& own,
                         const typename R::Header& header, const typename R::Row& row,
                         Totals& totals) const {
      Sums sums = of_wave(0, threadIdx.y);
      NO_UNROLL for (int wave = 1; wave < block_threads() / kWave; ++wave) {
        sums = a.op.merge(sums, of_wave(wave, threadIdx.y));
      }
      if constexpr (C::kPhase == kAccumulate) {
        R::saved_sums(g.layout, a, own, part) = sums;
      } else {
        typename R::Tally tally;
        const State state = R::conclude(g.layout, a, scales, own, header, row, sums, true, tally);
        if constexpr (C::kDifferentiates) state_of(threadIdx.y) = state;
        tally.add_to(totals);
      }
    }

    // The last batch goes first, as the cache is likeliest to have it.
    DEVICE void write_gradient() const {
      Index first = (count - 1) / kDepth * kDepth;
      Batch batch = {};
      load(batch, first);
      State states[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) {
        states[r] = R::for_marks(C::kPhase == kWhole ? state_of(r)
                                                     : R::saved_state(g.layout.buffers, a, row(r)));
        // From here on, the label counts among this thread's columns.
        if (R::kHasLabels && !R::is_void(states[r])) states[r].label = own_number(states[r].label);
      }
      NO_UNROLL while (true) {
        write(states, batch, first);
        if (first == 0) break;
        load(batch, first -= kDepth);
      }
    }

    DEVICE Index column_of(Index own) const { return begin + own * Index(g.pitch.value); }

    // The label's number among this thread's columns. If another thread has the label's column, it
    // is `count`, which matches none of them.
    DEVICE Index own_number(Index label) const {
      const Index ahead = label - begin;
      return ahead < 0 || g.pitch.remainder(ahead) ? count : g.pitch.quotient(ahead);
    }

    // Of the thread's column number `first`.
    template <int kSlot>
    DEVICE char* start(Index first) const {
      return a.address[kSlot] + at.advanced(column_of(first), g.layout.step)[kSlot];
    }

    DEVICE void load(Batch& batch, Index first) const {
      R::load_across(
          batch.packs, [&](auto slot) { return start<decltype(slot)::kValue>(first); },
          g.pitch_step, g.row_stride, keep(count - first));
    }

    // Row r of pack i in a batch, whose pack number `labelled` holds that row's label.
    DEVICE typename R::Column column(const Packs<C, kRows>* in, int r, Index first, Index labelled,
                                     int i) const {
      const Index index = first + i < count ? column_of(first + i) : 0;
      auto own = R::column(g.layout, in[i], r, index, R::class_weight(g.layout, a, index));
      own.is_label = R::kHasLabels && labelled == i;
      return own;
    }

    template <int N>
    DEVICE void add(Sums (&sums)[kRows], const typename R::Row (&rows)[kRows],
                    const Packs<C, kRows>* in, Index first) const {
      UNROLL for (int r = 0; r < kRows; ++r) {
        typename R::Column columns[N];
        const Index labelled = keep(rows[r].label - first);
        UNROLL for (int i = 0; i < N; ++i) columns[i] = column(in, r, first, labelled, i);
        a.op.add(sums[r], rows[r].sample, columns);
      }
    }

    DEVICE void write(const State (&states)[kRows], const Batch& batch, Index first) const {
      R::write_across(
          a, states,
          [&](int r, int i) {
            return column(batch.packs, r, first, keep(states[r].label - first), i);
          },
          Constant<kDepth>{}, [&](auto slot) { return start<decltype(slot)::kValue>(first); },
          g.pitch_step, g.row_stride, keep(count - first));
    }
  };
};

}  // namespace cupyloss
