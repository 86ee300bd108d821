// Connectionist temporal classification, in three launches. CtcEmissions takes each frame's
// log-softmax at the blank and at the sample's labels. CtcLattice sums the alignments forwards, and
// for a gradient backwards too, in blocks of their own. CtcGradient then writes each frame.
//
// State 2j is the blank before label j, and 2j + 1 that label. The lattice holds logarithms, which
// grow with the frames, so it is in double. Only their small differences go through exp and log.
//
// A cell is one label of a sample in one frame. Each sample has as many as the padded arrays could
// need, unless the host has read the lengths and found far fewer. The samples are then packed, and
// a fourth launch, CtcStarts, comes first.
#pragma once

#include "core/softmax.hip"
#include "own/utterance.hip"

namespace cupyloss {

// PyTorch's takes its input as it is, and lets the blank be a label too.
template <class P, int kBlankClass, bool kTakesBlank, bool kTakesLogits, bool kZeroInfinity>
struct Ctc {
  static constexpr i64 kBlank = kBlankClass;
  static constexpr bool kBlankIsLabel = kTakesBlank, kNormalises = kTakesLogits;
  static constexpr bool kDropsImpossible = kZeroInfinity;
};

template <int kSlots>
struct CtcGeometry {
  Buffers buffers;
  Offsets<kSlots> frame_step, sample_step, class_step;
  i64 label_step;
  Divisor samples;
  i64 batch, frames, classes, labels;
  i64 packed_cells;  // Or 0 if the samples are not packed.
  // Where they follow the emissions in the priors' buffer.
  i64 likelihoods, links, starts, recent;
};

template <class C>
struct CtcSample : Utterance<C, CtcGeometry<kSlotCount<C>>> {
  using L = Loss<C>;
  using Geometry = CtcGeometry<L::kSlots>;
  using Base = Utterance<C, Geometry>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Base::a, Base::g, Base::number, Base::at, Base::frames, Base::labels, Base::is_bad;
  static constexpr int kLogits = kInput<0>;

  // From one of a sample's labels to the next of the same class.
  struct Link {
    Index next;  // Or 0 at the end.
    Index is_first;
  };

  i64 cells_before;
  Index room;  // For labels, in each frame.

  DEVICE CtcSample(const Geometry& g, const Arguments& a, Index number, bool has_start = true)
      : Base(g, a, number), cells_before(number * g.frames * g.labels), room(Index(g.labels)) {
    if (!g.packed_cells || !has_start) return;
    cells_before = start();
    // The lengths may have been overwritten since the host read them.
    if (cells_before + i64(frames) * labels > g.packed_cells) {
      is_bad = true;
      cells_before = frames = labels = 0;
    }
    room = labels;
  }

  // How many cells the packed samples before this one have.
  DEVICE i64& start() const { return a.template buffer<i64>(g.buffers.priors + g.starts)[number]; }

  template <int kSlot>
  DEVICE char* find(Index frame, i64 c) const {
    return a.address[kSlot] + at[kSlot] + frame * g.frame_step[kSlot] +
           c * L::template Array<kSlot>::distance(g.class_step[kSlot]);
  }

  DEVICE Real logit(Index frame, i64 c) const {
    return L::template Array<kLogits>::template get<Real>(find<kLogits>(frame, c));
  }

  // A frame's top logit, the logarithm of its total, the blank's emission, and then each label's.
  enum { kTop, kLogTotal, kBlank, kFirstLabel };

  DEVICE Real* emissions(Index frame) const {
    return a.template buffer<Real>(g.buffers.priors) + kFirstLabel * number * g.frames +
           cells_before + i64(frame) * (kFirstLabel + room);
  }

  // Forwards a state includes its own frame's emission, and backwards it does not.
  DEVICE double* lattice(bool is_backwards, Index frame) const {
    const i64 row = number * g.frames + 2 * cells_before + i64(frame) * (2 * room + 1);
    return a.template buffer<double>(is_backwards ? g.buffers.partials : g.buffers.states) + row;
  }

