// Dice and Tversky loss, in three launches. DiceSums adds up each class's hits and errors over
// parts of a sample. DiceRatios turns those into losses, and into the slopes by the two sums. With
// them, DiceGradient reads the logits again.
//
// The loss is 2 errors / (2 errors + 2 hits + smooth), where a pixel with probability p and target
// t has p t hits, and alpha p (1 - t) + beta t (1 - p) errors. So a nearly perfect mask keeps its
// digits, which one less the usual ratio would not.
#pragma once

#include "own/dice_pixels.hip"

namespace cupyloss {

template <class P, int kKind, bool kSquares, bool kPerSample, bool kHasBackground>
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
      // `mix` is alpha p - beta t. Fused, those two products would not cancel where p is t.
      const Real miss = t == 1 ? -other : p - t, both = minimum(alpha, beta);
      const Real mix = both * miss + ((alpha - both) * p - (beta - both) * t);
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

template <class C>
struct DiceSums {
  using Pixels = DicePixels<C>;
  using Geometry = typename Pixels::Geometry;
  using Arguments = typename Pixels::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  static constexpr int kHeld = C::kHeld, kWindow = Pixels::kWindow;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Index tasks = Index(g.samples.size * g.parts.value * g.windows.value);
    NO_UNROLL for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
      const Index first = g.windows.remainder(task) * kWindow, part = g.windows.quotient(task);
      Overlap<Real> sums[kHeld];
      Pixels::for_each(g, a, part, false, [&](const Pixels& pixels) {
        const auto window = pixels.window(first);
        UNROLL for (int j = 0; j < kHeld; ++j) add(sums[j], a.op, pixels.plane(window, j));
      });
      Overlap<Real>* const partials = a.template buffer<Overlap<Real>>(g.buffers.partials);
      const int count = int(lesser(Index(kWindow), Index(g.labels.count) - first));
      add_up(sums, count, partials + part * g.labels.count + first);
    }
  }

 private:
  // For a target of 0 or 1, most of the arithmetic folds away.
  DEVICE static void add(Overlap<Real>& sums, const typename C::Op& op,
                         const typename Pixels::Plane& plane) {
    // The pixels are summed apart first, which shortens the chain of roundings.
    Overlap<Real> own{-Real(0), -Real(0)};
    UNROLL for (int i = 0; i < Pixels::kPixels; ++i) {
      const Real p = plane.p[i], other = plane.other[i], t = plane.t[i];
      if constexpr (C::kByLabels) {
        if (t == 1) own.hits += p;
        own.errors += select(t == 1, op.on_label(p, other).value, op.off_label(p).value);
      } else {
        own.hits += select(plane.counts[i], p * t, Real(0));
        own.errors += select(plane.counts[i], op.errors(p, other, t).value, Real(0));
      }
    }
    sums = {sums.hits + own.hits, sums.errors + own.errors};
  }

  // Over the block, for the first `count` classes of a window. Shuffles would take ten
  // instructions for each sum, so the sums go through shared memory, where kSharers take each
  // class.
  DEVICE static void add_up(const Overlap<Real> (&sums)[kHeld], int count, Overlap<Real>* totals) {
    constexpr int kSharers = 4, kPitch = C::kTeams + 1;
    Overlap<Real>* const shared = as<Overlap<Real>>(dynamic_shared());
    UNROLL for (int j = 0; j < kHeld; ++j) {
      shared[(j * C::kLanes + threadIdx.x % C::kLanes) * kPitch + threadIdx.x / C::kLanes] =
          sums[j];
    }
    __syncthreads();
    NO_UNROLL for (int first = 0; first < count; first += blockDim.x / kSharers) {
      const int c = first + threadIdx.x / kSharers, sharer = threadIdx.x % kSharers;
      Overlap<Real> sum;
      for (int team = sharer; c < count && team < C::kTeams; team += kSharers) {
        const Overlap<Real> own = shared[c * kPitch + team];
        sum = {sum.hits + own.hits, sum.errors + own.errors};
      }
      sum = {wave_sum(sum.hits, kSharers), wave_sum(sum.errors, kSharers)};
      if (c < count && sharer == 0) totals[c] = sum;
    }
    __syncthreads();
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
    i64 first_class;  // That has a loss. Values, weights and upstream gradients begin with it.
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
      Overlap<Real> slopes;
      if (classes.remainder(task) >= g.first_class) {
        const auto at = g.losses.locate(task - Index(g.first_class));
        slopes = conclude({a, scales, at}, all.hits, all.errors, a.op.smooth, totals);
      }
      a.template buffer<Overlap<Real>>(g.buffers.states)[task] = slopes;
    }
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  DEVICE static Overlap<Real> conclude(const Samples<C>& sample, double hits, double errors,
                                       double smooth, Totals& totals) {
    if constexpr (C::kValues == 2) {
      sample.template report<0>(hits, totals);
      sample.template report<1>(errors, totals);
      return {sample.template has_no_gradient<0>() ? Real(0) : sample.template upstream<0>(),
              sample.template has_no_gradient<1>() ? Real(0) : sample.template upstream<1>()};
    } else {
      const double rest = hits + smooth / 2, per_all = reciprocal_or_zero(rest + errors);
      sample.report(errors * per_all, totals);
      if (sample.has_no_gradient()) return {};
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
      const bool is_masked = kIsLean && are_all_zero(slopes, Index(g.labels.count));
      Pixels::for_each(g, a, task, is_masked, [&](const Pixels& pixels) {
        write(pixels, slopes);
        pixels.flush();
      });
    }
  }

 private:
  using Window = typename Pixels::Window;
  static constexpr int kPixels = Pixels::kPixels;
  // A masked class has slopes of 0, and must add 0 to the gradient even where its logits are NaN.
  // So a product by a slope goes through `times`, which costs a comparison for each class and
  // pixel. A softmax against labels can do without: one NaN logit makes all classes of its pixel
  // NaN, so a finite gradient is owed only if every class of the sample is masked. `run` tests for
  // that once, and then ignores all the sample's pixels.
  static constexpr bool kIsLean = Pixels::kIsSoftmax && C::kByLabels;

  DEVICE static Real weigh(Real weight, Real x) { return kIsLean ? weight * x : times(weight, x); }

  DEVICE static bool are_all_zero(const Overlap<Real>* slopes, Index classes) {
    bool pulls = false;
    NO_UNROLL for (Index c = threadIdx.x % kWave; c < classes; c += kWave) {
      pulls |= slopes[c].hits != 0 || slopes[c].errors != 0;
    }
    return !ballot(pulls);
  }

  // One class of all the pixels, and the slopes of the loss by its p and its t.
  struct Pulls : Pixels::Plane {
    Real by_p[kPixels], by_t[kPixels];
  };

  DEVICE static Pulls pulls(const Pixels& pixels, const Window& window, int j,
                            const Overlap<Real>* slopes) {
    const auto slope = pixels.has(window, j) ? (slopes + pixels.class_at(window, 0))[j * C::kLanes]
                                             : Overlap<Real>{};
    const auto& op = pixels.a.op;
    Pulls own{pixels.plane(window, j)};
    UNROLL for (int i = 0; i < kPixels; ++i) {
      const Real p = own.p[i], other = own.other[i], t = own.t[i];
      if constexpr (C::kByLabels) {
        const Real on = slope.hits + weigh(slope.errors, op.on_label(p, other).by_p);
        own.by_p[i] = select(t == 1, on, weigh(slope.errors, op.off_label(p).by_p));
      } else {
        const auto errors = op.errors(p, other, t);
        own.by_p[i] = times(slope.hits, t) + times(slope.errors, errors.by_p);
        own.by_t[i] = own.counts[i] ? times(slope.hits, p) + times(slope.errors, errors.by_t) : 0;
      }
      if (!kIsLean && !own.counts[i]) own.by_p[i] = 0;
    }
    return own;
  }

  DEVICE static void write(const Pixels& pixels, const Overlap<Real>* slopes) {
    // Under a softmax, each class's pull counts against the mean pull. That of the likeliest class
    // is taken off all first, or the two would cancel in a confident pixel.
    Real likeliest[kPixels] = {}, mean[kPixels] = {};
    if constexpr (Pixels::kIsSoftmax) {
      pixels.sweep([&](const Window& window, int j) {
        const Pulls own = pulls(pixels, window, j, slopes);
        UNROLL for (int i = 0; i < kPixels; ++i) {
          if (own.p[i] > Real(0.75)) likeliest[i] = own.by_p[i];
        }
      });
      UNROLL for (Real& pull : likeliest) pull = wave_sum(pull, C::kLanes);
      pixels.sweep([&](const Window& window, int j) {
        const Pulls own = pulls(pixels, window, j, slopes);
        UNROLL for (int i = 0; i < kPixels; ++i) {
          mean[i] += weigh(own.by_p[i] - likeliest[i], own.p[i]);
        }
      });
      UNROLL for (Real& pull : mean) pull = wave_sum(pull, C::kLanes);
    }
    pixels.for_each_window([&](const Window& window) {
      Pulls all[C::kHeld];
      UNROLL for (int j = 0; j < C::kHeld; ++j) {
        Pulls& own = all[j] = pulls(pixels, window, j, slopes);
        UNROLL for (int i = 0; i < kPixels; ++i) {
          Real& pull = own.by_p[i];
          if constexpr (Pixels::kIsSoftmax) pull = weigh((pull - likeliest[i]) - mean[i], own.p[i]);
          if constexpr (C::Op::kActivation == kSigmoid) pull = times(pull, own.p[i] * own.other[i]);
        }
      }
      // After a store, the compiler would load the slopes and work out the pulls again.
      UNROLL for (int j = 0; j < C::kHeld; ++j) {
        if (!pixels.has(window, j)) continue;
        pixels.template store<kGradient<0>>(window, j, all[j].by_p);
        if constexpr (!C::kByLabels) pixels.template store<kGradient<1>>(window, j, all[j].by_t);
      }
    });
  }
};

}  // namespace cupyloss
