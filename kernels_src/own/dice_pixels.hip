// How the kernels of Dice walk over a sample's pixels, and turn their logits into probabilities.
#pragma once

#include "core/softmax.hip"
#include "core/tiles.hip"
#include "own/samples.hip"

namespace cupyloss {

enum Activation { kNoActivation, kSigmoid, kSoftmax };

// A thread's kDepth packs of kWidth pixels. A team of kLanes threads shares their classes, and each
// has kHeld of them in its registers. That window holds all classes if it kIsWhole. Otherwise the
// windows are read in turn, for each sweep anew.
//
// Where neighbouring threads would not read neighbouring packs, the block's pixels pass through a
// tile in shared memory, as its rows. The next tile is on its way while the block works on this
// one.
template <class C>
struct DicePixels {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = Offsets<L::kSlots>;
  static constexpr int kLanes = C::kLanes, kHeld = C::kHeld, kWindow = kLanes * kHeld;
  static constexpr int kWidth = C::kWidth, kPixels = C::kDepth * kWidth;
  static constexpr int kLogits = kInput<0>, kTargets = kInput<1>;
  static constexpr bool kIsSoftmax = C::Op::kActivation == kSoftmax;

  struct Geometry {
    Buffers buffers;
    Labels labels;
    Space<1, L::kSlots> samples;
    Space<C::kRank, L::kSlots> packs;  // Of one sample. If kIsTiled, each is a tile.
    Place pixel_step, class_step;
    Divisor parts;
    i64 part_packs;
    Divisor windows;
    i64 run_pixels;  // Along the fastest axis.
    TileGeometry tile[L::kSlots];
  };

  // Past the last class, the logits are -inf.
  struct Window {
    Index first;
    Real x[kHeld][kPixels], t[kHeld][kPixels];
  };

  // One class of all the pixels. A pixel whose label is ignored has p and t of 0. A mask may ignore
  // one class alone, which keeps its p: through a softmax its logit still moves the others.
  struct Plane {
    Real p[kPixels], t[kPixels];
    Real other[kPixels];  // 1 - p. With labels, it need be right only for the label's class.
    bool counts[kPixels];
  };

  const Geometry& g;
  const Arguments& a;
  const Index classes = Index(g.labels.count), lane = threadIdx.x % kLanes;
  const Tiles<C> tiles;
  Place at[C::kDepth];
  typename Tiles<C>::Cursor cell[C::kDepth];  // Of the lane's first class.
  bool exists[C::kDepth];
  Index label[kPixels];  // Or kIgnored, or kOutOfRange.
  Real top[kPixels], per_total[kPixels];
  Real rest[kPixels];  // One less the probability of the label, or with masks of the top class.
  Window whole;

  // Calls `visit(pixels)` as often in every thread of a block. With `ignores_all`, none counts.
  template <class Visit>
  DEVICE static void for_each(const Geometry& g, const Arguments& a, Index task, bool ignores_all,
                              const Visit& visit) {
    constexpr int kStep = C::kIsTiled ? 1 : C::kTeams * C::kDepth;
    const Place sample = g.samples.locate(g.parts.quotient(task));
    const Index begin = g.parts.remainder(task) * Index(g.part_packs);
    const Index end = lesser(begin + Index(g.part_packs), Index(g.packs.size));
    if (begin >= end) return;
    // With tiles, a round before the first only starts to load.
    NO_UNROLL for (Index first = begin - C::kIsTiled; first < end; first += kStep) {
      DicePixels pixels(g, a, sample, greater(first, begin), end);
      i64 labels[kPixels] = {};
      if (first >= begin) pixels.fetch(labels);
      if constexpr (C::kIsTiled) {
        __syncthreads();
        if (first + 1 < end) load_tiles(tiles_at(g, a, sample, first + 1));
        if (first < begin) continue;
      }
      pixels.resolve(labels, ignores_all);
      if constexpr (kIsSoftmax) pixels.normalise();
      visit(pixels);
    }
  }

  DEVICE Window window(Index first) const { return C::kIsWhole ? whole : read(first); }

  template <class Visit>
  DEVICE void for_each_window(const Visit& visit) const {
    NO_UNROLL for (Index first = 0; first < (C::kIsWhole ? 1 : classes); first += kWindow) {
      visit(window(first));
    }
  }

