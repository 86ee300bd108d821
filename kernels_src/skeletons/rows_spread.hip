// Writes the gradient of a row loss whose class axis is slow in memory, from its rows' states.
//
// The rows that lie side by side form a slab, whose elements are taken in packs, one column after
// another. A lap is the packs of a power of two of columns, after which they fall on the same rows
// again. A thread takes one pack of several laps, so it needs the states of only kWidth rows, and
// its packs are aligned however many rows there are.
#pragma once

#include "skeletons/rows.hip"

namespace cupyloss {

template <class C>
struct RowsSpread {
  using L = Loss<C>;
  using R = Rows<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = typename R::Place;

  struct Geometry {
    typename R::Layout layout;
    Space<3, 2> tasks;  // Its offsets are the numbers of a thread's first pack, and of its slab.
    Space<C::kRank, L::kSlots> slabs;
    Divisor slab_rows, lap_packs;
    Place row_stride, lap_step;
    i64 column_bits, thread_laps;  // Of a lap's columns, and the most that a thread takes.
    i64 alignment;                 // In elements, a power of two: where a slab's packs begin.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Index tasks = Index(g.tasks.size), step = gridDim.x * Index(blockDim.x);
    // What was read last is the likeliest to be in the cache.
    const Index first = (gridDim.x - 1 - blockIdx.x) * Index(blockDim.x) + threadIdx.x;
    NO_UNROLL for (Index task = first; task < tasks; task += step) {
      const auto numbers = g.tasks.locate(task);
      take(g, a, g.slabs.locate(Index(numbers[1])), Index(numbers[0]));
    }
  }

 private:
  static constexpr bool kPeels = C::kAlignedSlot >= 0;

  template <int kSlot>
  using Array = typename L::template Array<kSlot>;

  DEVICE static void take(const Geometry& g, const Arguments& a, const Place& slab, Index pack) {
    const Index size = Index(g.slab_rows.value * g.layout.columns);
    Index head = 0;
    if constexpr (kPeels) {
      const char* const start = a.address[C::kAlignedSlot] + slab[C::kAlignedSlot];
      head = elements_to_boundary<Array<C::kAlignedSlot>>(start, u32(g.alignment));
    }
    const Index packs = Unsigned<sizeof(Index)>(size - head) / C::kWidth;
    if (pack >= packs) return;
    // The first threads of a slab also take an element each from before and after its packs.
    if (const Index edge = pack < head ? pack : pack + packs * C::kWidth; kPeels && edge < size) {
      Strand<1, 1>(g, a, slab, edge).write(1);
    }
    const Index laps = lesser(g.lap_packs.quotient(packs - 1 - pack) + 1, Index(g.thread_laps));
    Strand<C::kWidth, C::kDepth>(g, a, slab, head + pack * C::kWidth).write(laps);
  }

  // The same N elements of one lap after another, kDepth laps at a time.
  template <int N, int kDepth>
  struct Strand {
    const Geometry& g;
    const Arguments& a;
    Place at[N];      // Of each element in the first lap.
    Index column[N];  // Likewise.
    typename R::State states[N];

    DEVICE Strand(const Geometry& g, const Arguments& a, const Place& slab, Index position)
        : g(g), a(a) {
      UNROLL for (int i = 0; i < N; ++i) {
        column[i] = g.slab_rows.quotient(position + i);
        const Place row = slab.advanced(g.slab_rows.remainder(position + i), g.row_stride);
        at[i] = row.advanced(column[i], g.layout.step);
        states[i] = R::for_marks(R::saved_state(g.layout, a, row));
      }
    }

    DEVICE void write(Index laps) const {
      Packs<C, N> batch[kDepth] = {};
      const auto load_batch = [&](Index first) {
        static_for<C::kInputs>(
            [&](auto k) { load<kInput<decltype(k)::kValue>>(batch, first, laps); });
      };
      // Inside the loop, these loads would wait for those of the states.
      load_batch(0);
      NO_UNROLL for (Index first = 0;;) {
        write(batch, first, laps);
        first += kDepth;
        if (first >= laps) break;
        load_batch(first);
      }
    }

   private:
    // A pack may straddle two columns, so an operand that is not dense has no single step.
    template <int kSlot>
    static constexpr bool kIsScattered = Array<kSlot>::kAccess >= kStrided;

    // Calls `visit(j, address)` with the pack's address in those laps of a batch that there are.
    template <int kSlot, class Visit>
    DEVICE void for_each_lap(Index first, Index laps, const Visit& visit) const {
      char* const start = a.address[kSlot] + at[0].advanced(first, g.lap_step)[kSlot];
      for_each_place<kDepth>(start, g.lap_step[kSlot], keep(laps - first), visit);
    }

    template <int kSlot>
    DEVICE void load(Packs<C, N> (&batch)[kDepth], Index first, Index laps) const {
      for_each_lap<kSlot>(first, laps, [&](int j, const char* from) {
        auto& pack = batch[j].template of<kSlot>();
        if constexpr (kIsScattered<kSlot>) {
          UNROLL for (int i = 0; i < N; ++i) {
            pack.set(i, Array<kSlot>::read(from + (at[i][kSlot] - at[0][kSlot])));
          }
        } else {
          pack = Array<kSlot>::template load<N>(from, 0);
        }
      });
    }

    template <int kSlot>
    DEVICE void store(char* to, const Real (&results)[N]) const {
      const auto pack = narrow<typename Array<kSlot>::Type>(results);
      if constexpr (kIsScattered<kSlot>) {
        UNROLL for (int i = 0; i < N; ++i) {
          Array<kSlot>::write(to + (at[i][kSlot] - at[0][kSlot]), pack.get(i));
        }
      } else {
        Array<kSlot>::store(to, 0, pack);
      }
    }

    // Laps past the last are worked out from whatever the batch holds, and dropped.
    DEVICE void write(const Packs<C, N> (&batch)[kDepth], Index first, Index laps) const {
      const int bits = int(g.column_bits);
      // Where classes are weighed, a pack reaches into two columns at most.
      Real weights[kDepth][2];
      UNROLL for (int j = 0; j < kDepth; ++j) {
        const Index ahead = lesser(first + j, laps - 1) << bits;
        weights[j][0] = R::class_weight(g.layout, a, column[0] + ahead);
        weights[j][1] = R::class_weight(g.layout, a, column[N - 1] + ahead);
      }
      Real results[L::kSlots][kDepth][N];
      UNROLL for (int i = 0; i < N; ++i) {
        const Index ahead = states[i].label - column[i];
        const Index lap = ahead & ((1 << bits) - 1) ? -1 : ahead >> bits;
        const u32 marks = R::marks(lap - first, R::is_void(states[i]));
        typename R::Column columns[kDepth];
        UNROLL for (int j = 0; j < kDepth; ++j) {
          const Real weight = column[i] == column[0] ? weights[j][0] : weights[j][1];
          columns[j] = R::entry(g.layout, batch[j], i, weight);
          columns[j].is_label = marks >> j & 1;
        }
        R::differentiate(a, states[i], columns, [&](auto slot, const Real(&of_row)[kDepth]) {
          UNROLL for (int j = 0; j < kDepth; ++j) results[decltype(slot)::kValue][j][i] = of_row[j];
        });
      }
      static_for<L::kOutputs>([&](auto k) {
        constexpr int kSlot = L::template kOutput<decltype(k)::kValue>;
        if constexpr (Array<kSlot>::kPresent) {
          for_each_lap<kSlot>(first, laps,
                              [&](int j, char* to) { store<kSlot>(to, results[kSlot][j]); });
        }
      });
    }
  };
};

}  // namespace cupyloss
