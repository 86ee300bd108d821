// A row loss whose class axis is slow in memory, and too long for a tile to hold. A pack holds
// one column of kWidth neighbouring rows. A block takes blockDim.x such strands of rows, and
// blockDim.y threads share the columns of each, kDepth at a time. The parts of a split row take
// turns as those threads do.
//
// Columns that are not all aligned alike can be read with kShifts. Those of any one thread are, so
// it shifts its strand back to where their packs begin. A block's last strand makes up for that,
// and is the next block's first. Packs then reach into the columns on either side, so a row's first
// and last column are read apart.
//
// For the gradient, a thread's first batches wait in shared memory and its last in registers. Any
// in between are read again, last first. So that there are few of those, the kCluster blocks of a
// cluster may take a part each, and merge their sums. With kWritesAtOnce no batch has to wait.
#pragma once

#include "skeletons/rows.hip"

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
    Space<C::kRank, L::kSlots> strands;
    Divisor bands, pitch;           // The second counts from a thread's column to its next.
    Place row_stride, shared_step;  // The second leads there.
    i64 slab_rows;                  // Those of the first axis of strands.
    i64 stashed;                    // Of a thread's columns, a whole number of batches.
    i64 states_start, stash_start;  // In shared memory, which begins with the sums to be merged.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.layout.buffers, a);
    const Index tasks =
        Index(g.bands.value * (C::kPhase == kWhole ? C::kCluster : g.layout.parts.value));
    Totals totals;
    for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
      Band(g, a, task).run(scales, totals);
    }
    R::end(totals, g.layout.buffers, a);
  }

 private:
  static constexpr int kRows = C::kWidth, kDepth = C::kDepth;
  // Threads this many columns apart have the same shift.
  static constexpr int kPeriod = C::kShifts ? kRows : 1;
  static constexpr bool kWritesBack = C::kDifferentiates && !C::kWritesAtOnce;
  static_assert(sizeof(Sums) <= C::kSumsBytes && sizeof(State) <= C::kStateBytes);
  static_assert(!(C::kShifts && C::kDifferentiates));

  template <int kSlot>
  using Array = typename L::template Array<kSlot>;

  struct Batch {
    Packs<C, kRows> packs[kDepth];
  };

  // What the thread that concludes a row reads of it.
  struct Ending {
    typename R::Header header;
    typename R::Row row;
    Packs<C, 1> outer[2];  // With kShifts, its first and last column.
  };

  // A thread's way through its columns of one strand, or of one part of it.
  struct Band {
    const Geometry& g;
    const Arguments& a;
    const int lanes = blockDim.x;
    Index part = 0, first_row = 0;  // The second is the strand's, within its slab.
    bool exists;
    Place at;
    int shift = 0;
    Index begin, count;  // This thread's first column, and how many.

    DEVICE Band(const Geometry& g, const Arguments& a, Index task) : g(g), a(a) {
      if constexpr (C::kPhase != kWhole) {
        // Neighbouring bands share cache lines, so they run together.
        part = g.bands.quotient(task);
        task = g.bands.remainder(task);
      } else if constexpr (C::kCluster > 1) {
        part = blockIdx.x % C::kCluster;
        task = Unsigned<sizeof(Index)>(task) / C::kCluster;
      }
      Index strand = task * (lanes - C::kShifts) + threadIdx.x;
      exists = strand < Index(g.strands.size);
      if (!exists) strand = 0;
      at = g.strands.locate(strand);
      UNROLL for (int slot = kFirstInput; slot < L::kSlots; ++slot) at.bytes[slot] = keep(at[slot]);
      begin = part * blockDim.y + threadIdx.y + C::kShifts;
      const Index left = Index(g.layout.columns) - C::kShifts - begin;
      count = exists && left > 0 ? g.pitch.quotient(left - 1) + 1 : 0;
      if constexpr (C::kShifts) {
        first_row = g.strands.length[0].remainder(strand) * kRows;
        const char* const first = find<kFirstInput>(at, begin);
        shift = skew(first) / Array<kFirstInput>::kBytes % kRows;
        if (first_row - shift >= Index(g.slab_rows)) count = 0;
      }
    }

    DEVICE void run(const typename L::Scales& scales, Totals& totals) const {
      typename R::Header headers[kRows];
      typename R::Row rows[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) headers[r] = R::fetch(a, row(r - shift));
      Batch batch = {};
      load(batch, 0);
      prefetch_batch(kDepth);
      State early[kRows];
      UNROLL for (int r = 0; r < kRows; ++r) {
        rows[r] = R::resolve(g.layout, a, headers[r], row(r - shift));
        if constexpr (C::kWritesAtOnce) {
          early[r] = renumbered(R::provisional(a, scales, headers[r], rows[r]));
        }
        rows[r].label = own_number(rows[r].label);
      }
      Sums sums[kRows];
      Index last = 0;
      // The gradient begins with the last batch, so that one must stay even if it is whole.
      NO_UNROLL for (; last + kDepth < count + !kWritesBack; last += kDepth) {
        if (kWritesBack && last < Index(g.stashed)) stash<true>(batch, last);
        prefetch_batch(last + 2 * kDepth);
        if constexpr (C::kWritesAtOnce) {
          const Batch whole = batch;
          load(batch, last + kDepth);
          add<kDepth>(sums, rows, whole.packs, last);
          has_marks(early, last) ? write<false>(early, whole, last)
                                 : write<true>(early, whole, last);
        } else {
          add<kDepth>(sums, rows, batch.packs, last);
          load(batch, last + kDepth);
        }
      }
      if (C::kWritesAtOnce && last < count) write<false>(early, batch, last);
      UNROLL for (int i = 0; i < kDepth - !kWritesBack; ++i) {
        if (last + i < count) add<1>(sums, rows, batch.packs + i, last + i);
      }
      // Its loads overlap with the wait for the other threads.
      const Ending ending = is_concluding() ? fetch_ending() : Ending{};
      hand_in(sums);
      __syncthreads();
      if constexpr (C::kCluster > 1) {
        if (is_concluding()) handed_in(0, threadIdx.x, threadIdx.y) = of_block();
        Cluster<C::kCluster>::barrier();
        if (is_concluding()) conclude(scales, ending, of_cluster(), totals);
        // Besides showing the states, it keeps each block's sums until all have read them.
        Cluster<C::kCluster>::barrier();
      } else {
        if (is_concluding()) conclude(scales, ending, of_block(), totals);
        __syncthreads();
      }
      if constexpr (kWritesBack) write_back_from(last, batch);
    }

    // A stash leaves room for few threads, and one input gives them too little to have in flight.
    // Neighbouring lanes share a cache line, so each asks for another column.
    DEVICE void prefetch_batch(Index first) const {
      const Index own = first + threadIdx.x % kDepth;
      if (kWritesBack && C::kInputs == 1 && own < count) {
        prefetch(find<kFirstInput>(at, column_of(own)));
      }
    }

    // Whether the strand has a row r. A shift takes r below 0.
    DEVICE bool has_row(int r) const {
      return !C::kShifts || Unsigned<sizeof(Index)>(first_row + r) < u64(g.slab_rows);
    }

    // In place of a row that there is not, it gives the first of the slab.
    DEVICE Place row(int r) const {
      const i64 down = has_row(r) ? r : -first_row;
      return at.advanced(down, g.row_stride);
    }

    // Threads of one wave and one shift form a set, which hands in its sums merged.
    DEVICE int sets_in_wave() const { return lesser(kPeriod, kWave >> count_lanes(lanes - 1)); }

    DEVICE Sums& handed_in(int set, int lane, int r) const {
      return as<Sums>(dynamic_shared())[(set * kRows + r) * lanes + lane];
    }

    DEVICE State& state_of(int r) const {
      return as<State>(dynamic_shared() + g.states_start)[r * lanes + threadIdx.x];
    }

    DEVICE void hand_in(const Sums (&sums)[kRows]) const {
      const int thread = thread_in_block(), sets = sets_in_wave();
      const int set = thread / kWave * sets + (threadIdx.y & (sets - 1));
      UNROLL for (int r = 0; r < kRows; ++r) {
        Sums merged = sums[r];
        NO_UNROLL for (int mask = lanes * kPeriod; mask < kWave; mask *= 2) {
          merged = a.op.merge(merged, exchange(merged, mask));
        }
        const int own = threadIdx.x * kRows + r - shift;
        if (thread % kWave < lanes * kPeriod && own >= 0 && has_row(r - shift)) {
          handed_in(set, u32(own) / kRows, u32(own) % kRows) = merged;
        }
      }
    }

    // One thread for each row does.
    DEVICE bool is_concluding() const {
      const bool is_own = int(threadIdx.x) < lanes - C::kShifts && threadIdx.y < kRows;
      return is_own && exists && has_row(threadIdx.y);
    }

    DEVICE Index outer_column(int i) const { return i * Index(g.layout.columns - 1); }

    DEVICE Ending fetch_ending() const {
      const Place own = row(threadIdx.y);
      Ending ending{R::fetch(a, own)};
      UNROLL for (int i = 0; i < 2 && C::kShifts; ++i) {
        static_for<C::kInputs>([&](auto k) {
          constexpr int kSlot = kInput<decltype(k)::kValue>;
          ending.outer[i].template of<kSlot>() =
              Array<kSlot>::template load<1>(find<kSlot>(own, outer_column(i)), 0);
        });
      }
      ending.row = R::resolve(g.layout, a, ending.header, own);
      return ending;
    }

    DEVICE Sums of_block() const {
      Sums merged = handed_in(0, threadIdx.x, threadIdx.y);
      NO_UNROLL for (int set = 1; set < block_threads() / kWave * sets_in_wave(); ++set) {
        merged = a.op.merge(merged, handed_in(set, threadIdx.x, threadIdx.y));
      }
      return merged;
    }

    // In the same order in every block, so that all get the same bits.
    DEVICE Sums of_cluster() const {
      const Sums& own = handed_in(0, threadIdx.x, threadIdx.y);
      Sums merged = Cluster<C::kCluster>::in_block(0, own);
      UNROLL for (int rank = 1; rank < C::kCluster; ++rank) {
        merged = a.op.merge(merged, Sums(Cluster<C::kCluster>::in_block(rank, own)));
      }
      return merged;
    }

    DEVICE void conclude(const typename L::Scales& scales, const Ending& ending, Sums merged,
                         Totals& totals) const {
      const int r = threadIdx.y;
      const Place own = row(r);
      if (C::kShifts && part == 0) {
        typename R::Column columns[2];
        UNROLL for (int i = 0; i < 2; ++i) {
          const Real weight = R::class_weight(g.layout, a, outer_column(i));
          columns[i] = R::entry(g.layout, ending.outer[i], 0, weight);
          columns[i].is_label = outer_column(i) == ending.row.label;
        }
        a.op.add(merged, ending.row.sample, columns);
      }
      if constexpr (C::kPhase == kAccumulate) {
        R::saved_sums(g.layout, a, own, part) = merged;
      } else {
        typename R::Tally tally;
        const State state = R::conclude(g.layout, a, scales, own, ending.header, ending.row, merged,
                                        part == 0, tally);
        if constexpr (kWritesBack) state_of(r) = R::for_marks(state);
        if constexpr (C::kWritesAtOnce) R::complete(g.layout, a, own, state);
        tally.add_to(totals);
      }
    }

    DEVICE void write_back_from(Index first, Batch& batch) const {
      State states[kRows] = {};
      bool has_void = false;
      UNROLL for (int r = 0; r < kRows && count > 0; ++r) {
        states[r] = renumbered(state_of(r));
        has_void |= R::is_void(states[r]);
      }
      // Unless a row is void, stashed batches go without marks, and their labels are mended after.
      const Index plain = R::kHasLabels && !ballot(has_void) ? Index(g.stashed) : 0;
      if (count == 0) return;
      NO_UNROLL for (;; first -= kDepth) {
        Batch next = {};
        if (first > Index(g.stashed)) {
          load<true>(next, first - kDepth);
        } else if (first > plain) {
          stash<false>(next, first - kDepth);
        }
        write<false>(states, batch, first);
        if (first <= plain) break;
        batch = next;
      }
      NO_UNROLL for (Index stashed = 0; stashed < first; stashed += kDepth) {
        stash<false>(batch, stashed);
        write<true>(states, batch, stashed);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        if (first > 0 && states[r].label < first) {
          R::mend(states[r], a, row(r).advanced(column_of(states[r].label), g.layout.step));
        }
      }
    }

    // Makes the label count among this thread's columns. That of another lies past them.
    DEVICE State renumbered(State state) const {
      const Index own = own_number(state.label);
      if (!R::is_void(state)) state.label = own < 0 ? count : own;
      return state;
    }

    DEVICE static bool has_marks(const State (&states)[kRows], Index first) {
      u32 marks = 0;
      UNROLL for (const State& own : states) marks |= R::marks(own.label - first, R::is_void(own));
      return marks % (1 << kDepth);
    }

    DEVICE Index column_of(Index own) const { return begin + own * Index(g.pitch.value); }

    template <int kSlot>
    DEVICE char* find(const Place& row, Index column) const {
      return a.address[kSlot] + row.advanced(column, g.layout.step)[kSlot];
    }

    // Calls `visit(i, address)` for those columns of a batch that the thread has.
    template <int kSlot, bool kIsWhole, class Visit>
    DEVICE void for_each_column(Index first, const Visit& visit) const {
      char* const start = find<kSlot>(at.advanced(i64(-shift), g.row_stride), column_of(first));
      const Index left = kIsWhole ? kDepth : keep(count - first);
      for_each_place<kDepth>(start, g.shared_step[kSlot], left, visit);
    }

    // Which of this thread's columns is the label's, or else a negative number.
    DEVICE Index own_number(Index label) const {
      const Index ahead = label - begin;
      return ahead < 0 || g.pitch.remainder(ahead) ? -1 : g.pitch.quotient(ahead);
    }

    template <bool kIsWhole = false>
    DEVICE void load(Batch& batch, Index first) const {
      static_for<C::kInputs>([&](auto k) {
        constexpr int kSlot = kInput<decltype(k)::kValue>;
        for_each_column<kSlot, kIsWhole>(first, [&](int i, const char* from) {
          batch.packs[i].template of<kSlot>() =
              Array<kSlot>::template load<kRows>(from, g.row_stride[kSlot]);
        });
      });
    }

    template <bool kPuts>
    DEVICE void stash(Batch& batch, Index first) const {
      UNROLL for (int i = 0; i < kDepth; ++i) {
        R::template stash<kPuts>(batch.packs[i], dynamic_shared() + g.stash_start,
                                 int(g.stashed) * block_threads(),
                                 int(first + i) * block_threads() + thread_in_block());
      }
    }

    template <int N>
    DEVICE void unpack(const Packs<C, kRows>* in, int r, Index first,
                       typename R::Column (&columns)[N]) const {
      UNROLL for (int i = 0; i < N; ++i) {
        const Index column = first + i < count ? column_of(first + i) : 0;
        columns[i] = R::entry(g.layout, in[i], r, R::class_weight(g.layout, a, column));
      }
    }

    template <int N>
    DEVICE void add(Sums (&sums)[kRows], const typename R::Row (&rows)[kRows],
                    const Packs<C, kRows>* in, Index first) const {
      UNROLL for (int r = 0; r < kRows; ++r) {
        typename R::Column columns[N];
        unpack(in, r, first, columns);
        const Index labelled = keep(rows[r].label - first);
        UNROLL for (int i = 0; i < N; ++i) columns[i].is_label = labelled == i;
        a.op.add(sums[r], rows[r].sample, columns);
      }
    }

    // Columns past the thread's last are worked out from whatever the batch holds, and dropped.
    // A kIsPlain batch has none of those, and no marks.
    template <bool kIsPlain>
    DEVICE void write(const State (&states)[kRows], const Batch& batch, Index first) const {
      Real results[L::kSlots][kDepth][kRows];
      UNROLL for (int r = 0; r < kRows; ++r) {
        typename R::Column columns[kDepth];
        unpack(batch.packs, r, first, columns);
        const u32 marks = kIsPlain ? 0 : R::marks(states[r].label - first, R::is_void(states[r]));
        UNROLL for (int i = 0; i < kDepth; ++i) columns[i].is_label = marks >> i & 1;
        R::differentiate(a, states[r], columns, [&](auto slot, const Real(&of_row)[kDepth]) {
          UNROLL for (int i = 0; i < kDepth; ++i) results[decltype(slot)::kValue][i][r] = of_row[i];
        });
      }
      static_for<L::kOutputs>([&](auto k) {
        constexpr int kSlot = L::template kOutput<decltype(k)::kValue>;
        if constexpr (Array<kSlot>::kPresent) {
          for_each_column<kSlot, kIsPlain>(first, [&](int i, char* to) {
            Array<kSlot>::store(to, g.row_stride[kSlot],
                                narrow<typename Array<kSlot>::Type>(results[kSlot][i]));
          });
        }
      });
    }
  };
};

}  // namespace cupyloss
