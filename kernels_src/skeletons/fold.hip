// The gradient of an input that was broadcast: a sum over the axes along which it repeats.
//
// The terms are computed again as they are summed, so the gradient never exists at full size. A
// team of blockDim.x lanes takes one cell of the result, or one part of its sum; parts go to the
// workspace, and a second launch folds those.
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
  static constexpr int kDepth = 4, kResult = kGradient<C::kFolded>;

  struct Geometry {
    Buffers buffers;
    Space<C::kKeptRank, L::kSlots> kept;
    Space<C::kSummedRank, L::kSlots> summed;
    Divisor cells;
    i64 parts, part_terms;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    const Index tasks = Index(g.kept.size * g.parts), lanes = blockDim.x, teams = blockDim.y;
    for (Index first = blockIdx.x * teams; first < tasks; first += gridDim.x * teams) {
      const Index task = lesser(first + Index(threadIdx.y), tasks - 1);
      const Place cell = g.kept.locate(g.cells.remainder(task));
      const Index begin = g.cells.quotient(task) * Index(g.part_terms);
      const Index end = lesser(begin + Index(g.part_terms), Index(g.summed.size));
      double total = 0;
      for (Index n = begin + threadIdx.x; n < end; n += kDepth * lanes) {
        Real sum = 0;
        UNROLL for (int i = 0; i < kDepth; ++i) {
          // Repeating the last term, and dropping it, keeps branches from between the loads.
          const Real value =
              term(g, a, scales, g.summed.locate(lesser(n + i * lanes, end - 1), cell));
          sum += n + i * lanes < end ? value : Real(0);
        }
        total += sum;
      }
      total = team_reduce(total, lanes, [](double x, double y) { return x + y; });
      if (threadIdx.x != 0 || first + Index(threadIdx.y) >= tasks) continue;
      if (g.parts > 1) {
        a.template buffer<Real>(g.buffers.partials)[task] = Real(total);
      } else {
        L::template Array<kResult>::put(a.address[kResult] + cell[kResult], Real(total));
      }
    }
  }

 private:
  DEVICE static Real term(const Geometry& g, const Arguments& a, const typename L::Scales& scales,
                          const Place& at) {
    if constexpr (C::kSource == kFromParts) {
      return *a.template buffer<Real>(g.buffers.partials + at[kWorkspace]);
    } else {
      // Only a loss without labels has several predictions, so no column is special.
      Entry<Real, C::kInputs> entry{};
      static_for<C::kInputs>([&](auto k) {
        constexpr int kSlot = kInput<decltype(k)::kValue>;
        entry.x[decltype(k)::kValue] = a.template get<kSlot>(at[kSlot]);
      });
      if constexpr (C::kSource == kFromRows) {
        const auto slopes = Rows<C>::kept(g.buffers, a, at).slopes;
        return a.op.differentiate(slopes, entry).gradient[C::kFolded];
      } else {
        return a.op(entry.x).gradient[C::kFolded] *
               (scales.gradient * a.template get<kSampleWeight>(at[kSampleWeight]) *
                a.template get<kUpstream>(at[kUpstream]));
      }
    }
  }
};

}  // namespace cupyloss
