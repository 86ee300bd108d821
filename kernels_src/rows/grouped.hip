// A row loss whose rows come in groups that share some inputs, as many negatives share an anchor.
//
// A team of blockDim.x lanes holds those inputs in registers while it walks along a group, and sums
// their gradients there. So all is read once, and no state is kept. Neighbouring teams may share a
// group, and blocks may each take a part of one. Their sums then go to the workspace, for Fold.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

template <class C>
struct RowsGrouped {
  using L = Loss<C>;
  using R = Rows<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = typename R::Place;

  struct Geometry {
    typename R::Layout layout;
    Space<C::kRank, L::kSlots> tasks;  // The parts of a group, then the groups.
    Place row_stride;
    i64 rows, part_rows;
    Divisor sharers;  // The teams of a task.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.layout.buffers, a);
    const Index tasks = Index(g.tasks.size), together = g.sharers.quotient(int(blockDim.y));
    Totals totals;
    for (Index first = blockIdx.x * together; first < tasks; first += gridDim.x * together) {
      // A team without a task still takes part in the shuffles, with empty rows.
      const Index task = first + g.sharers.quotient(int(threadIdx.y));
      Walk(g, a, lesser(task, tasks - 1), task < tasks).run(scales, totals);
    }
    R::end(totals, g.layout.buffers, a);
  }

 private:
  static_assert(!R::kHasLabels && !C::kWeighsColumns);
  static constexpr int kWidth = C::kWidth, kDepth = C::kDepth;

  template <int kSlot>
  using Array = typename L::template Array<kSlot>;

  template <int kSlot>
  static constexpr bool kIsHeld = C::kHeldSlots >> kSlot & 1;
  template <int kSlot>
  static constexpr bool kIsSummed = C::kSummedSlots >> kSlot & 1;

  // A lane's share of a row.
  struct Batch {
    Packs<C, kWidth> packs[kDepth];
    typename R::Header header;
  };

  struct Gradient {
    Real sums[kDepth][kWidth];
  };

  struct Walk {
    const Geometry& g;
    const Arguments& a;
    const Index task;
    const bool is_live;
    const int sharer = g.sharers.remainder(int(threadIdx.y)), sharers = int(g.sharers.value);
    const Index part_rows = Index(g.part_rows), part = g.tasks.length[0].remainder(task);
    const Index rows = is_live ? lesser(Index(g.rows) - part * part_rows, part_rows) : 0;
    const Place start = g.tasks.locate(task);
    Gradient gradients[C::kInputs] = {};

    DEVICE Walk(const Geometry& g, const Arguments& a, Index task, bool is_live)
        : g(g), a(a), task(task), is_live(is_live) {}

    DEVICE void run(const typename L::Scales& scales, Totals& totals) {
      Batch next{};
      load<true>(next, start);
      if (sharer < rows) load<false>(next, place(sharer));
      // Every team of the block makes the same number of steps, since each may hold barriers.
      NO_UNROLL for (Index first = 0; first < part_rows; first += sharers) {
        const Index row = first + sharer;
        const Batch batch = next;
        if (row + sharers < rows) load<false>(next, place(row + sharers));
        evaluate(batch, place(row), row < rows, scales, totals);
      }
      int number = 0;
      static_for<C::kInputs>([&](auto k) {
        constexpr int kIndex = decltype(k)::kValue;
        if constexpr (kIsSummed<kGradient<kIndex>>) {
          merge_sharers(gradients[kIndex]);
          if (is_live && sharer == 0) store<kGradient<kIndex>>(gradients[kIndex], number++);
        }
      });
    }

   private:
    DEVICE Place place(Index row) const { return start.advanced(row, g.row_stride); }
    DEVICE static int column_of(int i) { return (i * lanes() + threadIdx.x) * kWidth; }
    DEVICE static int lanes() { return C::kLanes > 0 ? C::kLanes : blockDim.x; }
    DEVICE bool has_pack(int i) const {
      return i < kDepth - 1 || column_of(i) < int(g.layout.columns);
    }

    template <int kSlot>
    DEVICE char* find(const Place& at, int i) const {
      const i64 step = Array<kSlot>::distance(g.layout.step[kSlot]);
      return a.address[kSlot] + at[kSlot] + column_of(i) * step;
    }

    // Loads the held inputs, or all else of a row.
    template <bool kHeld>
    DEVICE void load(Batch& batch, const Place& at) const {
      static_for<C::kInputs>([&](auto k) {
        constexpr int kSlot = kInput<decltype(k)::kValue>;
        UNROLL for (int i = 0; i < kDepth; ++i) {
          if (kIsHeld<kSlot> != kHeld || !has_pack(i)) continue;
          batch.packs[i].template of<kSlot>() =
              Array<kSlot>::template load<kWidth>(find<kSlot>(at, i), g.layout.step[kSlot]);
        }
      });
      if constexpr (!kHeld) batch.header = R::fetch(g.layout, a, at);
    }

