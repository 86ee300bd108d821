// One less the mean structural similarity (SSIM) of each plane of two images, and its gradient.
//
// Each position has a Gaussian window. With s = x + y and d = x - y, the window's loss is
// 1 - (1 - a) (1 - b), where
//
//   a = 2 mean(d)^2 / (mean(s)^2 + mean(d)^2 + 2 C1),   b = 2 var(d) / (var(s) + var(d) + 2 C2).
//
// So nearly equal images keep the digits of their small loss. Nearly flat images keep theirs
// because every variance is summed about a pixel of its own window, where E[x^2] - E[x]^2 would
// cancel.
//
// The window is separable. The value takes one filter down the columns and one along the rows, and
// the gradient takes the same two backwards. One launch does all four, and writes no map between
// them: SsimStream for the usual windows, and SsimLoops for any other. SsimMeans then adds up the
// tiles of each plane.
#pragma once

#include "own/samples.hip"

namespace cupyloss {

template <class Real>
struct Moments {
  Real mean, variance;

  // Adds a part of the window to sums that are taken about `origin`.
  DEVICE void add(Real weight, const Moments& part, Real origin) {
    const Real offset = part.mean - origin;
    mean += weight * offset;
    variance += weight * (offset * offset + part.variance);
  }

  DEVICE Moments about(Real origin) const { return {origin + mean, variance - mean * mean}; }
};

// Adding it changes no number, so the compiler drops the addition. It cannot drop one of +0.
template <class Real>
constexpr Real kNothing = Real(-0.0);

// The gradient at a pixel, as a function of that pixel. It is linear, so the windows that cover a
// pixel can be summed before the pixel is looked at.
template <class Real>
struct Pull {
  static constexpr int kTerms = 3;
  Real term[kTerms];

  DEVICE Real at(Real s, Real d) const { return term[0] + term[1] * d + term[2] * (s - d); }
};

// The planner has dealt with the two axes.
template <class P, int kSide, bool kPads, int, int>
struct Ssim {
  using Real = typename P::Real;
  static constexpr int kWindow = kSide, kRadius = kSide / 2;
  static constexpr int kBorder = kPads ? 0 : kRadius;  // No window has its centre there.

  Real unit;    // A power of two that brings the range of the pixels near 1.
  Real c1, c2;  // In that unit.
  Real peak, decay;

  DEVICE Real weight(int offset) const {
    return peak * exponential(-decay * (Real(offset) * Real(offset)));
  }

  struct Window {
    Real loss;
    Pull<Real> pull;  // Half the slope by x, in `unit`.
  };

  DEVICE Window compare(const Moments<Real>& s, const Moments<Real>& d) const {
    const Real per_means = reciprocal(s.mean * s.mean + (d.mean * d.mean + 2 * c1));
    const Real per_variances = reciprocal(s.variance + d.variance + 2 * c2);
    const Real a = 2 * d.mean * d.mean * per_means, b = 2 * d.variance * per_variances;
    // These are 1 - a and 1 - b, which would cancel against a black or a flat target.
    const Real other = s.mean - d.mean;
    const Real luminance = (other * (s.mean + d.mean) + 2 * c1) * per_means;
    const Real structure = ((s.variance - d.variance) + 2 * c2) * per_variances;
    const Real both = 2 * luminance * structure;
    const Real by_d = both * per_variances, by_other = -luminance * b * per_variances;
    const Real by_means = (both * d.mean - structure * a * other) * per_means;
    return {a + b * luminance, {{by_means - by_d * d.mean - by_other * other, by_d, by_other}}};
  }
};

template <class Index>
struct Span {
  Index begin, end;

  DEVICE bool has(Index i) const { return i >= begin && i < end; }
  DEVICE Span widened(Index by) const { return {begin - by, end + by}; }
  DEVICE Span within(const Span& other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
};

// A block's rectangle of one plane. The loss is symmetric, so x is the input C::kBy, whose gradient
// is written, and y is the other.
template <class C>
struct SsimTile {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = Offsets<L::kSlots>;
  static constexpr int kX = kInput<C::kBy>, kY = kInput<1 - C::kBy>, kResult = kGradient<C::kBy>;
  using X = typename L::template Array<kX>;
  using Y = typename L::template Array<kY>;
  using Result = typename L::template Array<kResult>;

