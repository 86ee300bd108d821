// A row loss whose rows cannot be read straight into registers at full speed: short rows that are
// not whole vectors, a strided class axis, or operands that disagree on the fast axis.
//
// A block passes tiles through shared memory. A team of blockDim.x lanes, at most a wave, takes
// kRowsPerTeam of a tile's rows. kResident rows fit in one tile and are read once; longer ones are
// read again, last tile first, for the gradient.
#pragma once

#include "core/tiles.hip"
#include "rows/rows.hip"

namespace cupyloss {

template <class C>
struct RowsTiled {
  using L = Loss<C>;
  using R = Rows<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = typename R::Place;

  struct Geometry {
    typename R::Layout layout;
    Space<C::kRank, L::kSlots> groups;  // Of tile_rows rows each, then the other axes.
    Place row_stride;
    i64 rows, tile_rows, tile_columns;
    TileGeometry tile[L::kSlots];
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.layout.buffers, a);
    const Index tasks = Index(g.groups.size * (C::kPhase == kWhole ? 1 : g.layout.parts.value));
    Totals totals;
    for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
      Walk(g, a, C::kPhase == kDifferentiate ? tasks - 1 - task : task).run(scales, totals);
      __syncthreads();
    }
    R::end(totals, g.layout.buffers, a);
  }

 private:
  using Cursor = typename Tiles<C>::Cursor;
  static constexpr int kWidth = 4, kRows = C::kRowsPerTeam;
  static constexpr bool kOneLane = C::kLanes == 1;

  // A block's way through tile_rows rows, or through one part of them.
  struct Walk {
    const Geometry& g;
    const Arguments& a;
    // A constant number of lanes makes addresses cheaper. Where that number would change with the
    // batch size, and so compile anew, kLanes is 0.
    const int lanes = C::kLanes ? C::kLanes : blockDim.x, lane = kOneLane ? 0 : threadIdx.x;
    const int top = find_top();  // In the tile, of the team's first row.
    Place at;
    int rows;  // Of the tile.
    Index part = 0, begin = 0, end;

    DEVICE Walk(const Geometry& g, const Arguments& a, Index task) : g(g), a(a) {
      end = Index(g.layout.columns);
      if constexpr (C::kPhase != kWhole) {
        part = g.layout.parts.remainder(task);
        task = g.layout.parts.quotient(task);
        begin = part * Index(g.layout.part_columns);
        end = lesser(end, begin + Index(g.layout.part_columns));
      }
      at = g.groups.locate(task);
      const Index before = (C::kRank > 1 ? g.groups.length[0].remainder(task) : task);
      rows = int(lesser(Index(g.tile_rows), Index(g.rows) - before * Index(g.tile_rows)));
    }

    DEVICE void run(const typename L::Scales& scales, Totals& totals) const {
      typename R::State states[kRows];
      const Index width = Index(g.tile_columns);
      Index first = begin;
      if constexpr (C::kPhase == kDifferentiate) {
        first += (end - 1 - begin) / width * width;
        UNROLL for (int i = 0; i < kRows; ++i) {
          states[i] = R::saved_state(g.layout.buffers, a, place(i));
        }
      } else {
        typename R::Header headers[kRows];
        typename R::Row resolved[kRows] = {};
        typename R::Sums sums[kRows];
        UNROLL for (int i = 0; i < kRows; ++i) headers[i] = R::fetch(g.layout, a, place(i));
        while (true) {
          load(first);
          if (first == begin) {
            UNROLL for (int i = 0; i < kRows; ++i) resolved[i] = resolve(headers[i], i);
          }
          const auto add = [&](const auto& op, auto& to) {
            for_own_columns(first, [&](int i, int column, auto& columns, const auto&) {
              const Index label = resolved[i].label - first - column;
              UNROLL for (int j = 0; j < count_of(columns); ++j) {
                columns[j].is_label = R::kHasLabels && label == j * lanes;
              }
              op.add(to[i], resolved[i].sample, columns);
            });
          };
          if constexpr (C::kBothSweeps) {
            const auto op = R::first_op(a);
            typename C::FirstOp::Sums early[kRows];
            add(op, early);
            UNROLL for (int i = 0; i < kRows; ++i) {
              R::set_prior(op, wave_reduce(early[i], lanes, R::merger(op)), resolved[i]);
            }
          }
          // Summing each tile on its own shortens the chain of roundings.
          typename R::Sums pieces[kRows];
          add(a.op, pieces);
          UNROLL for (int i = 0; i < kRows; ++i) {
            sums[i] = C::kResident ? pieces[i] : a.op.merge(sums[i], pieces[i]);
          }
          if (C::kResident || first + width >= end) break;
          __syncthreads();
          first += width;
        }
        typename R::Tally tally;
        UNROLL for (int i = 0; i < kRows; ++i) {
          sums[i] = wave_reduce(sums[i], lanes, R::merger(a.op));
          const bool reports = lane == 0 && exists(i);
          if constexpr (C::kPhase == kAccumulate) {
            if (reports) R::saved_sums(g.layout, a, place(i), part) = sums[i];
          } else {
            states[i] = R::conclude(g.layout, a, scales, place(i), headers[i], resolved[i], sums[i],
                                    reports, tally);
          }
        }
        tally.add_to(totals);
        // A gradient may take its input's place in the tile, the label's score included.
        if constexpr (C::kDifferentiates && R::kHasLabels) wave_barrier();
      }
      if constexpr (C::kDifferentiates) {
        for (bool is_loaded = C::kPhase == kWhole;; is_loaded = false, first -= width) {
          if (!is_loaded) load(first);
          write(first, states);
          if (C::kResident || first == begin) break;
          __syncthreads();
        }
      }
    }

    // The distance in the tile from one of a team's rows to its next. With one lane to a team it is
    // a constant, which costs no arithmetic.
    DEVICE int row_gap() const { return kOneLane ? kWave : blockDim.y; }

    DEVICE int find_top() const {
      const int team = threadIdx.y;
      return (kOneLane ? team / kWave * kWave * (kRows - 1) : 0) + team;
    }

    // The team's row i lies in this row of the tile.
    DEVICE int down(int i) const { return top + i * row_gap(); }
    DEVICE bool exists(int i) const { return down(i) < rows; }

    // A team without a row reads the header of another, and does nothing with it.
    DEVICE Place place(int i) const { return at.advanced(exists(i) ? down(i) : 0, g.row_stride); }

    DEVICE int count_columns(Index first) const {
      return int(lesser(Index(g.tile_columns), end - first));
    }

    DEVICE Tiles<C> tiles(Index first) const {
      return {g.tile, a, at.advanced(first, g.layout.step), rows, count_columns(first)};
    }

    DEVICE void load(Index first) const {
      static_for<C::kReadsColumns ? C::kInputs : 0>(
          [&](auto k) { tiles(first).template load<kInput<decltype(k)::kValue>>(); });
      await_shared_copies();
      __syncthreads();
    }

    DEVICE typename R::Row resolve(const typename R::Header& header, int i) const {
      if constexpr (!C::kResident || !C::kReadsColumns)
        return R::resolve(g.layout, a, header, place(i));
      return R::resolve(g.layout, a, header, [&](auto k, Index label) {
        return input<decltype(k)::kValue>(find(tiles(0), i, int(label)));
      });
    }

    template <int kIndex>
    DEVICE static Real input(const Cursor& cell) {
      return R::template admit<kIndex>(Tiles<C>::template cell<kInput<kIndex>>(cell));
    }

    DEVICE Cursor find(const Tiles<C>& tile, int i, int column) const {
      return tile.moved(tile.cursor(top, 0), i * row_gap(), column);
    }

    // Calls `visit(i, column, columns, cells)` on this lane's share of each of its rows in the tile
    // at `first`. The rows advance together, so they share the loop and hide each other's waits.
    //
    // The tile has room for every team's rows. A team without one computes on whatever lies there,
    // and nothing of that is stored: it costs less than a branch round every access.
    template <class Visit>
    DEVICE void for_own_columns(Index first, const Visit& visit) const {
      const Tiles<C> tile = tiles(first);
      const int width = count_columns(first);
      Cursor at = tile.cursor(top, lane);
      int column = lane;
      const auto take = [&](auto count) {
        constexpr int kCount = decltype(count)::kValue;
        UNROLL for (int i = 0; i < kRows; ++i) {
          typename R::Column columns[kCount] = {};
          Cursor cells[kCount];
          UNROLL for (int j = 0; j < kCount; ++j) {
            cells[j] = tile.moved(at, i * row_gap(), j * lanes);
            static_for<C::kInputs>([&](auto k) {
              columns[j].x[decltype(k)::kValue] = input<decltype(k)::kValue>(cells[j]);
            });
            columns[j].index = first + column + j * lanes;
            columns[j].class_weight = R::class_weight(g.layout, a, first + column + j * lanes);
            columns[j].per_class = Real(g.layout.per_class);
          }
          visit(i, column, columns, cells);
        }
        column += kCount * lanes;
        at = tile.moved(at, 0, kCount * lanes);
      };
      NO_UNROLL while (column + (kWidth - 1) * lanes < width) take(Constant<kWidth>{});
      if (column + lanes < width) take(Constant<2>{});
      if (column < width) take(Constant<1>{});
    }

    DEVICE static auto writer(const Cursor* cells) {
      return [=](auto slot, const auto& results) {
        constexpr int kSlot = decltype(slot)::kValue;
        const auto pack = narrow<typename L::template Array<kSlot>::Type>(results);
        UNROLL for (int j = 0; j < count_of(results); ++j) {
          Tiles<C>::template cell<kSlot>(cells[j]) = pack.get(j);
        }
      };
    }

    DEVICE void write(Index first, const typename R::State (&states)[kRows]) const {
      const Tiles<C> tile = tiles(first);
      for_own_columns(first, [&](int i, int, const auto& columns, const Cursor* cells) {
        R::differentiate(a, states[i], columns, writer(cells));
      });
      UNROLL for (int i = 0; i < kRows; ++i) correct(first, i, states[i]);
      __syncthreads();
      static_for<L::kOutputs>(
          [&](auto k) { tile.template store<L::template kOutput<decltype(k)::kValue>>(); });
    }

    // Overwrites those of this lane's results that are the label's, or a void row's.
    DEVICE void correct(Index first, int i, const typename R::State& state) const {
      const Tiles<C> tile = tiles(first);
      const int width = count_columns(first);
      const Index label = state.label - first;
      if (R::is_void(state)) {
        NO_UNROLL for (int column = lane; column < width; column += lanes) {
          const Cursor cell = find(tile, i, column);
          R::template fill<1>(state, writer(&cell));
        }
      } else if (R::kHasLabels && (C::kResident || (label >= 0 && label < width)) &&
                 (int(label) & (lanes - 1)) == lane) {
        const Cursor cell = find(tile, i, int(label));
        R::store_label(state, writer(&cell));
      }
    }
  };
};

}  // namespace cupyloss