    template <int N>
    DEVICE void unpack(const Batch& batch, int first, typename R::Column (&columns)[N]) const {
      UNROLL for (int i = 0; i < N; ++i) {
        const int pack = first + i / kWidth, own = i % kWidth;
        columns[i] = R::column(g.layout, batch.packs[pack], own, column_of(pack) + own, 1);
      }
    }

    // A functor has a cost for each call, so it gets at once all the packs that every lane has.
    DEVICE typename R::Sums add_up(const Batch& batch,
                                   const Sample<typename C::Pass>& sample) const {
      typename R::Sums sums;
      if constexpr (kDepth > 1) {
        typename R::Column columns[(kDepth - 1) * kWidth];
        unpack(batch, 0, columns);
        a.op.add(sums, sample, columns);
      }
      // Without a branch, what depends on held inputs alone can move out of the loop over rows.
      auto more = sums;
      typename R::Column last[kWidth];
      unpack(batch, kDepth - 1, last);
      a.op.add(more, sample, last);
      if (has_pack(kDepth - 1)) sums = more;
      return sums;
    }

    DEVICE void evaluate(const Batch& batch, const Place& at, bool exists,
                         const typename L::Scales& scales, Totals& totals) {
      const auto row = R::resolve(g.layout, a, batch.header, at);
      const auto sums = team_reduce(add_up(batch, row.sample), lanes(), R::merger(a.op));
      if (!exists) return;
      typename R::Tally tally;
      const auto state =
          R::conclude(g.layout, a, scales, at, batch.header, row, sums, threadIdx.x == 0, tally);
      tally.add_to(totals);
      // A branch around a void row would make the compiler unpack the inputs twice.
      const bool is_void = R::is_void(state);
      UNROLL for (int i = 0; i < kDepth; ++i) {
        typename R::Column columns[kWidth];
        unpack(batch, i, columns);
        R::differentiate(a, state, columns, [&](auto slot, const auto& results) {
          constexpr int kSlot = decltype(slot)::kValue;
          if constexpr (kIsSummed<kSlot>) {
            Real* const sums = gradients[(kSlot - kFirstInput) / 2].sums[i];
            UNROLL for (int k = 0; k < kWidth; ++k) {
              sums[k] = is_void ? sums[k] : sums[k] + results[k];
            }
          } else if (has_pack(i)) {
            write<kSlot>(at, i, results, is_void);
          }
        });
      }
    }

    template <int kSlot>
    DEVICE void write(const Place& at, int i, const Real (&results)[kWidth],
                      bool is_void = false) const {
      auto pack = narrow<typename Array<kSlot>::Type>(results);
      if (is_void) pack = {};
      Array<kSlot>::store(find<kSlot>(at, i), g.layout.step[kSlot], pack);
    }

    // Adds up the gradients of the teams that share a task, and leaves the sum with the first team.
    // Each place in shared memory is written once, so one barrier for each step is enough.
    DEVICE void merge_sharers(Gradient& own) const {
      Real* const places = as<Real>(dynamic_shared()) + thread_in_block();
      const auto for_each_sum = [&](const auto& body) {
        UNROLL for (int n = 0; n < kDepth * kWidth; ++n) {
          body(own.sums[n / kWidth][n % kWidth], places + n * block_threads());
        }
      };
      for (int left = sharers; left > 1; left -= left / 2) {
        const int givers = left / 2, stay = left - givers;
        if (sharer >= stay && sharer < left) for_each_sum([&](Real sum, Real* at) { *at = sum; });
        __syncthreads();
        if (sharer < givers) for_each_sum([&](Real& sum, Real* at) { sum += at[stay * lanes()]; });
      }
      if (sharers > 1) __syncthreads();
    }

    // The workspace has a row of sums for each task, for one gradient after another.
    template <int kSlot>
    DEVICE void store(const Gradient& gradient, int number) const {
      Real* const partials = a.template buffer<Real>(g.layout.buffers.partials);
      const i64 first = (number * g.tasks.size + task) * g.layout.columns;
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (!has_pack(i)) continue;
        if (g.tasks.length[0].value == 1) {
          write<kSlot>(start, i, gradient.sums[i]);
        } else {
          UNROLL for (int k = 0; k < kWidth; ++k) partials[first + column_of(i) + k] =
              gradient.sums[i][k];
        }
      }
    }
  };
};

}  // namespace cupyloss