  // One axis of a plane. Tile i begins at `i * size + lead`, but the first and the last reach to
  // the ends.
  struct Cuts {
    i64 length, size, lead;
    Divisor count;
    Place step;

    DEVICE Span<Index> all() const { return {0, Index(length)}; }
    DEVICE Span<Index> centres() const { return all().widened(-C::Op::kBorder); }
    DEVICE Span<Index> tile(Index i) const {
      const Index begin = i * Index(size) + Index(lead);
      return {i ? begin : 0, i + 1 < Index(count.value) ? begin + Index(size) : Index(length)};
    }
  };

  struct Geometry {
    Buffers buffers;
    Space<C::kRank, L::kSlots> planes;
    Space<C::kFoldedRank, L::kSlots> folded;  // The planes that share one of a broadcast x.
    Divisor plane_count;
    Cuts rows, columns;
    i64 windows;  // Of a plane.
  };

  // As it was loaded. To widen it would be to wait for it.
  struct Pixel {
    typename X::Type x;
    typename Y::Type y;

    DEVICE Real sum(Real unit) const { return widen<Real>(x) * unit + widen<Real>(y) * unit; }
    DEVICE Real difference(Real unit) const { return (widen<Real>(x) - widen<Real>(y)) * unit; }
  };

  const Geometry& g;
  const Arguments& a;
  Place plane;
  Span<Index> rows, columns;

  // `visit(tile)` returns this thread's share of the tile's loss. Neighbouring blocks take the same
  // tile of neighbouring planes, which with channels last lie in the same lines of the cache.
  template <class Visit>
  DEVICE static void for_each(const Geometry& g, const Arguments& a, const Visit& visit) {
    const Index tiles = Index(g.rows.count.value * g.columns.count.value);
    NO_UNROLL for (Index task = blockIdx.x; task < tiles * Index(g.planes.size);
                   task += gridDim.x) {
      const Index plane = g.plane_count.remainder(task), tile = g.plane_count.quotient(task);
      const double own =
          visit(SsimTile{g, a, g.planes.locate(plane), g.rows.tile(g.columns.count.quotient(tile)),
                         g.columns.tile(g.columns.count.remainder(tile))});
      if constexpr (C::kAddsLosses) {
        const double loss = block_reduce(own, [](double x, double y) { return x + y; });
        double* const partials = a.template buffer<double>(g.buffers.partials);
        if (threadIdx.x == 0) partials[plane * tiles + tile] = loss / double(g.windows);
      }
      __syncthreads();
    }
  }

  template <int kSlot>
  DEVICE char* find(Index row, Index column) const {
    return a.address[kSlot] + plane[kSlot] + row * g.rows.step[kSlot] +
           column * g.columns.step[kSlot];
  }

  // What turns a pull into a gradient. A 0 must win over NaN.
  DEVICE Real flow() const {
    const auto scales = L::scales(g.buffers, a);
    const Samples<C> sample{a, scales, plane};
    return sample.has_no_gradient() ? 0 : sample.upstream() * (2 * a.op.unit / Real(g.windows));
  }

  // Reads down a column, with zeros outside the plane.
  struct Reader {
    const char *x, *y;
    Index row, height;

    DEVICE Reader(const SsimTile& tile, Index row, Index column)
        : x(tile.template find<kX>(row, column)),
          y(tile.template find<kY>(row, column)),
          row(row),
          height(tile.g.columns.all().has(column) ? Index(tile.g.rows.length) : 0) {}

