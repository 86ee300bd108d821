// An elementwise loss whose operands disagree on the fast axis. Each passes through shared memory
// along its own, so all global accesses stay coalesced.
#pragma once

#include "skeletons/elements.hip"
#include "skeletons/tiles.hip"

namespace cupyloss {

template <class C>
struct MapTiled {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  static constexpr int kWidth = 4;

  struct Geometry {
    Buffers buffers;
    Space<C::kRank, L::kSlots> tiles;  // Across columns, down rows, then the other axes.
    i64 rows, columns, tile_rows, tile_columns;
    Tile<C::kLeaps> tile[L::kSlots];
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
      const int lanes = blockDim.x;
      for (int row = threadIdx.y; row < tiles.rows; row += blockDim.y) {
        int column = threadIdx.x;
        for (; column + (kWidth - 1) * lanes < tiles.columns; column += kWidth * lanes) {
          sum += evaluate<kWidth>(tiles, scales, row, column);
        }
        NO_UNROLL for (; column < tiles.columns; column += lanes) {
          sum += evaluate<1>(tiles, scales, row, column);
        }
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
  // An operand that is one number throughout is read where it is.
  template <int kSlot>
  static constexpr bool kIsTiled =
      L::template Array<kSlot>::kPresent && L::template Array<kSlot>::kAccess != kBroadcast;

  template <int N>
  DEVICE static Real evaluate(const Tiles<C>& tiles, const typename L::Scales& scales, int row,
                              int column) {
    Packs<C, N> in;
    Elements<C>::for_each_read([&](auto slot) {
      constexpr int kSlot = decltype(slot)::kValue;
      UNROLL for (int i = 0; i < N; ++i) {
        if constexpr (kIsTiled<kSlot>) {
          in.template of<kSlot>().set(i, tiles.template cell<kSlot>(row, column + i * blockDim.x));
        } else {
          in.template of<kSlot>().set(i, L::template Array<kSlot>::read(tiles.a.address[kSlot]));
        }
      }
    });
    return Elements<C>::evaluate(in, tiles.a, scales, [&](auto slot, const auto& pack) {
      UNROLL for (int i = 0; i < N; ++i) {
        tiles.template cell<decltype(slot)::kValue>(row, column + i * blockDim.x) = pack.get(i);
      }
    });
  }
};

}  // namespace cupyloss
