// An elementwise loss whose results agree with its first input on the fast axis, while an input
// does not. Only that one is staged in a tile. The others go between memory and registers in packs.
//
// Rows need not be aligned alike, so each shifts its window on the tile back to where a sector of
// the operand kAlignedSlot begins. The tile has a margin for that. What whole packs leave at the
// two ends of a row goes to one thread for each element.
#pragma once

#include "core/tile.hip"
#include "skeletons/elements.hip"

namespace cupyloss {

template <class C>
struct MapStaged {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = Offsets<L::kSlots>;

  struct Geometry {
    Buffers buffers;
    Space<C::kRank, L::kSlots> tiles;  // Across columns, down rows, then the other axes.
    Place row_stride, step;
    i64 rows, columns, tile_columns;
    i64 share;  // The columns of a window that kLanes neighbouring threads take.
    Divisor tile_rows;
    TileGeometry tile[L::kSlots];
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    Totals totals;
    for (Index task = blockIdx.x; task < Index(g.tiles.size); task += gridDim.x) {
      totals.value += Window(g, a, scales, task).evaluate();
      __syncthreads();
    }
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  static constexpr int kWidth = C::kWidth, kDepth = C::kDepth, kLanes = C::kLanes;
  static constexpr int kMargin = C::kMargin, kPitch = kLanes * kWidth;

  template <int kSlot>
  using Array = typename L::template Array<kSlot>;

  template <int kSlot>
  static constexpr bool kIsStaged = C::kStagedSlots >> kSlot & 1;

  struct Window {
    const Geometry& g;
    const Arguments& a;
    const typename L::Scales& scales;
    Index across;
    int rows, columns, margin;  // Of the tile. The first across has no margin.
    Place corner;

    DEVICE Window(const Geometry& g, const Arguments& a, const typename L::Scales& scales,
                  Index task)
        : g(g), a(a), scales(scales), across(g.tiles.length[0].remainder(task)) {
      const Index down = g.tiles.length[1].remainder(g.tiles.length[0].quotient(task));
      const Index height = Index(g.tile_rows.value), width = Index(g.tile_columns);
      rows = int(lesser(height, Index(g.rows) - down * height));
      margin = across > 0 ? kMargin : 0;
      columns = int(lesser(width, Index(g.columns) - across * width)) + margin;
      corner = g.tiles.locate(task).advanced(i64(-margin), g.step);
    }

    DEVICE Real evaluate() const {
      for_each_staged([&](auto slot) { tile<decltype(slot)::kValue>().load(); });
      const int team = threadIdx.x / kLanes, row = g.tile_rows.remainder(team);
      const int start = g.tile_rows.quotient(team) * int(g.share);
      const Place at = corner.advanced(row, g.row_stride);
      const int column =
          margin - past_boundary(at, kMargin) + start + threadIdx.x % kLanes * kWidth;
      const int last = lesser(column + int(g.share) - 1, columns - kWidth);
      const u32 end = row < rows && start < int(g.tile_columns) ? greater(last + 1, 0) : 0;
      const auto exists = [&](int own) { return u32(own) < end; };

      Packs<C, kWidth> in[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (exists(column + i * kPitch)) load(in[i], at, column, i * kPitch);
      }
      Real sum = evaluate_ends();
      await_shared_copies();
      __syncthreads();
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (exists(column + i * kPitch)) sum += evaluate_pack(in[i], at, row, column, i * kPitch);
      }
      return sum;
    }

   private:
    template <class Body>
    DEVICE static void for_each_staged(const Body& body) {
      static_for<L::kSlots>([&](auto slot) {
        if constexpr (kIsStaged<decltype(slot)::kValue>) body(slot);
      });
    }

    template <int kSlot>
    DEVICE Tile<Array<kSlot>, false, false> tile() const {
      return {g.tile[kSlot], a.address[kSlot], corner[kSlot], rows, columns};
    }

    // How far an element lies past a multiple of `alignment` of them, a power of two.
    DEVICE int past_boundary(const Place& at, int alignment) const {
      constexpr int kSlot = C::kAlignedSlot;
      const u32 address = u32(reinterpret_cast<u64>(a.address[kSlot] + at[kSlot]));
      return address / Array<kSlot>::kBytes & (alignment - 1);
    }

    // A constant `ahead` costs no arithmetic.
    template <int kSlot>
    DEVICE char* find(const Place& row, int column, int ahead) const {
      const i64 step = Array<kSlot>::distance(g.step[kSlot]);
      return a.address[kSlot] + row[kSlot] + column * step + ahead * step;
    }

    DEVICE void load(Packs<C, kWidth>& in, const Place& row, int column, int ahead) const {
      Elements<C>::for_each_read([&](auto slot) {
        constexpr int kSlot = decltype(slot)::kValue;
        if constexpr (!kIsStaged<kSlot>) {
          in.template of<kSlot>() =
              Array<kSlot>::template load<kWidth>(find<kSlot>(row, column, ahead), g.step[kSlot]);
        }
      });
    }

    DEVICE Real evaluate_pack(Packs<C, kWidth> in, const Place& at, int row, int column,
                              int ahead) const {
      for_each_staged([&](auto slot) {
        constexpr int kSlot = decltype(slot)::kValue;
        char* const first = dynamic_shared() + tile<kSlot>().place(row, column + ahead);
        UNROLL for (int i = 0; i < kWidth; ++i) {
          const int further = tile<kSlot>().distance(g.tile[kSlot], 0, i);
          in.template of<kSlot>().set(i, *as<typename Array<kSlot>::Type>(first + further));
        }
      });
      return Elements<C>::evaluate(in, a, scales, [&](auto slot, const auto& pack) {
        constexpr int kSlot = decltype(slot)::kValue;
        Array<kSlot>::store(find<kSlot>(at, column, ahead), g.step[kSlot], pack);
      });
    }

    // The first tile across takes the heads of its rows, and the last their tails.
    DEVICE Real evaluate_ends() const {
      const int first = across == 0 ? 0 : rows * kWidth;
      const int end = (across == Index(g.tiles.length[0].value) - 1 ? 2 : 1) * rows * kWidth;
      Real sum = 0;
      NO_UNROLL for (int number = first + threadIdx.x; number < end; number += blockDim.x) {
        const bool is_tail = number >= rows * kWidth;
        const int own = u32(number) % kWidth, row = u32(number) / kWidth - is_tail * rows;
        const Place edge = corner.advanced(row, g.row_stride).advanced(is_tail * columns, g.step);
        const int past = past_boundary(edge, kWidth);
        if (is_tail ? own < past : past > 0 && own >= past) {
          sum += evaluate_element(edge.advanced(i64(own - past), g.step));
        }
      }
      return sum;
    }

    DEVICE Real evaluate_element(const Place& at) const {
      Packs<C, 1> in;
      Elements<C>::for_each_read([&](auto slot) {
        constexpr int kSlot = decltype(slot)::kValue;
        in.template of<kSlot>().set(0, Array<kSlot>::read(a.address[kSlot] + at[kSlot]));
      });
      return Elements<C>::evaluate(in, a, scales, [&](auto slot, const auto& pack) {
        constexpr int kSlot = decltype(slot)::kValue;
        Array<kSlot>::write(a.address[kSlot] + at[kSlot], pack.get(0));
      });
    }
  };
};

}  // namespace cupyloss