    DEVICE Pixel next(const Geometry& g) {
      Pixel pixel{};
      if (Unsigned<sizeof(Index)>(row++) < Unsigned<sizeof(Index)>(height)) {
        pixel = {X::read(x), Y::read(y)};
      }
      x += g.rows.step[kX];
      y += g.rows.step[kY];
      return pixel;
    }
  };
};

// A block streams down a strip, kBatch rows at a time. For the two filters down the columns, a
// thread has one column, and keeps what it needs of earlier rows in registers. For the two along
// the rows, it has one cell: kBatch neighbours in one row. Shared memory lies between those roles.
//
// A strip's results are wrong within two radii of its sides, unless the plane ends there. So strips
// overlap, and the tile is what is left.
template <class C>
struct SsimStream {
  using Tile = SsimTile<C>;
  using Geometry = typename Tile::Geometry;
  using Arguments = typename Tile::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const SsimStream block(a);
    block.clear_margins();
    Tile::for_each(g, a, [&](const Tile& tile) { return block.stream(tile); });
  }

 private:
  static constexpr int kWindow = C::Op::kWindow, kRadius = C::Op::kRadius, kBatch = C::kRows;
  static constexpr int kReach = kWindow + kBatch - 1;  // Of the windows of a batch or a cell.
  static constexpr int kMargin = (kRadius + kBatch - 1) / kBatch;  // In cells.
  static constexpr int kTerms = Pull<Real>::kTerms;
  static constexpr bool kHasGradient = Tile::Result::kPresent;

  // The maps in shared memory. The filtered pulls take the place of the moments.
  enum Map { kSums = 0, kDifferences = 2, kPulls = 4, kFiltered = 0 };
  static constexpr int kMaps = kPulls + kHasGradient * kTerms;

  struct alignas(kBatch * sizeof(Real)) Cell {
    Real of[kBatch];
  };

  // Shared memory has a stack of cells for every kBatch columns, with each row of each map. With an
  // odd number of cells in a stack, neither role has a conflict of banks.
  static constexpr int kStack = kMaps * kBatch + 1;

  Real weights[kRadius + 1];
  const int stacks = blockDim.x / kBatch;
  const int cell_row = threadIdx.x / stacks, cell_stack = threadIdx.x % stacks;
  // Every access is at a constant distance after one of these, and so needs no register of its own.
  Cell* const cells = as<Cell>(dynamic_shared()) + (cell_stack * kStack + cell_row);
  Real* const own_column =
      as<Real>(dynamic_shared()) + (threadIdx.x / kBatch * kStack * kBatch + threadIdx.x % kBatch);

  DEVICE explicit SsimStream(const Arguments& a) {
    UNROLL for (int i = 0; i <= kRadius; ++i) weights[i] = a.op.weight(i);
  }

  DEVICE Real weight(int tap) const { return weights[greater(tap - kRadius, kRadius - tap)]; }

  DEVICE Real& in_column(int map, int row) const {
    return own_column[(kMargin * kStack + map * kBatch + row) * kBatch];
  }

  DEVICE Cell& cell(int map, int to_the_right = 0) const {
    return cells[(kMargin + to_the_right) * kStack + map * kBatch];
  }

  DEVICE void clear_margins() const {
    Cell* const all = as<Cell>(dynamic_shared());
    NO_UNROLL for (int i = threadIdx.x; i < kMargin * kStack; i += blockDim.x) {
      all[i] = all[(kMargin + stacks) * kStack + i] = Cell{};
    }
  }

  // All of a map that the windows of this thread's cell cover.
  DEVICE void read_row(int map, Real (&values)[kReach]) const {
    Cell near[2 * kMargin + 1];
    UNROLL for (int i = -kMargin; i <= kMargin; ++i) near[kMargin + i] = cell(map, i);
    UNROLL for (int i = 0; i < kReach; ++i) {
      const int place = kMargin * kBatch - kRadius + i;
      values[i] = near[place / kBatch].of[place % kBatch];
    }
  }

  // The moments of kBatch neighbouring windows. They share an origin that lies in all of them, and
  // so the squares about it.
  template <class Part>
  DEVICE void filter(const Part& part, Moments<Real> (&windows)[kBatch]) const {
    const Real origin = part((kReach - 1) / 2).mean;
    UNROLL for (int i = 0; i < kBatch; ++i) {
      Moments<Real> sums{kNothing<Real>, kNothing<Real>};
      UNROLL for (int tap = 0; tap < kWindow; ++tap) sums.add(weight(tap), part(i + tap), origin);
      windows[i] = sums.about(origin);
    }
  }