  DEVICE double* recent_rows() const {
    return a.template buffer<double>(g.buffers.priors + g.recent) +
           blockIdx.x * 2 * (2 * g.labels + 1);
  }

  DEVICE Link* links() const {
    return a.template buffer<Link>(g.buffers.priors + g.links) + number * g.labels;
  }

  // PyTorch's mean divides each loss by its number of labels.
  DEVICE Real share() const { return C::kPerLabel ? 1 / Real(greater(labels, Index(1))) : Real(1); }
};

// One block adds up the cells of the samples.
template <class C>
struct CtcStarts {
  using Geometry = typename CtcSample<C>::Geometry;
  using Arguments = typename CtcSample<C>::Arguments;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    i64 done = 0;
    NO_UNROLL for (i64 first = 0; first < g.batch; first += blockDim.x) {
      const i64 number = first + threadIdx.x;
      const CtcSample<C> sample(g, a, typename C::Index(lesser(number, g.batch - 1)), false);
      i64 total;
      const i64 before = block_prefix(i64(sample.frames) * sample.labels, total);
      if (number < g.batch) sample.start() = done + before;
      done += total;
    }
  }
};

// A wave takes each frame of each sample.
template <class C>
struct CtcEmissions {
  using S = CtcSample<C>;
  using Geometry = typename S::Geometry;
  using Arguments = typename S::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    for_each_task_of_wave(Index(g.frames * g.batch), [&](Index task) {
      const S sample(g, a, g.samples.remainder(task));
      const Index frame = g.samples.quotient(task), lane = threadIdx.x % kWave;
      if (frame >= sample.frames) return;
      const Softmax<Real> sums =
          C::Op::kNormalises ? normalise(sample, frame) : Softmax<Real>{0, 1};
      Real* const emissions = sample.emissions(frame);
      const Real log_total = sums.log_total();
      for (Index j = lane; j <= sample.labels; j += kWave) {
        const i64 label = j ? sample.label(j - 1) : C::Op::kBlank,
                  c = sample.is_class(label) ? label : C::Op::kBlank;
        emissions[S::kBlank + j] = (sample.logit(frame, c) - sums.top) - log_total;
      }
      if (lane == 0) emissions[S::kTop] = sums.top;
      if (lane == 0) emissions[S::kLogTotal] = log_total;
    });
  }

 private:
  static constexpr int kDepth = 8;

  DEVICE static Softmax<Real> normalise(const S& sample, Index frame) {
    const Index lane = threadIdx.x % kWave, classes = Index(sample.g.classes);
    Softmax<Real> sums;
    NO_UNROLL for (Index first = lane; first < classes; first += kDepth * kWave) {
      Real x[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        const Index c = first + i * kWave;
        x[i] = c < classes ? sample.logit(frame, c) : -infinity<Real>();
      }
      Softmax<Real> piece{sums.top};
      UNROLL for (const Real own : x) piece.top = maximum(piece.top, own);
      UNROLL for (const Real own : x) piece.add(own - piece.top);
      sums = piece.absorbed(sums, 1);
    }
    return wave_reduce(sums, kWave, [](const auto& x, const auto& y) { return x.merged(y, 1); });
  }
};

