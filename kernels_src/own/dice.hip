// Dice and Tversky loss, in three launches. DiceSums adds up each class's hits and errors over
// parts of a sample. DiceRatios turns those into losses, and into the slopes by the two sums. With
// them, DiceGradient reads the logits again.
//
// The loss is 2 errors / (2 errors + 2 hits + smooth), where a pixel with probability p and target
// t has p t hits, and alpha p (1 - t) + beta t (1 - p) errors. So a nearly perfect mask keeps its
// digits, which one less the usual ratio would not.
#pragma once

#include "core/softmax.hip"
#include "own/samples.hip"

namespace cupyloss {

enum Activation { kNoActivation, kSigmoid, kSoftmax };

template <class P, int kKind, bool kSquares, bool kPerSample>
struct Dice {
  using Real = typename P::Real;
  static constexpr int kActivation = kKind;

  Real alpha, beta, smooth;

  struct Errors {
    Real value, by_p, by_t;
  };

  DEVICE Errors on_label(Real p, Real other) const {
    if constexpr (kSquares) return errors(p, other, 1);
    return {beta * other, -beta};
  }

  DEVICE Errors off_label(Real p) const {
    return kSquares ? Errors{alpha * p * p, 2 * alpha * p} : Errors{alpha * p, alpha};
  }

  // `other` is 1 - p.
  DEVICE Errors errors(Real p, Real other, Real t) const {
    if constexpr (kSquares) {
      const Real miss = t == 1 ? -other : p - t, mix = alpha * p - beta * t;
      return {miss * mix, mix + alpha * miss, -mix - beta * miss};
    }
    return {alpha * p * (1 - t) + beta * t * other, alpha * (1 - t) - beta * t,
            beta * other - alpha * p};
  }
};

// Two sums of a class in a sample, or the slopes by them.
template <class Real>
struct alignas(2 * sizeof(Real)) Overlap {
  Real hits = 0, errors = 0;
};

// A thread's kDepth packs of kWidth pixels. A team of kLanes threads shares their classes.
template <class C>
struct DicePixels {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = Offsets<L::kSlots>;
  static constexpr int kLanes = C::kLanes, kWidth = C::kWidth, kPixels = C::kDepth * kWidth;
  static constexpr int kLogits = kInput<0>, kTargets = kInput<1>, kBatch = 4;
  static constexpr bool kIsSoftmax = C::Op::kActivation == kSoftmax;

  struct Geometry {
    Buffers buffers;
    Labels labels;
    Space<1, L::kSlots> samples;
    Space<C::kRank, L::kSlots> packs;  // Of one sample.
    Place pixel_step, class_step;
    Divisor parts;
    i64 part_packs;
    Divisor windows;  // DiceSums takes so many classes at a time that their sums fit shared memory.
    i64 window;
  };

  // One class of all the pixels. Where one does not count, p and t are 0, and so are its sums.
  struct Plane {
    Real p[kPixels], other[kPixels], t[kPixels];
    bool counts[kPixels];
  };

  const Geometry& g;
  const Arguments& a;
  const Index classes = Index(g.labels.count), lane = threadIdx.x % kLanes;
  Place at[C::kDepth];
  bool exists[C::kDepth];
  Index label[kPixels];  // Or -1 if the pixel is ignored, and -2 if it is out of range.
  Real top[kPixels], per_total[kPixels], other_at_top[kPixels];

  // Calls `visit(pixels)` as often in every thread of a block.
  template <class Visit>
  DEVICE static void for_each(const Geometry& g, const Arguments& a, Index task,
                              const Visit& visit) {
    const Place sample = g.samples.locate(g.parts.quotient(task));
    const Index begin = g.parts.remainder(task) * Index(g.part_packs), teams = blockDim.x / kLanes;
    const Index end = lesser(begin + Index(g.part_packs), Index(g.packs.size));
    NO_UNROLL for (Index first = begin; first < end; first += teams * C::kDepth) {
      visit(DicePixels(g, a, sample, first + threadIdx.x / kLanes, teams, end));
    }
  }

