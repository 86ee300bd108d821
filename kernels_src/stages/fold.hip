// The gradient of an input that was broadcast: a sum over the axes along which it repeats.
//
// The terms are computed again as they are summed, so the gradient never exists at full size. A
// team of blockDim.x lanes takes one cell of the result, or one part of its sum; parts go to the
// workspace, and a second launch folds those. The fastest axis goes in packs of kWidth, which are
// terms of one sum with kSumsPacks, and else as many cells.
#pragma once

#include "elements/elements.hip"
#include "rows/rows.hip"

namespace cupyloss {

enum FoldSource { kFromElements, kFromRows, kFromParts };

template <class C>
struct Fold {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = Offsets<L::kSlots>;
  static constexpr int kWidth = C::kWidth, kCells = C::kSumsPacks ? 1 : kWidth;
  static constexpr int kDepth = C::kDepth, kResult = kGradient<C::kFolded>;

  struct Geometry {
    Buffers buffers;
    Space<C::kKeptRank, L::kSlots> kept;
    Space<C::kSummedRank, L::kSlots> summed;
    Place step;  // Within a pack.
    Divisor cells;
    i64 parts, part_terms;
    double per_class;
    i64 start;  // With kFromParts: of its terms among the partial sums.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    const Index tasks = Index(g.kept.size * g.parts), lanes = blockDim.x, teams = blockDim.y;
    for (Index first = blockIdx.x * teams; first < tasks; first += gridDim.x * teams) {
      const Index task = lesser(first + Index(threadIdx.y), tasks - 1);
      const Place cell = g.kept.locate(g.cells.remainder(task));
      const Index begin = g.cells.quotient(task) * Index(g.part_terms);
      const Index end = lesser(begin + Index(g.part_terms), Index(g.summed.size));
      double totals[kCells] = {};
      for (Index n = begin + threadIdx.x; n < end; n += kDepth * lanes) {
        Real sums[kCells] = {};
        UNROLL for (int i = 0; i < kDepth; ++i) {
          // Repeating the last terms, and dropping them, keeps branches from between the loads.
          Real values[kWidth];
          compute(g, a, scales, g.summed.locate(lesser(n + i * lanes, end - 1), cell), values);
          UNROLL for (int k = 0; k < kWidth; ++k) {
            sums[k % kCells] += n + i * lanes < end ? values[k] : Real(0);
          }
        }
        UNROLL for (int k = 0; k < kCells; ++k) totals[k] += sums[k];
      }
      UNROLL for (double& total : totals) {
        total = team_reduce(total, lanes, [](double x, double y) { return x + y; });
      }
      if (threadIdx.x != 0 || first + Index(threadIdx.y) >= tasks) continue;
      UNROLL for (int k = 0; k < kCells; ++k) {
        if (g.parts > 1) {
          a.template buffer<Real>(g.buffers.partials)[task * kCells + k] = Real(totals[k]);
        } else {
          char* const at = a.address[kResult] + cell[kResult] + k * g.step[kResult];
          L::template Array<kResult>::put(at, Real(totals[k]));
        }
      }
    }
  }

 private:
  DEVICE static void compute(const Geometry& g, const Arguments& a,
                             const typename L::Scales& scales, const Place& at,
                             Real (&terms)[kWidth]) {
    if constexpr (C::kSource == kFromParts) {
      terms[0] = *a.template buffer<Real>(g.buffers.partials + g.start + at[kWorkspace]);
    } else {
      Packs<C, kWidth> in;
      static_for<L::kSlots>([&](auto slot) {
        constexpr int kSlot = decltype(slot)::kValue;
        if constexpr (kSlot != kResult) {
          in.template of<kSlot>() = L::template Array<kSlot>::template load<kWidth>(
              a.address[kSlot] + at[kSlot], g.step[kSlot]);
        }
      });
      if constexpr (C::kSource == kFromRows) {
        of_rows(g, a, in, at, terms);
      } else {
        Real inputs[kWidth][C::kInputs];
        Elements<C>::unpack(in, inputs);
        UNROLL for (int i = 0; i < kWidth; ++i) {
          const Real weight = widen<Real>(in.template of<kSampleWeight>().get(i));
          const Real upstream = widen<Real>(in.template of<kUpstream>().get(i));
          const Real term = a.op(inputs[i]).gradient[C::kFolded];
          const bool is_masked = L::is_masked(weight) || L::is_zero_upstream(a, upstream);
          terms[i] = is_masked ? Real(0) : term * (scales.gradient * weight * upstream);
        }
      }
    }
  }

  // A pack lies within a row.
  DEVICE static void of_rows(const Geometry& g, const Arguments& a, const Packs<C, kWidth>& in,
                             const Place& at, Real (&terms)[kWidth]) {
    using R = Rows<C>;
    const auto state = R::for_marks(R::saved_state(g.buffers, a, at));
    typename R::Layout layout{};
    layout.per_class = g.per_class;
    typename R::Column columns[kWidth];
    UNROLL for (int i = 0; i < kWidth; ++i) {
      const i64 index = at[kColumn] + i * g.step[kColumn];
      const Real weight = widen<Real>(in.template of<kClassWeight>().get(i));
      columns[i] = R::column(layout, in, i, index, weight);
      columns[i].is_label = R::is_void(state) || (R::kHasLabels && index == state.label);
    }
    R::differentiate(a, state, columns, [&](auto, const Real(&results)[kWidth]) {
      UNROLL for (int i = 0; i < kWidth; ++i) terms[i] = results[i];
    });
  }
};

}  // namespace cupyloss
