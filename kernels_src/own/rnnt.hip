// The loss of a transducer, in three launches. RnntEmissions takes each cell's log-softmax at the
// blank and at the next label. RnntLattice sums the paths forwards, and for a gradient backwards
// too, in blocks of their own. RnntGradient then writes each cell.
//
// Cell (t, u) is frame t after u labels. A blank leads from it to (t + 1, u), and label u to
// (t, u + 1). Every path begins at (0, 0), and ends with a blank from the sample's last cell.
//
// The lattice holds logarithms, which grow with the frames, so it is in double. Only their small
// differences go through exp and log.
#pragma once

#include "core/softmax.hip"
#include "own/utterance.hip"

namespace cupyloss {

// After a head, a cell has only a pair of kPairedClasses log-probabilities: the blank's and the
// label's.
template <class P, int kBlankClass, bool kTakesBlank, bool kTakesLogits, bool kHasLimit,
          int kPairedClasses>
struct Rnnt {
  static constexpr i64 kBlank = kBlankClass;
  static constexpr bool kBlankIsLabel = kTakesBlank, kNormalises = kTakesLogits;
  static constexpr bool kClamps = kHasLimit, kHasPairs = kPairedClasses > 0;

  typename P::Real limit;  // Of the size of a sample's gradient, before its upstream gradient.
};

template <int kSlots>
struct RnntGeometry {
  Buffers buffers;
  Offsets<kSlots> sample_step, frame_step, column_step, class_step;
  i64 label_step;
  Divisor by_frames, by_columns;
  i64 batch, frames, columns, labels, classes;
  i64 normalisers, likelihoods;  // Where they follow the emissions in the priors' buffer.
  i64 team_bits;                 // The binary logarithm of the lanes that share a cell.
};

template <class C>
struct RnntSample : Utterance<C, RnntGeometry<kSlotCount<C>>> {
  using Geometry = RnntGeometry<kSlotCount<C>>;
  using Base = Utterance<C, Geometry>;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Base::a, Base::g;

  DEVICE RnntSample(const Geometry& g, const typename Loss<C>::Arguments& a, Index number)
      : Base(g, a, number) {}

  // Log-probabilities. That of the label is -inf after the last one.
  struct alignas(2 * sizeof(Real)) Emissions {
    Real blank, label;
  };

  // Kept apart, since their sum would round away the logarithm beside a large top logit.
  struct alignas(2 * sizeof(Real)) Normaliser {
    Real top, log_total;
  };

  DEVICE Emissions& emissions(Index t, Index u) const {
    return a.template buffer<Emissions>(g.buffers.priors)[cell(t, u)];
  }

  DEVICE Normaliser& normaliser(Index t, Index u) const {
    return a.template buffer<Normaliser>(g.buffers.priors + g.normalisers)[cell(t, u)];
  }

  // Forwards, the sum of the paths that reach a cell. Backwards, of those from it to the end.
  DEVICE double& paths(bool is_backwards, Index t, Index u) const {
    return a.template buffer<double>(is_backwards ? g.buffers.partials
                                                  : g.buffers.states)[cell(t, u)];
  }

 private:
  DEVICE Index cell(Index t, Index u) const {
    return (Index(this->number) * Index(g.frames) + t) * Index(g.columns) + u;
  }
};

// One cell's classes, as a team of neighbouring lanes walks them.
template <class C>
struct RnntCell {
  using L = Loss<C>;
  using S = RnntSample<C>;
  using Real = typename C::Real;
  using Index = typename C::Index;
  static constexpr int kLogits = kInput<0>;
  static constexpr int kDepth = C::kWidth > 1 ? 4 : 8;  // The loads that a lane has in flight.

  const S sample;
  const Index t, u;
  const int lane, lanes;
  const bool exists;  // The last wave may have more teams than there are cells.

  // Every lane of a wave gets to `visit`.
  template <class Visit>
  DEVICE static void for_each(const typename S::Geometry& g, const typename L::Arguments& a,
                              const Visit& visit) {
    const int bits = int(g.team_bits), lane = threadIdx.x % kWave, teams = kWave >> bits;
    const Index cells = Index(g.batch * g.frames * g.columns);
    for_each_task_of_wave(Index((i64(cells - 1) << bits) / kWave + 1), [&](Index task) {
      const Index own = task * teams + (lane >> bits), cell = lesser(own, cells - 1);
      const Index frame = g.by_columns.quotient(cell);
      visit(RnntCell{S(g, a, g.by_frames.quotient(frame)), g.by_frames.remainder(frame),
                     g.by_columns.remainder(cell), lane & ((1 << bits) - 1), 1 << bits,
                     own < cells});
    });
  }