  // Calls `visit(window, j)` for each of this lane's places in each window.
  template <class Visit>
  DEVICE void sweep(const Visit& visit) const {
    for_each_window(
        [&](const Window& window) { UNROLL for (int j = 0; j < kHeld; ++j) visit(window, j); });
  }

  DEVICE Index class_at(const Window& window, int j) const {
    return window.first + j * kLanes + lane;
  }

  // The subtraction is done once for all j, which leaves a comparison with a constant.
  DEVICE bool is_label(const Window& window, int j, int i) const {
    return keep(label[i] - class_at(window, 0)) == j * kLanes;
  }

  DEVICE bool has(const Window& window, int j) const {
    return (C::kIsWhole && (kLanes == 1 || j < kHeld - 1)) || class_at(window, j) < classes;
  }

  DEVICE Plane plane(const Window& window, int j) const {
    Plane plane;
    UNROLL for (int i = 0; i < kPixels; ++i) {
      Real &p = plane.p[i] = window.x[j][i], &t = plane.t[i] = window.t[j][i];
      if constexpr (kIsSoftmax) {
        const Real term = exponential(p - top[i]);
        p = term * per_total[i];
        plane.other[i] = C::kByLabels ? rest[i] : (1 - term) * per_total[i] + rest[i];
      } else if constexpr (C::Op::kActivation == kSigmoid) {
        const Logistic<Real> z(p);
        p = z.flipped ? z.unlikely : z.likely;
        plane.other[i] = z.flipped ? z.likely : z.unlikely;
      } else {
        plane.other[i] = 1 - p;
      }
      plane.counts[i] = label[i] != kIgnored;
      if constexpr (C::kByLabels) {
        t = Real(is_label(window, j, i));
      } else {
        plane.counts[i] &= !(C::kIgnores && t == Real(g.labels.ignore_index));
        t = plane.counts[i] ? Probability::admit<typename L::template Array<kTargets>::Type>(t) : 0;
      }
      if (C::kByLabels && label[i] < 0) p = plane.counts[i] ? not_a_number<Real>() : Real(0);
    }
    return plane;
  }

  // Of the lane's class j in `window`.
  template <int kSlot>
  DEVICE void store(const Window& window, int j, const Real (&values)[kPixels]) const {
    using Array = typename L::template Array<kSlot>;
    if constexpr (Array::kPresent && C::kIsTiled) {
      // The tile has room for pixels that do not exist, and they go no further.
      const auto pack = narrow<typename Array::Type>(values);
      UNROLL for (int i = 0; i < kPixels; ++i) in_tile<kSlot>(i, j) = pack.get(i);
    } else if constexpr (Array::kPresent) {
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        Real own[kWidth];
        UNROLL for (int k = 0; k < kWidth; ++k) own[k] = values[i * kWidth + k];
        const auto pack = narrow<typename Array::Type>(own);
        char* const to = find<kSlot>(i, class_at(window, j));
        if (exists[i]) Array::store(to, g.pixel_step[kSlot], pack);
      }
    }
  }

  // Follows the last `store`.
  DEVICE void flush() const {
    if constexpr (C::kIsTiled) {
      __syncthreads();
      tiles.template store<kGradient<0>>();
      tiles.template store<kGradient<1>>();
    }
  }

 private:
  static constexpr int kIgnored = -1, kOutOfRange = -2;

  DEVICE DicePixels(const Geometry& g, const Arguments& a, const Place& sample, Index first,
                    Index end)
      : g(g), a(a), tiles(tiles_at(g, a, sample, first)) {
    UNROLL for (int i = 0; i < C::kDepth; ++i) {
      const int own = threadIdx.x / kLanes + i * C::kTeams;
      if constexpr (C::kIsTiled) {
        exists[i] = own < tiles.rows;
        at[i] = tiles.corner.advanced(exists[i] ? own : 0, g.pixel_step);
        cell[i] = i ? tiles.moved(cell[0], i * C::kTeams, 0) : tiles.cursor(own, int(lane));
      } else {
        exists[i] = first + own < end;
        at[i] = g.packs.locate(lesser(first + own, end - 1), sample);
      }
    }
  }