// A block takes a sample in one direction, with a barrier between frames.
template <class C>
struct CtcLattice {
  using L = Loss<C>;
  using S = CtcSample<C>;
  using Geometry = typename S::Geometry;
  using Arguments = typename S::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    const Index tasks = Index(g.batch) * (1 + C::kWantsGradient);
    Totals totals;
    NO_UNROLL for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
      const S sample(g, a, g.samples.remainder(task));
      if (g.samples.quotient(task)) {
        link(sample);
        sweep<true>(sample);
      } else {
        sweep<false>(sample);
        conclude(sample, {a, scales, sample.at}, totals);
      }
    }
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  // log(exp(x) + exp(y) + exp(z)). A NaN goes on.
  DEVICE static double log_sum(double x, double y, double z) {
    const double high = maximum(x, y), top = maximum(high, z);
    const Real rest =
        exponential(Real(minimum(x, y) - top)) + exponential(Real(minimum(high, z) - top));
    return unless_nan(x + y + z, top < -Limits<double>::kHuge ? top : top + log_one_plus(rest));
  }

  // Backwards, the same recurrence runs over the frames and the states in reverse. Each step waits
  // for the one before, so the last two pass through shared memory if they fit.
  template <bool kBackwards>
  DEVICE static void sweep(const S& sample) {
    const Index states = 2 * sample.labels + 1, width = 2 * sample.room + 1;
    const auto turned = [](Index i, Index count) { return kBackwards ? count - 1 - i : i; };
    const auto may_skip = [&](Index s) {
      return s % 2 && s > 1 && s < states &&
             sample.label(turned(s / 2, sample.labels)) !=
                 sample.label(turned(s / 2 - 1, sample.labels));
    };
    const auto column = [&](Index s) {
      return s % 2 ? S::kFirstLabel + turned(s, states) / 2 : Index(S::kBlank);
    };
    const i64 to_next = kBackwards ? -1 : 1,
              emission_step = to_next * (S::kFirstLabel + sample.room);
    const Real* emissions = sample.emissions(turned(0, sample.frames));
    double* lattice = sample.lattice(kBackwards, turned(0, sample.frames));
    double* const recent = C::kSharesRows ? as<double>(dynamic_shared()) : sample.recent_rows();

    // What a thread needs for its first state is at hand a step early.
    const Index mine = lesser(Index(threadIdx.x), states - 1);
    const bool mine_may_skip = may_skip(mine);
    Real ahead = sample.frames ? emissions[column(mine)] : Real(0);
    NO_UNROLL for (Index step = 0; step < sample.frames; ++step) {
      double *const before = recent + step % 2 * width, *const after =
                                                            recent + (1 - step % 2) * width;
      const auto advance = [&](Index s, Real emission, bool skips) {
        const double nothing = -infinity<double>();
        const double sum =
            step ? log_sum(before[s], s ? before[s - 1] : nothing, skips ? before[s - 2] : nothing)
            : s < 2 ? 0
                    : nothing;
        after[s] = sum + emission;
        lattice[turned(s, states)] = kBackwards ? sum : sum + emission;
      };
      const Real emission = ahead;
      if (step + 1 < sample.frames) ahead = emissions[emission_step + column(mine)];
      if (mine == Index(threadIdx.x)) advance(mine, emission, mine_may_skip);
      NO_UNROLL for (Index s = threadIdx.x + blockDim.x; s < states; s += blockDim.x) {
        advance(s, emissions[column(s)], may_skip(s));
      }
      emissions += emission_step;
      lattice += to_next * width;
      __syncthreads();
    }
  }

  DEVICE static void conclude(const S& sample, const Samples<C>& weights, Totals& totals) {
    const bool is_spoiled = sample.is_spoiled();
    if (threadIdx.x != 0) return;
    const double nothing = -infinity<double>();
    double log_likelihood = sample.labels ? nothing : 0;
    if (sample.frames) {
      const double* const end = sample.lattice(false, sample.frames - 1) + 2 * sample.labels;
      log_likelihood = log_sum(end[0], sample.labels ? end[-1] : nothing, nothing);
    }
    sample.log_likelihood() = is_spoiled ? not_a_number<double>() : log_likelihood;
    const bool is_dropped = C::Op::kDropsImpossible && sample.log_likelihood() == nothing;
    const double loss = -sample.log_likelihood();
    weights.report(is_dropped ? 0 : (C::Op::kNormalises ? rectify(loss) : loss) * sample.share(),
                   totals);
  }

  // The gradient adds up a class's labels in this fixed order, where atomics would have none.
  DEVICE static void link(const S& sample) {
    for (Index j = threadIdx.x; j < sample.labels; j += blockDim.x) {
      const i64 own = sample.label(j);
      Index before = j - 1, after = j + 1;
      while (before >= 0 && sample.label(before) != own) --before;
      while (after < sample.labels && sample.label(after) != own) ++after;
      sample.links()[j] = {after < sample.labels ? after : 0, before < 0};
    }
  }
};