  DEVICE DicePixels(const Geometry& g, const Arguments& a, const Place& sample, Index first,
                    Index step, Index end)
      : g(g), a(a) {
    UNROLL for (int i = 0; i < C::kDepth; ++i) {
      exists[i] = first + i * step < end;
      at[i] = g.packs.locate(lesser(first + i * step, end - 1), sample);
    }
    i64 given[kPixels] = {};
    if constexpr (C::kByLabels) load<kTargets>(0, given);
    if constexpr (kIsSoftmax) normalise();
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const bool is_ignored =
          !exists[i / kWidth] || (C::kByLabels && g.labels.template ignores<C>(given[i]));
      label[i] = is_ignored ? -1 : g.labels.lacks(given[i]) ? -2 : Index(given[i]);
    }
  }

  DEVICE Plane plane(Index c) const {
    Plane plane;
    load<kLogits>(c, plane.p);
    if constexpr (!C::kByLabels) load<kTargets>(c, plane.t);
    UNROLL for (int i = 0; i < kPixels; ++i) {
      Real &p = plane.p[i], &t = plane.t[i];
      if constexpr (kIsSoftmax) {
        const Real term = exponential(p - top[i]);
        p = term * per_total[i];
        plane.other[i] = (1 - term) * per_total[i] + other_at_top[i];
      } else if constexpr (C::Op::kActivation == kSigmoid) {
        const Logistic<Real> z(p);
        p = z.flipped ? z.unlikely : z.likely;
        plane.other[i] = z.flipped ? z.likely : z.unlikely;
      } else {
        plane.other[i] = 1 - p;
      }
      plane.counts[i] = label[i] != -1;
      if constexpr (C::kByLabels) {
        t = Real(label[i] == c);
      } else {
        plane.counts[i] &= !(C::kIgnores && t == Real(g.labels.ignore_index));
        t = plane.counts[i] ? Probability::admit<typename L::template Array<kTargets>::Type>(t) : 0;
      }
      if (C::kByLabels ? label[i] < 0 : !plane.counts[i])
        p = label[i] == -2 ? not_a_number<Real>() : Real(0);
    }
    return plane;
  }

  // Adds a pixel's share. For a target of 0 or 1, most of the arithmetic folds away.
  DEVICE void add(Overlap<Real>& sums, const Plane& plane, int i) const {
    const Real p = plane.p[i], other = plane.other[i], t = plane.t[i];
    if constexpr (C::kByLabels) {
      sums.hits += t == 1 ? p : Real(0);
      sums.errors += select(t == 1, a.op.on_label(p, other).value, a.op.off_label(p).value);
    } else {
      sums.hits += p * t;
      sums.errors += a.op.errors(p, plane.counts[i] ? other : Real(1), t).value;
    }
  }

  template <int kSlot>
  DEVICE void store(Index c, const Real (&values)[kPixels]) const {
    using Array = typename L::template Array<kSlot>;
    UNROLL for (int i = 0; i < C::kDepth && Array::kPresent; ++i) {
      Real pack[kWidth];
      UNROLL for (int k = 0; k < kWidth; ++k) pack[k] = values[i * kWidth + k];
      if (exists[i])
        Array::store(find<kSlot>(i, c), g.pixel_step[kSlot], narrow<typename Array::Type>(pack));
    }
  }

 private:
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

  // This read comes from memory, and later ones from the cache.
  DEVICE void normalise() {
    Softmax<Real> sums[kPixels];
    NO_UNROLL for (Index first = lane; first < classes; first += kBatch * kLanes) {
      Real x[kBatch][kPixels];
      UNROLL for (int j = 0; j < kBatch; ++j)
          load<kLogits>(lesser(first + j * kLanes, classes - 1), x[j]);
      UNROLL for (int i = 0; i < kPixels; ++i) {
        Softmax<Real> piece{sums[i].top};
        UNROLL for (int j = 0; j < kBatch; ++j) {
          if (first + j * kLanes >= classes) x[j][i] = -infinity<Real>();
          piece.top = maximum(piece.top, x[j][i]);
        }
        UNROLL for (int j = 0; j < kBatch; ++j) piece.add(x[j][i] - piece.top);
        sums[i] = piece.absorbed(sums[i], 1);
      }
    }
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const auto all =
          wave_reduce(sums[i], kLanes, [](const auto& x, const auto& y) { return x.merged(y, 1); });
      top[i] = all.top;
      per_total[i] = reciprocal(all.total());
      other_at_top[i] = all.rest() * per_total[i];
    }
  }
};