  DEVICE bool is_inside() const { return exists && t < sample.frames && u <= sample.labels; }

  // Where the blank and the label lie among the cell's logits. The blank stands in for a label that
  // is bad, or that the last column does not have.
  DEVICE i64 blank() const { return C::Op::kHasPairs ? 0 : sample.blank(); }
  DEVICE i64 label() const {
    const i64 label = u < sample.labels ? sample.label(u) : -1;
    return !sample.is_class(label) ? blank() : C::Op::kHasPairs ? 1 : label;
  }

  template <int kSlot>
  DEVICE char* find(i64 c) const {
    const auto& g = sample.g;
    return sample.a.address[kSlot] + sample.at[kSlot] + t * g.frame_step[kSlot] +
           u * g.column_step[kSlot] + c * L::template Array<kSlot>::distance(g.class_step[kSlot]);
  }

  DEVICE Real logit(i64 c) const {
    return L::template Array<kLogits>::template get<Real>(find<kLogits>(c));
  }

  // kCount packs of N classes, of which this lane has the first `count`.
  template <int N, int kCount>
  struct Batch {
    static constexpr int kSize = N, kPacks = kCount;
    Index first, step;
    int count;
    Real x[kCount][N];

    // The packs that the lane does not have read as -inf.
    DEVICE void load(const RnntCell& cell) {
      using Logits = typename L::template Array<kLogits>;
      const Real nothing = -infinity<Real>();
      typename Logits::template Loaded<N> packs[kCount] = {};
      UNROLL for (int i = 0; i < kCount; ++i) {
        if (i < count) packs[i] = Logits::template load<N>(cell.find<kLogits>(first + i * step), 0);
      }
      UNROLL for (int i = 0; i < kCount; ++i) {
        UNROLL for (int k = 0; k < N; ++k) {
          x[i][k] = i < count ? widen<Real>(packs[i].get(k)) : nothing;
        }
      }
    }
  };

  // Whole vectors come first, and then the few classes at either end. So a vocabulary of 1024
  // words and a blank, whose cells are each aligned differently, is about as quick as any.
  template <class Visit>
  DEVICE void for_each_batch(const Visit& visit) const {
    constexpr int kWidth = C::kWidth;
    const Index classes = C::Op::kHasPairs ? 2 : Index(sample.g.classes), step = lanes * kWidth;
    const Index start = lesser(
        classes,
        Index(elements_to_boundary<typename L::template Array<kLogits>>(find<kLogits>(0), kWidth)));
    const Index body = (classes - start) / kWidth * kWidth, end = start + body;
    NO_UNROLL for (Index first = start + lane * kWidth; first < end; first += kDepth * step) {
      int count = 1;
      UNROLL for (int i = 1; i < kDepth; ++i) count += first + i * step < end;
      visit(Batch<kWidth, kDepth>{first, step, count});
    }
    if constexpr (kWidth > 1) {
      NO_UNROLL for (Index i = lane; i < classes - body; i += lanes) {
        visit(Batch<1, 1>{i < start ? i : i + body, 0, 1});
      }
    }
  }
};

template <class C>
struct RnntEmissions {
  using Cell = RnntCell<C>;
  using Geometry = typename RnntSample<C>::Geometry;
  using Arguments = typename Loss<C>::Arguments;
  using Real = typename C::Real;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    Cell::for_each(g, a, [&](const Cell& cell) {
      if (!ballot(cell.is_inside())) return;
      const bool writes = cell.is_inside() && cell.lane == 0;
      const i64 label = writes ? cell.label() : 0;
      Softmax<Real> sums{0, 1};
      if constexpr (C::Op::kNormalises) sums = normalise(cell);
      if (!writes) return;
      const Real log_total = sums.log_total();
      const auto emission = [&](i64 c) { return (cell.logit(c) - sums.top) - log_total; };
      cell.sample.emissions(cell.t, cell.u) = {
          emission(cell.blank()),
          select(cell.u < cell.sample.labels, emission(label), -infinity<Real>())};
      if constexpr (C::Op::kNormalises && C::kWantsGradient)
        cell.sample.normaliser(cell.t, cell.u) = {sums.top, log_total};
    });
  }

