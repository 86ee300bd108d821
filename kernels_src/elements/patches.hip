// An elementwise loss whose operands disagree on the fast axis, and are each aligned along their
// own. A thread takes a patch of kHeight rows by kWidth columns, which every operand reaches in
// whole packs. So the transpose is a matter of naming registers: no shared memory, no barrier.
//
// Config::kByRows has a bit for each slot, set if that operand's packs run along rows.
#pragma once

#include "elements/elements.hip"

namespace cupyloss {

template <class C>
struct ElementsPatches {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = Offsets<L::kSlots>;

  struct Geometry {
    Buffers buffers;
    Space<C::kRank, L::kSlots> tiles;  // Across columns, down rows, then the other axes.
    Place row_stride, column_stride;
    i64 rows, columns, tile_rows;
    Divisor lanes;  // The patches across a tile.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    const int thread = threadIdx.x, own_row = g.lanes.quotient(thread) * kHeight;
    Totals totals;
    for (Index task = blockIdx.x; task < Index(g.tiles.size); task += gridDim.x) {
      const Index across = g.tiles.length[0].remainder(task);
      const Index down = g.tiles.length[1].remainder(g.tiles.length[0].quotient(task));
      const Index row = down * Index(g.tile_rows) + own_row;
      const Index column = (across * Index(g.lanes.value) + g.lanes.remainder(thread)) * kWidth;
      const bool exists =
          own_row < int(g.tile_rows) && row < Index(g.rows) && column < Index(g.columns);
      Patch patch(g, a, g.tiles.locate(task).advanced(row, g.row_stride), column);
      if (exists) patch.load();
      // Without this barrier, the compiler saves registers by putting off each load, and waits for
      // the loads one by one.
      wave_barrier();
      if (exists) totals.value += patch.evaluate(scales);
    }
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  static constexpr int kWidth = C::kWidth, kHeight = C::kHeight;

  template <int kSlot>
  using Array = typename L::template Array<kSlot>;

  template <int kSlot>
  static constexpr bool kByRows = C::kByRows >> kSlot & 1;

  struct Patch {
    const Geometry& g;
    const Arguments& a;
    const Place first_row;
    const Index first_column;
    Packs<C, kWidth> rows[kHeight];
    Packs<C, kHeight> columns[kWidth];

    DEVICE Patch(const Geometry& g, const Arguments& a, const Place& first_row, Index first_column)
        : g(g), a(a), first_row(first_row), first_column(first_column) {}

    DEVICE void load() {
      Elements<C>::for_each_read([&](auto slot) { load<decltype(slot)::kValue>(); });
    }

    DEVICE Real evaluate(const typename L::Scales& scales) {
      Real sum = 0;
      UNROLL for (int r = 0; r < kHeight; ++r) {
        Elements<C>::for_each_read([&](auto slot) {
          constexpr int kSlot = decltype(slot)::kValue;
          UNROLL for (int c = 0; c < kWidth && !kByRows<kSlot>; ++c) {
            rows[r].template of<kSlot>().set(c, columns[c].template of<kSlot>().get(r));
          }
        });
        constexpr bool kOneUpstream = Elements<C>::kUpstreamRepeats && kByRows<kUpstream>;
        sum += Elements<C>::template evaluate<kOneUpstream>(
            rows[r], a, scales,
            [&](auto slot, const auto& pack) { store<decltype(slot)::kValue>(pack, r); });
      }
      return sum;
    }

    template <int kSlot>
    DEVICE char* find(int r, int c) const {
      const Place at = first_row.advanced(first_column + c, g.column_stride);
      return a.address[kSlot] + at[kSlot] + r * g.row_stride[kSlot];
    }

    template <int kSlot>
    DEVICE void load() {
      if constexpr (kByRows<kSlot>) {
        UNROLL for (int r = 0; r < kHeight; ++r) {
          rows[r].template of<kSlot>() = Array<kSlot>::template load<kWidth>(find<kSlot>(r, 0), 0);
        }
      } else {
        UNROLL for (int c = 0; c < kWidth; ++c) {
          columns[c].template of<kSlot>() =
              Array<kSlot>::template load<kHeight>(find<kSlot>(0, c), 0);
        }
      }
    }

    // Results that run along columns gather in `columns` until their last row.
    template <int kSlot, class Results>
    DEVICE void store(const Results& results, int r) {
      if constexpr (kByRows<kSlot>) {
        Array<kSlot>::store(find<kSlot>(r, 0), 0, results);
      } else {
        UNROLL for (int c = 0; c < kWidth; ++c) {
          auto& pack = columns[c].template of<kSlot>();
          pack.set(r, results.get(c));
          if (r == kHeight - 1) Array<kSlot>::store(find<kSlot>(0, c), 0, pack);
        }
      }
    }
  };
};

}  // namespace cupyloss
