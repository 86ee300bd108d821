// The gradient of an input that was broadcast: a sum over the axes along which it repeats.
//
// The terms are computed again as they are summed, so the gradient never exists at full size. A
// team of blockDim.x lanes takes one cell of the result, or one part of its sum; parts go to the
// workspace, and a second launch folds those. The fastest axis goes in packs of kWidth, which are
// terms of one sum with kSumsPacks, and else as many cells.
#pragma once

#include "skeletons/elements.hip"
#include "skeletons/rows.hip"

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
      Elements<C>::for_each_read([&](auto slot) {
        constexpr int kSlot = decltype(slot)::kValue;
        in.template of<kSlot>() = L::template Array<kSlot>::template load<kWidth>(
            a.address[kSlot] + at[kSlot], g.step[kSlot]);
      });
      Real inputs[kWidth][C::kInputs];
      Elements<C>::unpack(in, inputs);
      UNROLL for (int i = 0; i < kWidth; ++i) {
        if constexpr (C::kSource == kFromRows) {
          // Only a loss without labels has several predictions, so no column is special.
          Entry<Real, C::kInputs> entry{};
          UNROLL for (int k = 0; k < C::kInputs; ++k) entry.x[k] = inputs[i][k];
          // A pack lies within a row.
          const auto state = Rows<C>::kept(g.buffers, a, at);
          const Real term = a.op.differentiate(state.slopes, entry).gradient[C::kFolded];
          terms[i] = C::kMayMask && state.is_masked ? Real(0) : term;
        } else {
          const Real weight = widen<Real>(in.template of<kSampleWeight>().get(i));
          const Real upstream = widen<Real>(in.template of<kUpstream>().get(i));
          const Real term = a.op(inputs[i]).gradient[C::kFolded];
          terms[i] = L::is_masked(weight) ? Real(0) : term * (scales.gradient * weight * upstream);
        }
      }
    }
  }
};

}  // namespace cupyloss
