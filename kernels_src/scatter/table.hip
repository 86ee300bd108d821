// For narrow rows of a table that fits shared memory. Each block sums a part of the entries in
// fixed point, a round at a time: a round's entries stay in registers for both sweeps.
#pragma once

#include "scatter/fixed_point.hip"
#include "scatter/parts.hip"

namespace cupyloss {

template <class C>
struct TableSums {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Table = FixedPointTable<Real, C::kColumns>;
  static constexpr int kDepth = C::kDepth, kRound = kDepth * C::kThreads;

  struct Geometry {
    Keys<C> keys;
    ScatterLayout<C> layout;
    Parts<C> parts;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const int size = int(g.keys.entries.size), cells = int(g.keys.count) * C::kColumns;
    const auto for_own_cells = [&](const auto& visit) {
      UNROLL for (int i = 0; i < C::kOwnCells; ++i) {
        if (const int cell = i * C::kThreads + threadIdx.x; cell < cells) visit(i, cell);
      }
    };
    typename C::Total totals[C::kOwnCells];
    UNROLL for (auto& total : totals) total = -Real(0);
    Table::clear(int(g.keys.count));
    NO_UNROLL for (int first = blockIdx.x * kRound; first < size; first += gridDim.x * kRound) {
      const auto terms = load(g, a, first);
      __syncthreads();
      Table::raise_scales(terms);
      __syncthreads();
      Table::add(terms, Table::headroom(kRound));
      __syncthreads();
      for_own_cells([&](int i, int cell) {
        const int key = u32(cell) / C::kColumns, column = u32(cell) % C::kColumns;
        totals[i] += Table::sum(key, column, Table::headroom(kRound));
        Table::clear(key, column);
      });
    }
    for_own_cells([&](int i, int cell) { g.parts.table(a, blockIdx.x)[cell] = Real(totals[i]); });
    if (threadIdx.x == 0) g.parts.of_table(a, blockIdx.x) = {0, int(blockIdx.x), int(gridDim.x)};
  }

 private:
  // A wave takes consecutive entries, so that in a sorted index a thread's keys are alike.
  DEVICE static auto load(const Geometry& g, const Arguments& a, int first) {
    const int lane = threadIdx.x % kWave, own = first + (threadIdx.x - lane) * kDepth + lane;
    const int size = int(g.keys.entries.size);
    int entries[kDepth];
    SourceRow<C> rows[kDepth];
    UNROLL for (int i = 0; i < kDepth; ++i) {
      entries[i] = lesser(own + i * kWave, size - 1);
      rows[i].load(g.layout, a, entries[i]);
    }
    Terms<Real, C::kColumns, kDepth> terms;
    g.keys.fetch(a, entries, terms.keys);
    UNROLL for (int i = 0; i < kDepth; ++i) {
      if (own + i * kWave >= size || terms.keys[i] == g.keys.none()) terms.keys[i] = -1;
      UNROLL for (int j = 0; j < C::kColumns; ++j) terms.values[i][j] = rows[i].get(j);
    }
    return terms;
  }
};

}  // namespace cupyloss
