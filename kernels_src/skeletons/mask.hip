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

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    for (Index tile = blockIdx.x; tile < Index(g.tiles); tile += gridDim.x) {
      const Index first = (tile * Index(blockDim.x) + threadIdx.x) * C::kDepth;
      bool is_set[C::kDepth];
      u32 count = 0, total;
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        is_set[i] = first + i < Index(g.cells.size) && a.mask[g.cells.locate(first + i)[0]] != 0;
        count += is_set[i];
      }
      const u32 before = block_prefix(count, total);
      if constexpr (C::kWrites) {
        i64 next = a.counts[tile] + before;
        UNROLL for (int i = 0; i < C::kDepth; ++i) {
          if (is_set[i]) a.positions[next++] = first + i;
        }
      } else if (threadIdx.x == 0) {
        a.counts[tile] = total;
      }
    }
  }
};

}  // namespace cupyloss
