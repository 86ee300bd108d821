// A row loss whose class axis is slow in memory, and too long for a tile to hold. A pack holds
// one column of kWidth neighbouring rows. A block takes blockDim.x such strands of rows, and
// blockDim.y threads share the columns of each, kDepth at a time.
//
// For the gradient, a thread's first batches wait in shared memory and its last in registers. Any
// in between are read again, last first.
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
    Place row_stride, shared_step;  // The second leads from a thread's column to its next.
    i64 stashed;                    // Of a thread's columns, a whole number of batches.
    i64 states_start, stash_start;  // In shared memory, which begins with each wave's sums.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.layout.buffers, a);
    const Index bands = (Index(g.strands.size) + blockDim.x - 1) / blockDim.x;
    const Index tasks = bands * Index(C::kPhase == kWhole ? 1 : g.layout.parts.value);
    Totals totals;
    for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
      Band(g, a, bands, C::kPhase == kDifferentiate ? tasks - 1 - task : task).run(scales, totals);
    }
    R::template end<C::kPhase>(totals, g.layout.buffers, a);
  }

 private:
  static constexpr int kRows = C::kWidth, kDepth = C::kDepth;
  static constexpr bool kWrites = C::kDifferentiates;
  static_assert(sizeof(Sums) <= C::kSumsBytes);

  template <int kSlot>
  using Array = typename L::template Array<kSlot>;

  struct Batch {
    Packs<C, kRows> packs[kDepth];
  };

  // A thread's way through its columns of one strand, or of one part of it.
  struct Band {
    const Geometry& g;
    const Arguments& a;
    const Index sharers = blockDim.y;  // A power of two.
    Index first_strand, part = 0;
    Place at;
    Index begin = threadIdx.y, count;  // This thread's first column, and how many.

    DEVICE Band(const Geometry& g, const Arguments& a, Index bands, Index task) : g(g), a(a) {
      Index end = Index(g.layout.columns);
      if constexpr (C::kPhase != kWhole) {
        // Neighbouring bands share cache lines, so they run together.
        part = task / bands;
        task -= part * bands;
        begin += part * Index(g.layout.part_columns);
        end = lesser(end, (part + 1) * Index(g.layout.part_columns));
      }
      first_strand = task * blockDim.x;
      at = g.strands.locate(exists(threadIdx.x) ? first_strand + Index(threadIdx.x) : first_strand);
      UNROLL for (int slot = kFirstInput; slot < L::kSlots; ++slot) at.bytes[slot] = keep(at[slot]);
      count = exists(threadIdx.x) ? (end - begin + sharers - 1) >> count_lanes(sharers - 1) : 0;
    }

    DEVICE void run(const typename L::Scales& scales, Totals& totals) const {
      Batch batch = {};
      Index last = 0;
      State states[kRows] = {};
      if constexpr (C::kPhase == kDifferentiate) {
        if (count > 0) last = (count - 1) / kDepth * kDepth;
        load(batch, last);
        UNROLL for (int r = 0; r < kRows; ++r) states[r] =
            R::saved_state(g.layout.buffers, a, row(at, r));
      } else {
        typename R::Header headers[kRows];
        typename R::Row rows[kRows];
        Sums sums[kRows];
        UNROLL for (int r = 0; r < kRows; ++r) headers[r] = R::fetch(a, row(at, r));
        load(batch, 0);
        UNROLL for (int r = 0; r < kRows; ++r) rows[r] =
            R::resolve(g.layout, a, headers[r], row(at, r));
        NO_UNROLL for (; last + kDepth < count; last += kDepth) {
          Batch next = {};
          load(next, last + kDepth);
          if (kWrites && last < Index(g.stashed)) stash<true>(batch, last);
          add<kDepth>(sums, rows, batch.packs, last);
          batch = next;
        }
        UNROLL for (int i = 0; i < kDepth; ++i) {
          if (last + i < count) add<1>(sums, rows, batch.packs + i, last + i);
        }
        conclude(scales, sums, states, totals);
      }
      if constexpr (kWrites) write_back_from(last, states, batch);
    }

    // One thread for each row merges the waves' sums, and hands the row's state to the others.
    DEVICE void conclude(const typename L::Scales& scales, const Sums (&sums)[kRows],
                         State (&states)[kRows], Totals& totals) const {
      const int thread = thread_in_block(), lanes = blockDim.x, height = lanes * kRows;
      Sums* const of_wave = as<Sums>(dynamic_shared());
      State* const of_row = as<State>(dynamic_shared() + g.states_start);
      UNROLL for (int r = 0; r < kRows; ++r) {
        Sums merged = sums[r];
        NO_UNROLL for (int mask = lanes; mask < kWave; mask *= 2) {
          merged = a.op.merge(merged, exchange(merged, mask));
        }
        if (thread % kWave < lanes)
          of_wave[thread / kWave * height + r * lanes + threadIdx.x] = merged;
      }
      __syncthreads();
      if (const int r = threadIdx.y; r < kRows && exists(threadIdx.x)) {
        const Place own = row(at, r);
        const auto header = R::fetch(a, own);
        Sums merged = of_wave[thread];
        NO_UNROLL for (int wave = 1; wave < block_threads() / kWave; ++wave) {
          merged = a.op.merge(merged, of_wave[wave * height + thread]);
        }
        if constexpr (C::kPhase == kAccumulate) {
          R::saved_sums(g.layout, a, own, part) = merged;
        } else {
          typename R::Tally tally;
          const auto resolved = R::resolve(g.layout, a, header, own);
          const State state =
              R::conclude(g.layout, a, scales, own, header, resolved, merged, true, tally);
          if constexpr (kWrites) of_row[thread] = state;
          tally.add_to(totals);
        }
      }
      __syncthreads();
      UNROLL for (int r = 0; r < kRows; ++r) {
        if (kWrites && count > 0) states[r] = of_row[r * lanes + threadIdx.x];
      }
    }

    DEVICE void write_back_from(Index first, const State (&states)[kRows], Batch& batch) const {
      NO_UNROLL for (;; first -= kDepth) {
        Batch next = {};
        if (first > Index(g.stashed)) {
          load(next, first - kDepth);
        } else if (first > 0) {
          stash<false>(next, first - kDepth);
        }
        write(states, batch, first);
        if (first == 0) return;
        batch = next;
      }
    }

    DEVICE bool exists(int strand) const { return first_strand + strand < Index(g.strands.size); }
    DEVICE Place row(const Place& strand, int r) const { return strand.advanced(r, g.row_stride); }
    DEVICE Index column_of(Index own) const { return begin + own * sharers; }

    // Calls `visit(i, address)` for those columns of a batch that the thread has.
    template <int kSlot, class Visit>
    DEVICE void for_each_column(Index first, const Visit& visit) const {
      char* address = a.address[kSlot] + at.advanced(column_of(first), g.layout.step)[kSlot];
      const Index left = keep(count - first);
      UNROLL for (int i = 0; i < kDepth; ++i, address += g.shared_step[kSlot]) {
        address = keep(address);
        if (i < left) visit(i, address);
      }
    }

    // Which of this thread's columns is the label's, or else a negative number.
    DEVICE Index own_number(Index label) const {
      return (label - begin) & (sharers - 1) ? -1 : (label - begin) >> count_lanes(sharers - 1);
    }

    DEVICE void load(Batch& batch, Index first) const {
      static_for<C::kInputs>([&](auto k) {
        constexpr int kSlot = kInput<decltype(k)::kValue>;
        for_each_column<kSlot>(first, [&](int i, const char* from) {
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
    DEVICE void unpack(const Packs<C, kRows>* in, int r, Index first, Index label,
                       typename R::Column (&columns)[N]) const {
      const Index labelled = keep(own_number(label) - first);
      UNROLL for (int i = 0; i < N; ++i) {
        static_for<C::kInputs>([&](auto k) {
          columns[i].x[decltype(k)::kValue] =
              widen<Real>(in[i].template of<kInput<decltype(k)::kValue>>().get(r));
        });
        const Index column = first + i < count ? column_of(first + i) : 0;
        columns[i].class_weight =
            a.template get<kClassWeight>(column * g.layout.step[kClassWeight]);
        columns[i].per_class = Real(g.layout.per_class);
        columns[i].is_label = labelled == i;
      }
    }

    template <int N>
    DEVICE void add(Sums (&sums)[kRows], const typename R::Row (&rows)[kRows],
                    const Packs<C, kRows>* in, Index first) const {
      UNROLL for (int r = 0; r < kRows; ++r) {
        typename R::Column columns[N];
        unpack(in, r, first, rows[r].label, columns);
        a.op.add(sums[r], rows[r].sample, columns);
      }
    }

    // Columns past the thread's last are worked out from whatever the batch holds, and dropped.
    DEVICE void write(const State (&states)[kRows], const Batch& batch, Index first) const {
      Real results[L::kSlots][kDepth][kRows];
      UNROLL for (int r = 0; r < kRows; ++r) {
        typename R::Column columns[kDepth];
        unpack(batch.packs, r, first, states[r].label, columns);
        const auto collect = [&](auto slot, const Real(&of_row)[kDepth]) {
          UNROLL for (int i = 0; i < kDepth; ++i) results[decltype(slot)::kValue][i][r] = of_row[i];
        };
        if (R::is_void(states[r])) {
          R::template fill<kDepth>(states[r], collect);
        } else {
          R::differentiate(a, states[r], columns, collect);
        }
      }
      static_for<L::kOutputs>([&](auto k) {
        constexpr int kSlot = L::template kOutput<decltype(k)::kValue>;
        if constexpr (Array<kSlot>::kPresent) {
          for_each_column<kSlot>(first, [&](int i, char* to) {
            Array<kSlot>::store(to, g.row_stride[kSlot],
                                narrow<typename Array<kSlot>::Type>(results[kSlot][i]));
          });
        }
      });
    }
  };
};

}  // namespace cupyloss