  DEVICE void filter_column(const Real (&pixels)[kReach], int map) const {
    Moments<Real> windows[kBatch];
    filter([&](int i) { return Moments<Real>{pixels[i], kNothing<Real>}; }, windows);
    UNROLL for (int row = 0; row < kBatch; ++row) {
      in_column(map, row) = windows[row].mean;
      in_column(map + 1, row) = windows[row].variance;
    }
  }

  DEVICE void filter_row(int map, Moments<Real> (&windows)[kBatch]) const {
    Real means[kReach], variances[kReach];
    read_row(map, means);
    read_row(map + 1, variances);
    filter([&](int i) { return Moments<Real>{means[i], variances[i]}; }, windows);
  }

  // Returns the loss of the cell's windows that belong to the tile, and leaves the pulls of all.
  DEVICE Real compare(const Tile& tile, Index row, Index first_column) const {
    Moments<Real> s[kBatch], d[kBatch];
    filter_row(kSums, s);
    filter_row(kDifferences, d);
    Real loss = 0;
    Cell pulls[kTerms];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const auto window = tile.a.op.compare(s[i], d[i]);
      const Index column = first_column + i;
      const bool exists = tile.g.rows.centres().has(row) && tile.g.columns.centres().has(column);
      loss += select(exists && tile.columns.has(column), window.loss, Real(0));
      UNROLL for (int k = 0; k < kTerms; ++k) {
        pulls[k].of[i] = select(exists, window.pull.term[k], Real(0));
      }
    }
    UNROLL for (int k = 0; k < kTerms && kHasGradient; ++k) cell(kPulls + k) = pulls[k];
    return tile.rows.has(row) ? loss : 0;
  }

  DEVICE void spread_along_row() const {
    UNROLL for (int k = 0; k < kTerms; ++k) {
      Real pulls[kReach];
      read_row(kPulls + k, pulls);
      Cell sums;
      UNROLL for (int i = 0; i < kBatch; ++i) {
        sums.of[i] = kNothing<Real>;
        UNROLL for (int tap = 0; tap < kWindow; ++tap) sums.of[i] += weight(tap) * pulls[i + tap];
      }
      cell(kFiltered + k) = sums;
    }
  }

  // Adds a row of the batch to the `open` sums of the pixels that its windows cover, and returns
  // the topmost, which is now complete. Each sum moves up a place as it is added to.
  DEVICE Pull<Real> spread_down_column(int row, Pull<Real> (&open)[kWindow - 1]) const {
    Pull<Real> complete;
    UNROLL for (int k = 0; k < kTerms; ++k) {
      const Real pull = in_column(kFiltered + k, row);
      complete.term[k] = open[0].term[k] + weight(0) * pull;
      UNROLL for (int tap = 1; tap < kWindow - 1; ++tap) {
        open[tap - 1].term[k] = open[tap].term[k] + weight(tap) * pull;
      }
      open[kWindow - 2].term[k] = weight(kWindow - 1) * pull;
    }
    return complete;
  }

