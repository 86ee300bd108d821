// A row loss whose rows cannot be read straight into registers at full speed: short rows that are
// not whole vectors, a strided class axis, or operands that disagree on the fast axis.
//
// A block passes tiles through shared memory. A team of blockDim.x lanes, at most a wave, takes
// kRowsPerTeam of a tile's rows. kResident rows fit in one tile and are read once; longer ones are
// read again, last tile first, for the gradient.
#pragma once

#include "skeletons/rows.hip"
#include "skeletons/tiles.hip"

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
    Space<C::kRank, L::kSlots> bands;  // Groups of tile_rows rows, then the other axes.
    Place row_stride;
    i64 rows, tile_rows, tile_columns;
    TileGeometry tile[L::kSlots];
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.layout.buffers, a);
    const Index tasks = Index(g.bands.size * (C::kPhase == kWhole ? 1 : g.layout.parts.value));
    Totals totals;
    for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
      Band(g, a, C::kPhase == kDifferentiate ? tasks - 1 - task : task).run(scales, totals);
      __syncthreads();
    }
    R::template end<C::kPhase>(totals, g.layout.buffers, a);
  }

 private:
  using Cursor = typename Tiles<C>::Cursor;
  static constexpr int kWidth = 4, kRows = C::kRowsPerTeam;
  static constexpr bool kOneLane = C::kLanes == 1;
  static constexpr bool kWrites = C::kDifferentiates;

  // A block's way through tile_rows rows, or through one part of them.
  struct Band {
    const Geometry& g;
    const Arguments& a;
    // A constant makes addresses cheaper. Where it would change with the batch size, kLanes is 0.
    const int lanes = C::kLanes ? C::kLanes : blockDim.x, lane = kOneLane ? 0 : threadIdx.x;
    Place at;
    int rows;
    Index part = 0, begin = 0, end;

    DEVICE Band(const Geometry& g, const Arguments& a, Index task) : g(g), a(a) {
      end = Index(g.layout.columns);
      if constexpr (C::kPhase != kWhole) {
        part = g.layout.parts.remainder(task);
        task = g.layout.parts.quotient(task);
        begin = part * Index(g.layout.part_columns);
        end = lesser(end, begin + Index(g.layout.part_columns));
      }
      at = g.bands.locate(task);
      const Index before = (C::kRank > 1 ? g.bands.length[0].remainder(task) : task);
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
        UNROLL for (int i = 0; i < kRows; ++i) headers[i] = R::fetch(a, place(i));
        while (true) {
          load(first);
          if (first == begin) {
            UNROLL for (int i = 0; i < kRows; ++i) resolved[i] = resolve(headers[i], i);
          }
          // Summing each tile on its own shortens the chain of roundings.
          typename R::Sums pieces[kRows];
          walk(first, [&](int i, int column, auto& columns, const auto&) {
            const Index label = resolved[i].label - first - column;
            UNROLL for (int j = 0; j < count_of(columns); ++j) {
              columns[j].is_label = label == j * lanes;
            }
            a.op.add(pieces[i], resolved[i].sample, columns);
          });
          UNROLL for (int i = 0; i < kRows; ++i) {
            sums[i] = C::kResident ? pieces[i] : a.op.merge(sums[i], pieces[i]);
          }
          if (C::kResident || first + width >= end) break;
          __syncthreads();
          first += width;
        }
        typename R::Tally tally;
        UNROLL for (int i = 0; i < kRows; ++i) {
          sums[i] = wave_reduce(sums[i], lanes, R::merger(a));
          const bool reports = lane == 0 && row(i) < rows;
          if constexpr (C::kPhase == kAccumulate) {
            if (reports) R::saved_sums(g.layout, a, place(i), part) = sums[i];
          } else {
            states[i] = R::conclude(g.layout, a, scales, place(i), headers[i], resolved[i], sums[i],
                                    reports, tally);
          }
        }
        tally.add_to(totals);
        // A gradient may take its input's place in the tile, the label's score included.
        if constexpr (kWrites && R::kHasLabels) wave_barrier();
      }
      if constexpr (kWrites) {
        for (bool is_loaded = C::kPhase == kWhole;; is_loaded = false, first -= width) {
          if (!is_loaded) load(first);
          write(first, states);
          if (C::kResident || first == begin) break;
          __syncthreads();
        }
      }
    }

    // Teams of one lane have their rows a constant apart, which costs no arithmetic.
    DEVICE int row_gap() const { return kOneLane ? kWave : blockDim.y; }

    DEVICE int row(int i) const {
      const int team = threadIdx.y;
      return (kOneLane ? team / kWave * kWave * (kRows - 1) : 0) + team + i * row_gap();
    }

    // A team without a row reads the header of the first, and does nothing with it.
    DEVICE Place place(int i) const {
      return at.advanced(row(i) < rows ? row(i) : 0, g.row_stride);
    }

    DEVICE Tiles<C> tiles(Index first) const {
      return {g.tile, a, at.advanced(first, g.layout.step), rows,
              int(lesser(Index(g.tile_columns), end - first))};
    }

    DEVICE void load(Index first) const {
      static_for<C::kInputs>(
          [&](auto k) { tiles(first).template load<kInput<decltype(k)::kValue>>(); });
      await_shared_copies();
      __syncthreads();
    }

    DEVICE typename R::Row resolve(const typename R::Header& header, int i) const {
      if constexpr (!C::kResident) return R::resolve(g.layout, a, header, place(i));
      return R::resolve(g.layout, a, header, [&](Index label) {
        return widen<Real>(Tiles<C>::template cell<kFirstInput>(find(tiles(0), i, int(label))));
      });
    }

    DEVICE Cursor find(const Tiles<C>& tile, int i, int column) const {
      return tile.moved(tile.cursor(row(0), 0), i * row_gap(), column);
    }

    // Calls `visit(i, column, columns, cells)` on this lane's share of each of its rows in the tile
    // at `first`. The rows advance together, so they share the loop and hide each other's waits.
    //
    // The tile has room for every team's rows. A team without one computes on whatever lies there,
    // and nothing of that is stored: it costs less than a branch round every access.
    template <class Visit>
    DEVICE void walk(Index first, const Visit& visit) const {
      const Tiles<C> tile = tiles(first);
      Cursor at = tile.cursor(row(0), lane);
      int column = lane;
      const auto take = [&](auto count) {
        constexpr int kCount = decltype(count)::kValue;
        UNROLL for (int i = 0; i < kRows; ++i) {
          typename R::Column columns[kCount] = {};
          Cursor cells[kCount];
          UNROLL for (int j = 0; j < kCount; ++j) {
            cells[j] = tile.moved(at, i * row_gap(), j * lanes);
            static_for<C::kInputs>([&](auto k) {
              columns[j].x[decltype(k)::kValue] =
                  widen<Real>(Tiles<C>::template cell<kInput<decltype(k)::kValue>>(cells[j]));
            });
            columns[j].class_weight = a.template get<kClassWeight>((first + column + j * lanes) *
                                                                   g.layout.step[kClassWeight]);
            columns[j].per_class = Real(g.layout.per_class);
          }
          visit(i, column, columns, cells);
        }
        column += kCount * lanes;
        at = tile.moved(at, 0, kCount * lanes);
      };
      if constexpr (!C::Pass::kOneColumn) {
        NO_UNROLL while (column + (kWidth - 1) * lanes < tile.columns) take(Constant<kWidth>{});
        if (column + lanes < tile.columns) take(Constant<2>{});
      }
      if (C::Pass::kOneColumn || column < tile.columns) take(Constant<1>{});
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
      if constexpr (!(C::Pass::kOneColumn && R::kHasLabels)) {
        walk(first, [&](int i, int, const auto& columns, const Cursor* cells) {
          R::differentiate(a, states[i], columns, writer(cells));
        });
      }
      if constexpr (R::kHasLabels) {
        UNROLL for (int i = 0; i < kRows; ++i) correct(tile, i, states[i].label - first, states[i]);
      }
      __syncthreads();
      static_for<L::kOutputs>(
          [&](auto k) { tile.template store<L::template kOutput<decltype(k)::kValue>>(); });
    }

    // Overwrites those of this lane's results that the label changes.
    DEVICE void correct(const Tiles<C>& tile, int i, Index label,
                        const typename R::State& state) const {
      if (R::is_void(state)) {
        NO_UNROLL for (int column = lane; column < tile.columns; column += lanes) {
          const Cursor cell = find(tile, i, column);
          R::template fill<1>(state, writer(&cell));
        }
      } else if ((C::kResident || (label >= 0 && label < tile.columns)) &&
                 (int(label) & (lanes - 1)) == lane) {
        const Cursor cell = find(tile, i, int(label));
        R::mend(state, writer(&cell));
      }
    }
  };
};

}  // namespace cupyloss