 private:
  DEVICE static Softmax<Real> normalise(const Cell& cell) {
    Softmax<Real> sums;
    if (cell.is_inside()) {
      cell.for_each_batch([&](auto batch) {
        batch.load(cell);
        Softmax<Real> piece{sums.top};
        UNROLL for (const auto& pack : batch.x) {
          UNROLL for (const Real x : pack) piece.top = maximum(piece.top, x);
        }
        UNROLL for (const auto& pack : batch.x) {
          UNROLL for (const Real x : pack) piece.add(x - piece.top);
        }
        sums = piece.absorbed(sums, 1);
      });
    }
    return wave_reduce(sums, cell.lanes,
                       [](const auto& x, const auto& y) { return x.merged(y, 1); });
  }
};

// A block takes a sample in one direction. Each thread goes down a column, one frame behind its
// neighbour, so the block moves as a diagonal, with a barrier between steps.
template <class C>
struct RnntLattice {
  using L = Loss<C>;
  using S = RnntSample<C>;
  using Geometry = typename S::Geometry;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    const Index batch = Index(g.batch);
    Totals totals;
    NO_UNROLL for (Index task = blockIdx.x; task < batch * (1 + C::kWantsGradient);
                   task += gridDim.x) {
      const bool is_backwards = C::kWantsGradient && task >= batch;
      const S sample(g, a, is_backwards ? task - batch : task);
      // With more columns than threads, the block takes them in strips.
      NO_UNROLL for (Index first = 0; first <= sample.labels; first += blockDim.x) {
        is_backwards ? sweep<true>(sample, first) : sweep<false>(sample, first);
      }
      if (!is_backwards) conclude(sample, {a, scales, sample.at}, totals);
    }
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  static constexpr int kAhead = 4;  // The steps by which a load must lead, to arrive in time.

  // log(exp(x) + exp(y)). A NaN goes on, and two infinities do not make one.
  DEVICE static double log_sum(double x, double y) {
    const Logistic<Real> gap(x == y ? Real(0) : Real(x - y));
    return (gap.flipped ? y : x) + gap.tail;
  }

  // Backwards, the frames and the columns are counted from the end.
  template <bool kBackwards>
  DEVICE static void sweep(const S& sample, Index first) {
    const Index thread = threadIdx.x, column = first + thread;
    const Index u = kBackwards ? sample.labels - column : column;
    const Index frames = column <= sample.labels ? sample.frames : 0;
    const Index steps = sample.frames + lesser(Index(blockDim.x) - 1, sample.labels - first);
    const auto has_cell = [&](Index step) { return step >= thread && step - thread < frames; };
    const auto frame = [&](Index step) {
      return kBackwards ? frames - 1 - (step - thread) : step - thread;
    };
    const auto fetch = [&](Index step, typename S::Emissions& emissions) {
      if (has_cell(step)) emissions = sample.emissions(frame(step), u);
    };
    const auto from_last_strip = [&](Index t) {
      return kBackwards ? sample.paths(true, t, u + 1)
                        : sample.paths(false, t, u - 1) + sample.emissions(t, u - 1).label;
    };
    // What each thread hands to its neighbour, in even and in odd steps.
    double (*const handed)[2] = as<double[2]>(dynamic_shared());

    const double nothing = -infinity<double>();
    double by_blank = column ? nothing : 0;
    typename S::Emissions ahead[kAhead] = {};
    UNROLL for (int i = 0; i < kAhead; ++i) fetch(i, ahead[i]);
    NO_UNROLL for (Index step = 0; step < steps;) {
      UNROLL for (int i = 0; i < kAhead; ++i, ++step) {
        const double blank = ahead[i].blank, label = ahead[i].label;
        fetch(step + kAhead, ahead[i]);
        if (has_cell(step)) {
          double by_label = nothing;
          if (thread) by_label = handed[thread - 1][1 - i % 2];
          if (!thread && first) by_label = from_last_strip(frame(step));
          const double sum = kBackwards ? log_sum(by_blank + blank, by_label + label)
                                        : log_sum(by_blank, by_label);
          handed[thread][i % 2] = kBackwards ? sum : sum + label;
          by_blank = kBackwards ? sum : sum + blank;
          sample.paths(kBackwards, frame(step), u) = sum;
        }
        __syncthreads();
      }
    }
  }

  DEVICE static void conclude(const S& sample, const Samples<C>& weights, Totals& totals) {
    const bool is_spoiled = sample.is_spoiled();
    if (threadIdx.x != 0) return;
    const Index t = sample.frames - 1, u = sample.labels;
    double log_likelihood = u ? -infinity<double>() : 0;
    if (sample.frames) log_likelihood = sample.paths(false, t, u) + sample.emissions(t, u).blank;
    if (is_spoiled) log_likelihood = not_a_number<double>();
    sample.log_likelihood() = log_likelihood;
    constexpr bool kIsProbability = C::Op::kNormalises || C::Op::kHasPairs;
    weights.report(kIsProbability ? rectify(-log_likelihood) : -log_likelihood, totals);
  }
};