// A wave takes each frame of each sample. It writes the softmax, and then corrects the classes that
// the alignments visit.
template <class C>
struct CtcGradient {
  using L = Loss<C>;
  using S = CtcSample<C>;
  using Geometry = typename S::Geometry;
  using Arguments = typename S::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    for_each_task_of_wave(Index(g.frames * g.batch), [&](Index task) {
      const S sample(g, a, g.samples.remainder(task));
      const Samples<C> weights{a, scales, sample.at};
      const Index frame = g.samples.quotient(task);
      const double log_likelihood = sample.log_likelihood();
      const bool is_impossible = log_likelihood < -Limits<double>::kHuge;
      const bool is_zero = weights.has_no_gradient() ||
                           (C::Op::kDropsImpossible && is_impossible) ||
                           (frame >= sample.frames && !sample.is_bad);
      if (is_zero || is_impossible || log_likelihood != log_likelihood) {
        for (Index c = threadIdx.x % kWave; c < Index(g.classes); c += kWave) {
          write(sample, frame, c, is_zero ? Real(0) : not_a_number<Real>());
        }
      } else {
        write_frame(sample, frame, log_likelihood, weights.upstream() * sample.share());
      }
    });
  }

 private:
  static constexpr int kDepth = 8;

  DEVICE static void write(const S& sample, Index frame, i64 c, Real gradient) {
    L::template Array<kGradient<0>>::put(sample.template find<kGradient<0>>(frame, c), gradient);
  }

  DEVICE static void write_frame(const S& sample, Index frame, double log_likelihood,
                                 Real upstream) {
    const Index lane = threadIdx.x % kWave, classes = Index(sample.g.classes);
    const Real* const emissions = sample.emissions(frame);
    const Real top = emissions[S::kTop], scale = upstream * exponential(-emissions[S::kLogTotal]);
    NO_UNROLL for (Index first = lane; first < classes; first += kDepth * kWave) {
      Real x[kDepth] = {};
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (first + i * kWave < classes) x[i] = sample.logit(frame, first + i * kWave);
      }
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (first + i * kWave < classes)
          write(sample, frame, first + i * kWave, any_exponential(x[i] - top) * scale);
      }
    }
    wave_barrier();
    const double *const forwards = sample.lattice(false, frame), *const backwards =
                                                                     sample.lattice(true, frame);
    const auto visits = [&](Index state) {
      return any_exponential(Real(forwards[state] + backwards[state] - log_likelihood));
    };
    double blanks = 0;
    for (Index j = lane; j <= sample.labels; j += kWave) {
      blanks += visits(2 * j);
      if (j == sample.labels || !sample.links()[j].is_first) continue;
      double sum = visits(2 * j + 1);
      for (Index k = sample.links()[j].next; k; k = sample.links()[k].next)
        sum += visits(2 * k + 1);
      if (C::Op::kBlankIsLabel && sample.label(j) == C::Op::kBlank) {
        blanks += sum;
        continue;
      }
      write(sample, frame, sample.label(j),
            (any_exponential(emissions[S::kFirstLabel + j]) - Real(sum)) * upstream);
    }
    blanks = wave_sum(blanks);
    if (lane == 0)
      write(sample, frame, C::Op::kBlank,
            (any_exponential(emissions[S::kBlank]) - Real(blanks)) * upstream);
  }
};

}  // namespace cupyloss