  DEVICE double stream(const Tile& tile) const {
    const Geometry& g = tile.g;
    const Real unit = tile.a.op.unit, flow = kHasGradient ? tile.flow() : 0;
    const Index left = tile.columns.begin ? tile.columns.begin - 2 * kRadius : 0;
    const Index column = left + Index(threadIdx.x);
    // With or without a gradient, a row has the same place in its batch, and so the same roundings.
    const Index top = tile.rows.begin - (kHasGradient ? kRadius : kRadius % kBatch);
    const Index bottom = tile.rows.end + kHasGradient * kRadius;
    const Span<Index> written = tile.columns.has(column) ? tile.rows : Span<Index>{};
    char* result = tile.template find<Tile::kResult>(top - kRadius, column);

    typename Tile::Reader reader(tile, top - kRadius, column);
    typename Tile::Pixel coming[kReach];
    UNROLL for (auto& pixel : coming) pixel = reader.next(g);
    Real s[kReach], d[kReach];
    const auto take = [&](int i) {
      s[i] = coming[i].sum(unit);
      d[i] = coming[i].difference(unit);
    };
    UNROLL for (int i = 0; i < kWindow - 1; ++i) take(i);

    Pull<Real> open[kWindow - 1] = {};
    double loss = 0;
    NO_UNROLL for (Index row = top; row < bottom; row += kBatch) {
      UNROLL for (int i = kWindow - 1; i < kReach; ++i) take(i);
      UNROLL for (int i = kWindow - 1; i < kReach; ++i) coming[i] = reader.next(g);
      filter_column(s, kSums);
      filter_column(d, kDifferences);
      __syncthreads();
      loss += compare(tile, row + cell_row, left + cell_stack * kBatch);
      __syncthreads();
      if constexpr (kHasGradient) {
        spread_along_row();
        __syncthreads();
        UNROLL for (int i = 0; i < kBatch; ++i, result += g.rows.step[Tile::kResult]) {
          const Real gradient = times(flow, spread_down_column(i, open).at(s[i], d[i]));
          if (written.has(row + i - kRadius)) Tile::Result::put(result, gradient);
        }
      }
      UNROLL for (int i = 0; i < kWindow - 1; ++i) s[i] = s[i + kBatch], d[i] = d[i + kBatch];
    }
    return loss;
  }
};