// A team writes a cell's softmax, times the share of all paths that visit the cell. It then
// corrects the two classes by which they leave. Most cells are far from every likely path, so that
// their share is 0 even as a float, and their logits are not read.
template <class C>
struct RnntGradient {
  using L = Loss<C>;
  using Cell = RnntCell<C>;
  using Geometry = typename RnntSample<C>::Geometry;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.buffers, a);
    Cell::for_each(g, a, [&](const Cell& cell) {
      const Samples<C> weights{a, scales, cell.sample.at};
      const bool counts = !weights.has_no_gradient() && (cell.is_inside() || cell.sample.is_bad);
      const bool is_sound = magnitude(cell.sample.log_likelihood()) <= Limits<double>::kHuge;
      const Real upstream = weights.upstream();
      const Exits exits = counts && is_sound ? Exits::of(cell) : Exits{};
      const bool is_visited = exits.by_blank + exits.by_label != 0;
      if (C::Op::kNormalises && is_visited) {
        write_softmax(cell, exits.by_blank + exits.by_label, upstream);
      } else if (cell.exists) {
        const Real all = counts && !is_sound ? not_a_number<Real>() : Real(0);
        cell.for_each_batch([&](auto batch) { store(cell, batch, [&](Real) { return all; }); });
      }
      wave_barrier();
      if (is_visited && cell.lane == 0) write_exits(cell, exits, upstream);
    });
  }

 private:
  using Gradient = typename L::template Array<kGradient<0>>;

  // The shares of all paths that leave a cell by its blank, and by its label.
  struct Exits {
    Real by_blank = 0, by_label = 0;
    typename RnntSample<C>::Emissions emissions = {};

    DEVICE static Exits of(const Cell& cell) {
      const auto& sample = cell.sample;
      const auto t = cell.t, u = cell.u;
      const auto emissions = sample.emissions(t, u);
      const double nothing = -infinity<double>();
      const double before = sample.paths(false, t, u) - sample.log_likelihood();
      double after_blank = u < sample.labels ? nothing : 0, after_label = nothing;
      if (t + 1 < sample.frames) after_blank = sample.paths(true, t + 1, u);
      if (u < sample.labels) after_label = sample.paths(true, t, u + 1);
      return {any_exponential(Real(before + emissions.blank + after_blank)),
              any_exponential(Real(before + emissions.label + after_label)), emissions};
    }
  };

  DEVICE static Real clamped(const Cell& cell, Real gradient) {
    const Real limit = cell.sample.a.op.limit;
    return C::Op::kClamps ? maximum(minimum(gradient, limit), -limit) : gradient;
  }

  template <class Batch, class Map>
  DEVICE static void store(const Cell& cell, Batch& batch, const Map& map) {
    UNROLL for (int i = 0; i < Batch::kPacks; ++i) {
      if (i >= batch.count) continue;
      UNROLL for (Real& x : batch.x[i]) x = map(x);
      char* const to = cell.template find<kGradient<0>>(batch.first + i * batch.step);
      Gradient::store(to, cell.sample.g.class_step[kGradient<0>],
                      narrow<typename Gradient::Type>(batch.x[i]));
    }
  }

  DEVICE static void write_softmax(const Cell& cell, Real visits, Real upstream) {
    const auto normaliser = cell.sample.normaliser(cell.t, cell.u);
    const Real scale = visits * exponential(-normaliser.log_total);
    cell.for_each_batch([&](auto batch) {
      batch.load(cell);
      store(cell, batch, [&](Real x) {
        const Real term = exponential(x - normaliser.top);
        return C::Op::kClamps ? clamped(cell, term * scale) * upstream : term * (scale * upstream);
      });
    });
  }

  DEVICE static void write_exits(const Cell& cell, const Exits& exits, Real upstream) {
    // p (own + other) - own, in a form that keeps its digits where p is nearly 1.
    const auto write = [&](i64 c, Real emission, Real own, Real other) {
      const Real gradient =
          C::Op::kNormalises ? exponential(emission) * other + exp_minus_one(emission) * own : -own;
      Gradient::put(cell.template find<kGradient<0>>(c), clamped(cell, gradient) * upstream);
    };
    const i64 blank = cell.blank(), label = cell.label();
    if (label == blank)
      return write(blank, exits.emissions.blank, exits.by_blank + exits.by_label, 0);
    write(blank, exits.emissions.blank, exits.by_blank, exits.by_label);
    write(label, exits.emissions.label, exits.by_label, exits.by_blank);
  }
};

}  // namespace cupyloss
