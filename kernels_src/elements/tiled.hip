// An elementwise loss whose operands disagree on the fast axis. Each passes through shared memory
// along its own, so all global accesses stay coalesced.
#pragma once

#include "core/tiles.hip"
#include "elements/elements.hip"

namespace cupyloss {

template <class C>
struct ElementsTiled {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  static constexpr int kWidth = 4, kLanes = C::kLanes;

  struct Geometry {
    Buffers buffers;
    Space<C::kRank, L::kSlots> tiles;  // Across columns, down rows, then the other axes.
    i64 rows, columns, tile_rows, tile_columns;
    TileGeometry tile[L::kSlots];
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    Totals totals;
    for (Index task = blockIdx.x; task < Index(g.tiles.size); task += gridDim.x) {
      const Index across = g.tiles.length[0].remainder(task);
      const Index down = g.tiles.length[1].remainder(g.tiles.length[0].quotient(task));
      const Tiles<C> tiles{g.tile, a, g.tiles.locate(task),
                           int(lesser(g.tile_rows, g.rows - down * g.tile_rows)),
                           int(lesser(g.tile_columns, g.columns - across * g.tile_columns))};
      Elements<C>::for_each_read([&](auto slot) {
        if constexpr (kIsTiled<decltype(slot)::kValue>) {
          tiles.template load<decltype(slot)::kValue>();
        }
      });
      await_shared_copies();
      __syncthreads();

      Real sum = 0;
      for (int row = threadIdx.y; row < tiles.rows; row += blockDim.y) {
        auto at = tiles.cursor(row, threadIdx.x);
        int left = tiles.columns - threadIdx.x;
        NO_UNROLL for (; left > (kWidth - 1) * kLanes; left -= kWidth * kLanes) {
          sum += evaluate<kWidth>(tiles, scales, at);
        }
        NO_UNROLL for (; left > 0; left -= kLanes) sum += evaluate<1>(tiles, scales, at);
      }
      totals.value += sum;
      __syncthreads();

      if constexpr (!C::kReduces) tiles.template store<kValue>();
      static_for<L::kOutputs>(
          [&](auto k) { tiles.template store<L::template kOutput<decltype(k)::kValue>>(); });
      __syncthreads();
    }
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  using Cursor = typename Tiles<C>::Cursor;

  // An operand that is one number throughout is read where it is.
  template <int kSlot>
  static constexpr bool kIsTiled =
      L::template Array<kSlot>::kPresent && L::template Array<kSlot>::kAccess != kBroadcast;

  // Takes a lane's next N elements, and moves `at` past them.
  template <int N>
  DEVICE static Real evaluate(const Tiles<C>& tiles, const typename L::Scales& scales, Cursor& at) {
    Cursor cells[N];
    UNROLL for (Cursor& cell : cells) {
      cell = at;
      at = tiles.moved(at, 0, kLanes);
    }
    Packs<C, N> in;
    Elements<C>::for_each_read([&](auto slot) {
      constexpr int kSlot = decltype(slot)::kValue;
      UNROLL for (int i = 0; i < N; ++i) {
        if constexpr (kIsTiled<kSlot>) {
          in.template of<kSlot>().set(i, Tiles<C>::template cell<kSlot>(cells[i]));
        } else {
          in.template of<kSlot>().set(i, L::template Array<kSlot>::read(tiles.a.address[kSlot]));
        }
      }
    });
    const auto store = [&](auto slot, const auto& pack) {
      UNROLL for (int i = 0; i < N; ++i) {
        Tiles<C>::template cell<decltype(slot)::kValue>(cells[i]) = pack.get(i);
      }
    };
    return Elements<C>::template evaluate<!kIsTiled<kUpstream>>(in, tiles.a, scales, store);
  }
};

}  // namespace cupyloss
