// target = source, where the two disagree on the fast axis. A tile passes through shared
// memory, so that both its loads and its stores coalesce.
#pragma once

#include "scatter/scatter.hip"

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
      const Share<kSource, C::kAlong, C::kAcrossRank> in(g, a, g.along, along, g.across, across);
      typename Source::Type values[kDepth] = {};
      in.for_each([&](int i, const char* at) { values[i] = Source::read(at); });
      UNROLL for (int i = 0; i < kDepth; ++i) tile[in.run(i)][in.lane()] = values[i];
      __syncthreads();

      const Share<kTarget, C::kAcross, C::kAlongRank> out(g, a, g.across, across, g.along, along);
      UNROLL for (int i = 0; i < kDepth; ++i) values[i] = tile[out.lane()][out.run(i)];
      out.for_each([&](int i, char* at) { Target::write(at, values[i]); });
      __syncthreads();
    }
  }

 private:
  static constexpr int kDepth = C::kAlong * C::kAcross / C::kThreads;

  // The padding keeps the elements of a column on different banks.
  using Tile = typename Source::Type[C::kAcross][C::kAlong + (3 + Source::kBytes) / Source::kBytes];

  // On either side a tile is runs of kLanes neighbours. A thread takes one lane of kDepth runs.
  template <Side kSide, int kLanes, int kRank>
  struct Share {
    static constexpr int kApart = C::kThreads / kLanes;

    const Space<kRank, 2>& runs;
    const Index first;
    char* const start;
    const Index count;  // Of this thread's runs. It may be more than kDepth.

    template <class Lanes>
    DEVICE Share(const Geometry& g, const Arguments& a, const Lanes& lanes, Index first_lane,
                 const Space<kRank, 2>& runs, Index first_run)
        : runs(runs),
          first(first_run + run(0)),
          start(a.address[kSide == kSource ? C::kFrom : C::kTo] +
                lanes.locate(first_lane + lane(), g.start)[kSide]),
          count(first_lane + lane() < Index(lanes.size)
                    ? (Index(runs.size) - first + kApart - 1) / kApart
                    : 0) {}

    DEVICE static int lane() { return threadIdx.x % kLanes; }
    DEVICE static int run(int i) { return threadIdx.x / kLanes + i * kApart; }

    // Calls `visit(i, address)` for each of this thread's elements that lies inside the array.
    template <class Visit>
    DEVICE void for_each(const Visit& visit) const {
      if constexpr (kRank == 1) {
        const i64 step = kApart * runs.stride[0][kSide];
        for_each_place<kDepth>(start + runs.locate(first)[kSide], step, keep(count), visit);
      } else {
        UNROLL for (int i = 0; i < kDepth; ++i) {
          if (i < count) visit(i, start + runs.locate(first + i * kApart)[kSide]);
        }
      }
    }
  };
};

}  // namespace cupyloss