template <class C>
struct DiceSums {
  using Pixels = DicePixels<C>;
  using Geometry = typename Pixels::Geometry;
  using Arguments = typename Pixels::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const int window = int(g.window), waves = blockDim.x / kWave;
    Overlap<Real>* const shared = as<Overlap<Real>>(dynamic_shared());
    const Index tasks = Index(g.samples.size * g.parts.value * g.windows.value);
    NO_UNROLL for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
      const Index first = g.windows.remainder(task) * window, part = g.windows.quotient(task);
      const int count = int(lesser(Index(window), Index(g.labels.count) - first));
      for (int i = threadIdx.x; i < waves * window; i += blockDim.x) shared[i] = {};
      __syncthreads();
      Pixels::for_each(g, a, part, [&](const Pixels& pixels) {
        add(pixels, first, count, shared + threadIdx.x / kWave * window);
      });
      __syncthreads();
      for (int c = threadIdx.x; c < count; c += blockDim.x) {
        Overlap<Real> sum;
        for (int wave = 0; wave < waves; ++wave) sum = plus(sum, shared[wave * window + c]);
        a.template buffer<Overlap<Real>>(g.buffers.partials)[part * g.labels.count + first + c] =
            sum;
      }
      __syncthreads();
    }
  }

 private:
  DEVICE static Overlap<Real> plus(const Overlap<Real>& x, const Overlap<Real>& y) {
    return {x.hits + y.hits, x.errors + y.errors};
  }

  DEVICE static void add(const Pixels& pixels, Index first, int count, Overlap<Real>* of_wave) {
    for (int done = 0; done < count; done += C::kLanes) {
      const int c = done + int(pixels.lane);
      const auto plane = pixels.plane(first + lesser(c, count - 1));
      Overlap<Real> sum;
      UNROLL for (int i = 0; i < Pixels::kPixels; ++i) pixels.add(sum, plane, i);
      UNROLL for (int mask = C::kLanes; mask < kWave; mask *= 2) sum =
          plus(sum, exchange(sum, mask));
      if (threadIdx.x % kWave < C::kLanes && c < count) of_wave[c] = plus(of_wave[c], sum);
    }
  }
};

// A team of blockDim.x lanes takes each class of each sample. With two results, those are the sums
// themselves, and their upstream gradients the slopes.
template <class C>
struct DiceRatios {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  struct Geometry {
    Buffers buffers;
    Space<2, L::kSlots> losses;  // The classes, then the samples.
    i64 parts;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    const Index tasks = Index(g.losses.size), teams = blockDim.y;
    const Divisor& classes = g.losses.length[0];
    Totals totals;
    for (Index first = blockIdx.x * teams; first < tasks; first += gridDim.x * teams) {
      const Index task = lesser(first + Index(threadIdx.y), tasks - 1);
      const auto* const parts = a.template buffer<Overlap<Real>>(g.buffers.partials) +
                                classes.quotient(task) * g.parts * classes.value +
                                classes.remainder(task);
      double hits = 0, errors = 0;
      for (i64 part = threadIdx.x; part < g.parts; part += blockDim.x) {
        hits += parts[part * classes.value].hits;
        errors += parts[part * classes.value].errors;
      }
      const auto all =
          team_reduce(Overlap<double>{hits, errors}, blockDim.x, [](const auto& x, const auto& y) {
            return Overlap<double>{x.hits + y.hits, x.errors + y.errors};
          });
      if (threadIdx.x != 0 || first + Index(threadIdx.y) >= tasks) continue;
      const auto at = g.losses.locate(task);
      const Samples<C> sample{a, scales, at};
      const auto slopes = conclude(sample, all.hits, all.errors, a.op.smooth, totals);
      a.template buffer<Overlap<Real>>(g.buffers.states)[task] =
          sample.is_masked() ? Overlap<Real>{} : slopes;
    }
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  DEVICE static Overlap<Real> conclude(const Samples<C>& sample, double hits, double errors,
                                       double smooth, Totals& totals) {
    if constexpr (C::kValues == 2) {
      sample.template report<0>(hits, totals);
      sample.template report<1>(errors, totals);
      return {sample.template upstream<0>(), sample.template upstream<1>()};
    } else {
      const double rest = hits + smooth / 2, per_all = reciprocal_or_zero(rest + errors);
      sample.report(errors * per_all, totals);
      const double flow = sample.upstream() * per_all * per_all;
      return {Real(-errors * flow), Real(rest * flow)};
    }
  }
};

template <class C>
struct DiceGradient {
  using Pixels = DicePixels<C>;
  using Geometry = typename Pixels::Geometry;
  using Arguments = typename Pixels::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Index tasks = Index(g.samples.size * g.parts.value);
    NO_UNROLL for (Index done = blockIdx.x; done < tasks; done += gridDim.x) {
      // What was read last is the likeliest to be in the cache.
      const Index task = tasks - 1 - done;
      const auto* const slopes = a.template buffer<Overlap<Real>>(g.buffers.states) +
                                 g.parts.quotient(task) * g.labels.count;
      Pixels::for_each(g, a, task, [&](const Pixels& pixels) { write(pixels, slopes); });
    }
  }