// For a window of any size, at several times the work: each filter is a loop, and only the gradient
// stays in registers. There it can also be summed over planes, as that of a broadcast input must.
// A thread has one column of the tile, which has at most C::kRows rows.
template <class C>
struct SsimLoops {
  using Tile = SsimTile<C>;
  using Geometry = typename Tile::Geometry;
  using Arguments = typename Tile::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    Tile::for_each(g, a, [&](const Tile& first) {
      double loss = 0;
      Real gradient[C::kRows] = {};
      NO_UNROLL for (Index i = 0; i < Index(g.folded.size); ++i) {
        add({g, a, g.folded.locate(i, first.plane), first.rows, first.columns}, loss, gradient);
      }
      const Index column = first.columns.begin + Index(threadIdx.x);
      UNROLL for (int i = 0; i < C::kRows && kHasGradient; ++i) {
        const Index row = first.rows.begin + i;
        if (first.rows.has(row) && first.columns.has(column)) {
          Tile::Result::put(first.template find<Tile::kResult>(row, column), gradient[i]);
        }
      }
      return loss;
    });
  }

 private:
  static constexpr int kRadius = C::Op::kRadius, kTerms = Pull<Real>::kTerms;
  static constexpr bool kHasGradient = Tile::Result::kPresent;

  struct Pair {
    Moments<Real> s, d;

    DEVICE void add(Real weight, const Pair& part, const Pair& origin) {
      s.add(weight, part.s, origin.s.mean);
      d.add(weight, part.d, origin.d.mean);
    }
    DEVICE Pair about(const Pair& origin) const {
      return {s.about(origin.s.mean), d.about(origin.d.mean)};
    }
  };

  DEVICE static Pair next(const Tile& tile, typename Tile::Reader& reader) {
    const auto pixel = reader.next(tile.g);
    return {{pixel.sum(tile.a.op.unit), 0}, {pixel.difference(tile.a.op.unit), 0}};
  }

  DEVICE static Pair pixel(const Tile& tile, Index row, Index column) {
    typename Tile::Reader reader(tile, row, column);
    return next(tile, reader);
  }

  // Each thread has one of `columns`, and gets `take(weight, value)` for every column of its
  // window. The values come a block at a time: `make(some)` returns this thread's one of `some`.
  template <class Make, class Take>
  DEVICE static void filter_row(const Tile& tile, const Span<Index>& columns, const Make& make,
                                const Take& take) {
    using Value = decltype(make(columns));
    Value* const shared = as<Value>(dynamic_shared());
    const Index own = columns.begin + Index(threadIdx.x), threads = blockDim.x;
    const Span<Index> all = columns.widened(kRadius);
    NO_UNROLL for (Index first = all.begin; first < all.end; first += threads) {
      const Span<Index> some = all.within({first, first + threads});
      const Value value = make(some);
      shared[threadIdx.x] = value;
      __syncthreads();
      const Span<Index> taps = some.within({own - kRadius, own + kRadius + 1});
      NO_UNROLL for (Index i = taps.begin; i < taps.end; ++i) {
        take(tile.a.op.weight(int(i - own)), shared[i - first]);
      }
      __syncthreads();
    }
  }

  DEVICE static Pair filter_column(const Tile& tile, Index row, Index column) {
    const Pair origin = pixel(tile, row, column);
    typename Tile::Reader reader(tile, row - kRadius, column);
    Pair sums{};
    NO_UNROLL for (int i = -kRadius; i <= kRadius; ++i) {
      sums.add(tile.a.op.weight(i), next(tile, reader), origin);
    }
    return sums.about(origin);
  }

  // Compares this thread's window among `columns`, and adds its loss if it belongs to the tile.
  DEVICE static Pull<Real> compare(const Tile& tile, Index row, const Span<Index>& columns,
                                   double& loss) {
    const Index column = columns.begin + Index(threadIdx.x);
    const Pair origin = pixel(tile, row, column);
    Pair sums{};
    filter_row(
        tile, columns,
        [&](const Span<Index>& some) {
          return filter_column(tile, row, some.begin + Index(threadIdx.x));
        },
        [&](Real weight, const Pair& part) { sums.add(weight, part, origin); });
    if (!columns.within(tile.g.columns.centres()).has(column)) return {};
    const Pair moments = sums.about(origin);
    const auto window = tile.a.op.compare(moments.s, moments.d);
    if (tile.rows.has(row) && tile.columns.has(column)) loss += window.loss;
    return window.pull;
  }

  DEVICE static void add(const Tile& tile, double& loss, Real (&gradient)[C::kRows]) {
    const Span<Index> rows =
        tile.rows.widened(kHasGradient * kRadius).within(tile.g.rows.centres());
    if constexpr (kHasGradient) {
      const Real flow = tile.flow();
      Pair pixels[C::kRows];
      typename Tile::Reader reader(tile, tile.rows.begin, tile.columns.begin + Index(threadIdx.x));
      UNROLL for (Pair& own : pixels) own = next(tile, reader);
      NO_UNROLL for (Index row = rows.begin; row < rows.end; ++row) {
        Pull<Real> sum{};
        filter_row(
            tile, tile.columns,
            [&](const Span<Index>& some) { return compare(tile, row, some, loss); },
            [&](Real weight, const Pull<Real>& pull) {
              UNROLL for (int k = 0; k < kTerms; ++k) sum.term[k] += weight * pull.term[k];
            });
        UNROLL for (int i = 0; i < C::kRows; ++i) {
          const int offset = int(tile.rows.begin - row) + i;
          if (offset < -kRadius || offset > kRadius) continue;
          const Real slope = sum.at(pixels[i].s.mean, pixels[i].d.mean);
          gradient[i] += times(flow, tile.a.op.weight(offset) * slope);
        }
      }
    } else {
      NO_UNROLL for (Index row = rows.begin; row < rows.end; ++row) {
        compare(tile, row, tile.columns, loss);
      }
    }
  }
};

// A wave adds up the tiles of each plane.
template <class C>
struct SsimMeans {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Index = typename C::Index;

  struct Geometry {
    Buffers buffers;
    Space<C::kRank, L::kSlots> planes;
    i64 tiles;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    Totals totals;
    for_each_task_of_wave(Index(g.planes.size), [&](Index plane) {
      const double* const tiles = a.template buffer<double>(g.buffers.partials) + plane * g.tiles;
      double loss = 0;
      for (i64 i = threadIdx.x % kWave; i < g.tiles; i += kWave) loss += tiles[i];
      loss = wave_sum(loss);
      if (threadIdx.x % kWave == 0) {
        Samples<C>{a, scales, g.planes.locate(plane)}.report(loss, totals);
      }
    });
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }
};

}  // namespace cupyloss