  DEVICE static Tiles<C> tiles_at(const Geometry& g, const Arguments& a, const Place& sample,
                                  Index number) {
    constexpr Index kHeight = C::kTeams * kPixels;
    const Index before = C::kRank > 1 ? g.packs.length[0].remainder(number) : number;
    const Index rows = lesser(kHeight, Index(g.run_pixels) - before * kHeight);
    return {g.tile, a, g.packs.locate(number, sample), int(rows), int(g.labels.count)};
  }

  DEVICE static void load_tiles(const Tiles<C>& tiles) {
    tiles.template load<kLogits>();
    if constexpr (!C::kByLabels) tiles.template load<kTargets>();
  }

  DEVICE void fetch(i64 (&labels)[kPixels]) {
    if constexpr (C::kByLabels) load<kTargets>(0, labels);
    if constexpr (C::kIsTiled) {
      await_shared_copies();
      __syncthreads();
    }
    if constexpr (C::kIsWhole) whole = read(0);
  }

  DEVICE void resolve(const i64 (&labels)[kPixels], bool ignores_all) {
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const bool is_ignored = ignores_all || !exists[i / kWidth] ||
                              (C::kByLabels && g.labels.template ignores<C>(labels[i]));
      label[i] = is_ignored ? kIgnored : g.labels.lacks(labels[i]) ? kOutOfRange : Index(labels[i]);
    }
  }

  template <int kSlot>
  DEVICE auto& in_tile(int i, int j) const {
    return Tiles<C>::template cell<kSlot>(tiles.moved(cell[i], 0, j * kLanes));
  }

  template <int kSlot>
  DEVICE char* find(int i, Index c) const {
    return a.address[kSlot] + at[i].advanced(c, g.class_step)[kSlot];
  }

  template <int kSlot, class Number>
  DEVICE void load(Index c, Number (&values)[kPixels]) const {
    UNROLL for (int i = 0; i < C::kDepth; ++i) {
      const auto pack =
          L::template Array<kSlot>::template load<kWidth>(find<kSlot>(i, c), g.pixel_step[kSlot]);
      UNROLL for (int k = 0; k < kWidth; ++k) values[i * kWidth + k] = widen<Number>(pack.get(k));
    }
  }

  template <int kSlot>
  DEVICE void read_class(const Window& window, int j, Real (&values)[kPixels]) const {
    if constexpr (C::kIsTiled) {
      UNROLL for (int i = 0; i < kPixels; ++i) {
        values[i] = has(window, j) ? widen<Real>(in_tile<kSlot>(i, j)) : Real(0);
      }
    } else {
      load<kSlot>(has(window, j) ? class_at(window, j) : 0, values);
    }
  }

  DEVICE Window read(Index first) const {
    Window window{first};
    UNROLL for (int j = 0; j < kHeld; ++j) {
      read_class<kLogits>(window, j, window.x[j]);
      if constexpr (!C::kByLabels) read_class<kTargets>(window, j, window.t[j]);
      UNROLL for (Real& x : window.x[j]) x = has(window, j) ? x : -infinity<Real>();
    }
    return window;
  }

  DEVICE void normalise() {
    Softmax<Real> sums[kPixels];
    sweep([&](const Window& window, int j) {
      UNROLL for (int i = 0; i < kPixels; ++i) sums[i].top = maximum(sums[i].top, window.x[j][i]);
    });
    UNROLL for (int i = 0; i < kPixels; ++i) {
      top[i] = wave_reduce(sums[i].top, kLanes, [](Real x, Real y) { return maximum(x, y); });
    }
    Real total[kPixels] = {}, others[kPixels] = {};
    sweep([&](const Window& window, int j) {
      UNROLL for (int i = 0; i < kPixels; ++i) {
        const Real term = sums[i].add(window.x[j][i] - top[i]);
        total[i] += term;
        if (!is_label(window, j, i)) others[i] += term;
      }
    });
    UNROLL for (int i = 0; i < kPixels; ++i) {
      if constexpr (C::kByLabels) {
        per_total[i] = reciprocal(wave_sum(total[i], kLanes));
        rest[i] = wave_sum(others[i], kLanes) * per_total[i];
      } else {
        const Softmax<Real> all{top[i], wave_sum(sums[i].ties, kLanes),
                                wave_sum(sums[i].rivals, kLanes)};
        per_total[i] = reciprocal(all.total());
        rest[i] = all.rest() * per_total[i];
      }
    }
  }
};

}  // namespace cupyloss