 private:
  static constexpr int kPixels = Pixels::kPixels;

  struct Pulls {
    Real by_p[kPixels], by_t[kPixels];
  };

  // A class that is masked pulls at nothing, whatever its pixels hold.
  DEVICE static Pulls pulls(const Pixels& pixels, const typename Pixels::Plane& plane,
                            const Overlap<Real> slope) {
    Pulls pulls;
    const auto& op = pixels.a.op;
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const Real p = plane.p[i], other = plane.other[i], t = plane.t[i];
      if constexpr (C::kByLabels) {
        const Real on = slope.hits + times(slope.errors, op.on_label(p, other).by_p);
        pulls.by_p[i] = select(t == 1, on, times(slope.errors, op.off_label(p).by_p));
      } else {
        const auto errors = op.errors(p, other, t);
        pulls.by_p[i] = times(slope.hits, t) + times(slope.errors, errors.by_p);
        pulls.by_t[i] =
            plane.counts[i] ? times(slope.hits, p) + times(slope.errors, errors.by_t) : 0;
      }
      // A softmax multiplies the pull by p, which is 0 in such a pixel.
      if (!plane.counts[i] && !(Pixels::kIsSoftmax && C::kByLabels)) pulls.by_p[i] = 0;
    }
    return pulls;
  }

  DEVICE static void write(const Pixels& pixels, const Overlap<Real>* slopes) {
    // Under a softmax, each class's pull counts against the mean pull. That of the likeliest class
    // is taken off all first, or the two would cancel in a confident pixel.
    Real likeliest[kPixels] = {}, others[kPixels] = {}, mass[kPixels] = {};
    if constexpr (Pixels::kIsSoftmax) {
      UNROLL_TWICE for (Index c = pixels.lane; c < pixels.classes; c += C::kLanes) {
        const auto plane = pixels.plane(c);
        const Pulls own = pulls(pixels, plane, slopes[c]);
        UNROLL for (int i = 0; i < kPixels; ++i) {
          if (plane.p[i] > Real(0.75)) {
            likeliest[i] = own.by_p[i];
          } else {
            others[i] += times(own.by_p[i], plane.p[i]);
            mass[i] += plane.p[i];
          }
        }
      }
      UNROLL for (int i = 0; i < kPixels; ++i) {
        likeliest[i] = wave_sum(likeliest[i], C::kLanes);
        others[i] =
            wave_sum(others[i], C::kLanes) - times(likeliest[i], wave_sum(mass[i], C::kLanes));
      }
    }
    UNROLL_TWICE for (Index c = pixels.lane; c < pixels.classes; c += C::kLanes) {
      const auto plane = pixels.plane(c);
      Pulls own = pulls(pixels, plane, slopes[c]);
      UNROLL for (int i = 0; i < kPixels; ++i) {
        Real& pull = own.by_p[i];
        if constexpr (Pixels::kIsSoftmax)
          pull = times((pull - likeliest[i]) - others[i], plane.p[i]);
        if constexpr (C::Op::kActivation == kSigmoid)
          pull = times(pull, plane.p[i] * plane.other[i]);
      }
      pixels.template store<kGradient<0>>(c, own.by_p);
      if constexpr (!C::kByLabels) pixels.template store<kGradient<1>>(c, own.by_t);
    }
  }
};

}  // namespace cupyloss
