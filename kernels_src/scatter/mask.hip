// The flat positions at which a boolean mask is set, in order. One launch counts each tile; the
// host, which must learn the total anyway, adds the counts up; a second launch writes.
#pragma once

#include "core/space.hip"
#include "core/team.hip"

namespace cupyloss {

template <class C>
struct Mask {
  using Index = typename C::Index;

  struct Geometry {
    Space<C::kRank, 1> cells;
    i64 tiles;
  };

  struct Arguments {
    const char* mask;
    i64* counts;  // Written per tile, or else read as the count before each tile.
    i64* positions;
  };

  // Each wave takes a consecutive share, so that its lanes write side by side.
  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const int lane = threadIdx.x % kWave;
    for (Index tile = blockIdx.x; tile < Index(g.tiles); tile += gridDim.x) {
      const Index first = (tile * Index(blockDim.x) + threadIdx.x - lane) * C::kDepth + lane;
      char flags[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        const Index cell = first + i * kWave;
        flags[i] = cell < Index(g.cells.size) ? a.mask[g.cells.locate(cell)[0]] : 0;
      }
      u32 count = 0, total;
      UNROLL for (const char flag : flags) count += count_lanes(ballot(flag != 0));
      const u32 before = block_prefix(lane == kWave - 1 ? count : 0, total);
      if constexpr (C::kWrites) {
        i64* next = a.positions + a.counts[tile] + before;
        UNROLL for (int i = 0; i < C::kDepth; ++i) {
          const LaneMask set = ballot(flags[i] != 0);
          if (flags[i] != 0) next[count_earlier(set)] = first + i * kWave;
          next += count_lanes(set);
        }
      } else if (threadIdx.x == 0) {
        a.counts[tile] = total;
      }
    }
  }
};

}  // namespace cupyloss
