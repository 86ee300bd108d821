// Copies a band of columns between an array in which they lie far apart and rows in the workspace.
// A tile passes through shared memory, so that both its loads and its stores coalesce.
#pragma once

#include "skeletons/scatter.hip"

namespace cupyloss {

template <class C>
struct Transpose {
  using Arguments = Addresses<C>;
  using Index = typename C::Index;
  using Source = typename C::Source;
  using Target = typename C::Target;

  struct Geometry {
    Offsets<2> start;
    Space<C::kAlongRank, 2> along;    // The axes that are fast in the source.
    Space<C::kAcrossRank, 2> across;  // Those that are fast in the target.
    Space<2, 2> tiles;                // Its offsets are a tile's corner, along and across.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    Tile& tile = *as<Tile>(dynamic_shared());
    NO_UNROLL for (Index task = blockIdx.x; task < Index(g.tiles.size); task += gridDim.x) {
      const auto corner = g.tiles.locate(task);
      const Index along = Index(corner[0]), across = Index(corner[1]);
      const auto reads = for_own_cells<kSource, C::kAlong>(g, a, g.along, along, g.across, across);
      const auto writes =
          for_own_cells<kTarget, C::kAcross>(g, a, g.across, across, g.along, along);

      typename Source::Type values[kDepth] = {};
      reads([&](int i, int, int, char* at) { values[i] = Source::read(at); });
      reads([&](int i, int lane, int run, char*) { tile[run][lane] = values[i]; });
      __syncthreads();
      if constexpr (C::kAccumulates) {
        // A cell that no entry addresses has a sum of 0, and must not be touched.
        typename Target::Type old[kDepth] = {};
        writes([&](int i, int lane, int run, char* at) {
          values[i] = tile[lane][run];
          if (values[i] != 0) old[i] = Target::read(at);
        });
        writes([&](int i, int, int, char* at) {
          if (values[i] != 0) Target::put(at, values[i] + widen<typename C::Real>(old[i]));
        });
      } else {
        writes([&](int, int lane, int run, char* at) { Target::write(at, tile[lane][run]); });
      }
      __syncthreads();
    }
  }

 private:
  static constexpr int kDepth = C::kAlong * C::kAcross / C::kThreads;

  // The padding keeps the elements of a column on different banks.
  using Tile = typename Source::Type[C::kAcross][C::kAlong + (3 + Source::kBytes) / Source::kBytes];

  // On either side a tile is runs of kLanes neighbours. The result calls
  // `visit(i, lane, run, address)` for those of this thread's kDepth elements that there are.
  template <Side kSide, int kLanes, class Fast, class Slow>
  DEVICE static auto for_own_cells(const Geometry& g, const Arguments& a, const Fast& fast,
                                   Index first_lane, const Slow& slow, Index first_run) {
    const int lane = threadIdx.x % kLanes, own_run = threadIdx.x / kLanes;
    const Index left = first_lane + lane < Index(fast.size) ? Index(slow.size) - first_run : 0;
    char* const start = a.address[kSide == kSource ? C::kFrom : C::kTo] +
                        fast.locate(first_lane + lane, g.start)[kSide];
    return [=, &slow](const auto& visit) {
      UNROLL for (int i = 0; i < kDepth; ++i) {
        const int run = own_run + i * (C::kThreads / kLanes);
        if (run < left) visit(i, lane, run, start + slow.locate(first_run + run)[kSide]);
      }
    };
  }
};

}  // namespace cupyloss
