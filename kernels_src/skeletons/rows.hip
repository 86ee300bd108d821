// What the kernels of a row loss share: labels, weights, and the step from sums to gradients.
// Its functor has
//
//   struct Sums;    what is accumulated along a row; neutral as constructed
//   struct Slopes;  what the gradient of an element needs to know of its row
//   template <int N> void add(Sums&, const Sample<Real>&, const Entry<Real, kInputs> (&)[N]) const;
//   Sums merge(const Sums&, const Sums&) const;    the same bits in either order
//   Real finish(const Sums&, const Sample<Real>&, Real upstream, Slopes&) const;    the loss
//   Terms<Real, kInputs> differentiate(const Slopes&, const Entry<Real, kInputs>&) const;
//
// Its results are dropped for a row that is masked, or whose label is out of range.
#pragma once

#include "skeletons/loss.hip"

namespace cupyloss {

template <class Real>
struct Sample {
  Real score;         // The first input at the label.
  Real class_weight;  // Of the label.
  Real per_class;     // One over the length of the row.
};

// One column of a row.
template <class Real, int kInputs>
struct Entry {
  Real x[kInputs];
  Real class_weight;
  Real per_class;
  bool is_label;
};

// Rows too few to fill the GPU are split over blocks: kAccumulate leaves each part's sums, and
// RowMerge turns them into a state per row. A launch of kWhole may keep such states too. From them
// kDifferentiate writes the gradient, in parts of its own.
enum Phase { kWhole, kAccumulate, kDifferentiate };

template <class C>
struct Rows {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Sums = typename C::Op::Sums;
  using Column = Entry<Real, C::kInputs>;
  using Place = Offsets<L::kSlots>;

  static constexpr bool kHasLabels = L::template Array<kLabels>::kPresent;
  static constexpr int kIgnored = -1, kOutOfRange = -2;

  struct Layout {
    Buffers buffers;
    i64 columns, ignore_index;
    double per_class;
    Place step;  // From one column to the next.
    Divisor parts;
    i64 part_columns;
  };

  // Fetched before the row's own data and used after it, so that the two waits overlap.
  struct Header {
    i64 label;
    Real weight, upstream;
  };

  struct Row {
    Index label;
    Sample<Real> sample;
  };

  struct KeptWithLabel {
    typename C::Op::Slopes slopes;
    Real at_label[L::kOutputs];  // The outputs of the label's own column.
  };

  struct KeptWithoutLabel {
    typename C::Op::Slopes slopes;
    Real is_masked;  // With a label, a masked row counts as an ignored one.
  };

  // What the workspace keeps of a state.
  using Kept = At<kHasLabels, List<KeptWithoutLabel, KeptWithLabel>>;

  struct State : Kept {
    Index label;
  };

  // The totals of a thread's current rows, which are few enough for Real.
  struct Tally {
    Real value = 0, weight = 0;

    DEVICE void add_to(Totals& totals) const {
      totals = {totals.value + value, totals.weight + weight};
    }
  };

  // Among the rows' strides, the workspace's counts rows. Each has records of this many Reals.
  static constexpr int kRecordReals = 8;
  static_assert(greater(sizeof(Sums), sizeof(Kept)) <= kRecordReals * sizeof(Real));

  DEVICE static Header fetch(const Arguments& a, const Place& at) {
    return {a.template get<kLabels, i64>(at[kLabels]),
            a.template get<kSampleWeight>(at[kSampleWeight]),
            a.template get<kUpstream>(at[kUpstream])};
  }

  // That of row i, where neighbouring rows were fetched as packs.
  template <int N>
  DEVICE static Header header(const Packs<C, N>& in, int i) {
    return {widen<i64>(in.template of<kLabels>().get(i)),
            widen<Real>(in.template of<kSampleWeight>().get(i)),
            widen<Real>(in.template of<kUpstream>().get(i))};
  }

  // Checks the label in 64 bits. `score(label)` reads the first input there.
  template <class Score>
  DEVICE static Row resolve(const Layout& g, const Arguments& a, const Header& header,
                            const Score& score) {
    Row row{0, {0, 1, Real(g.per_class)}};
    if constexpr (kHasLabels) {
      if (C::kIgnores && header.label == g.ignore_index) {
        row.label = kIgnored;
        row.sample.class_weight = 0;
      } else if (u64(header.label) >= u64(g.columns)) {
        // It counts in the mean if all classes count alike, so the other rows stay finite.
        row.label = kOutOfRange;
        row.sample.class_weight = !L::template Array<kClassWeight>::kPresent;
      } else {
        row.label = Index(header.label);
        row.sample.score = score(row.label);
        row.sample.class_weight = class_weight(g, a, row.label);
      }
    }
    return row;
  }

  DEVICE static Row resolve(const Layout& g, const Arguments& a, const Header& header,
                            const Place& at) {
    return resolve(g, a, header, [&](Index label) {
      return a.template get<kFirstInput>(at[kFirstInput] + label * g.step[kFirstInput]);
    });
  }

  // A weight of 0 masks the row, even if its label is out of range. This is no part of `resolve`,
  // so that the sums along the row need not wait for the class weight's load.
  DEVICE static Index label_after_masks(const Header& header, const Row& row) {
    const bool has_no_weight = !C::kWeighsColumns && row.label >= 0 && row.sample.class_weight == 0;
    const bool is_weighted = L::template Array<kClassWeight>::kPresent;
    return L::is_masked(header.weight) || (is_weighted && has_no_weight) ? kIgnored : row.label;
  }

  DEVICE static Real class_weight(const Layout& g, const Arguments& a, Index column) {
    const i64 step = L::template Array<kClassWeight>::distance(g.step[kClassWeight]);
    return a.template get<kClassWeight>(column * step);
  }

  // Element i of each input's pack, as a column that is not the label's.
  template <int N>
  DEVICE static Column entry(const Layout& g, const Packs<C, N>& in, int i, Real weight) {
    Column column{{}, weight, Real(g.per_class), false};
    static_for<C::kInputs>([&](auto k) {
      column.x[decltype(k)::kValue] =
          widen<Real>(in.template of<kInput<decltype(k)::kValue>>().get(i));
    });
    return column;
  }

  DEVICE static auto merger(const Arguments& a) {
    return [&a](const Sums& x, const Sums& y) { return a.op.merge(x, y); };
  }

  // Turns a row's sums into its state. The one thread that `reports` also records its loss.
  DEVICE static State conclude(const Layout& g, const Arguments& a,
                               const typename L::Scales& scales, const Place& at,
                               const Header& header, const Row& row, const Sums& sums, bool reports,
                               Tally& tally) {
    Real value;
    const State state = settle(a, scales, header, row, sums, value);
    if (reports) {
      if constexpr (!C::kReduces) {
        L::template Array<kValue>::put(a.address[kValue] + at[kValue], value);
      }
      record(g, a, at, row, value, state, tally);
    }
    return state;
  }

  // With kWritesAtOnce, only the label's own gradient depends on the sums. The others are written
  // as they are read, from this state, and `complete` adds that one. Until then its cell gets the
  // score, which in place other threads may have yet to read.
  DEVICE static State provisional(const Arguments& a, const typename L::Scales& scales,
                                  const Header& header, const Row& row) {
    Real value;
    State state = settle(a, scales, header, row, Sums{}, value);
    state.at_label[0] = row.sample.score;
    return for_marks(state);
  }

  DEVICE static void complete(const Layout& g, const Arguments& a, const Place& at,
                              const State& state) {
    if (!is_void(state)) mend(state, a, at.advanced(state.label, g.step));
  }

  // This and `record` are `conclude` without its store, for a thread that packs several losses.
  DEVICE static State settle(const Arguments& a, const typename L::Scales& scales,
                             const Header& header, const Row& row, const Sums& sums, Real& value) {
    State state{};
    state.label = label_after_masks(header, row);
    const Real upstream = scales.gradient * header.weight * header.upstream;
    value = a.op.finish(sums, row.sample, upstream, state.slopes) * header.weight;
    if constexpr (kHasLabels) {
      const Column own{{row.sample.score}, row.sample.class_weight, row.sample.per_class, true};
      const auto terms = a.op.differentiate(state.slopes, own);
      static_for<L::kOutputs>([&](auto k) {
        state.at_label[decltype(k)::kValue] = L::template output<decltype(k)::kValue>(terms);
      });
    } else {
      state.is_masked = state.label == kIgnored;
    }
    if constexpr (!C::kReduces) value *= scales.value;
    if (state.label < 0) value = filler(state.label);
    return state;
  }

  DEVICE static void record(const Layout& g, const Arguments& a, const Place& at, const Row& row,
                            Real value, const State& state, Tally& tally) {
    if constexpr (C::kReduces) tally.value += value;
    if constexpr (C::kReduces && C::kMeanByWeight) tally.weight += row.sample.class_weight;
    if constexpr (C::kKeepsStates) save(g.buffers, a, at, state);
  }

  // Hands each output for N columns to `store(Constant<slot>, results)`. A skeleton may mark no
  // column as the label's, which saves two instructions on each, and then `mend` that one.
  template <int N, class Store>
  DEVICE static void differentiate(const Arguments& a, const State& state,
                                   const Column (&columns)[N], const Store& store) {
    Terms<Real, C::kInputs> terms[N];
    UNROLL for (int i = 0; i < N; ++i) {
      Column plain = columns[i];
      plain.is_label = false;
      terms[i] = a.op.differentiate(state.slopes, plain);
    }
    emit<N>(store, [&](auto k, int i) {
      constexpr int kOutput = decltype(k)::kValue;
      if constexpr (kHasLabels) {
        if (columns[i].is_label) return state.at_label[kOutput];
      } else if constexpr (C::kMayMask) {
        if (state.is_masked) return Real(0);
      }
      return L::template output<kOutput>(terms[i]);
    });
  }

  template <class Store>
  DEVICE static void mend(const State& state, const Store& store) {
    if constexpr (kHasLabels) {
      emit<1>(store, [&](auto k, int) { return state.at_label[decltype(k)::kValue]; });
    }
  }

  // The same for a label whose column lies at `cell` in the arrays.
  DEVICE static void mend(const State& state, const Arguments& a, const Place& cell) {
    mend(state, [&](auto slot, const Real(&result)[1]) {
      constexpr int kSlot = decltype(slot)::kValue;
      L::template Array<kSlot>::put(a.address[kSlot] + cell[kSlot], result[0]);
    });
  }

  // A row that is masked, or whose label is out of range, gets `fill` for all its columns.
  DEVICE static bool is_void(const State& state) { return kHasLabels && state.label < 0; }

  template <int N, class Store>
  DEVICE static void fill(const State& state, const Store& store) {
    emit<N>(store, [&](auto, int) { return filler(state.label); });
  }

  // A thread that has several rows cannot branch to `fill`. It marks all columns of a void row as
  // the label's, and uses this state.
  DEVICE static State for_marks(State state) {
    if constexpr (kHasLabels) {
      UNROLL for (Real& output : state.at_label) {
        if (is_void(state)) output = filler(state.label);
      }
    }
    return state;
  }

  // A bit for each of a thread's next 32 columns that counts as the label's, which is `ahead`.
  DEVICE static u32 marks(Index ahead, bool is_void) {
    return keep(is_void ? -1 : Unsigned<sizeof(Index)>(ahead) < 32 ? i32(1u << ahead) : 0);
  }

  // Puts a pack of each input into `place` of as many places as shared memory has `room` for, or
  // takes it back. Only the thread that put it there does so, which needs no barrier.
  template <bool kPuts, int N>
  DEVICE static void stash(Packs<C, N>& in, char* shared, int room, int place) {
    static_for<C::kInputs>([&](auto k) {
      constexpr int kSlot = kInput<decltype(k)::kValue>;
      using Array = typename L::template Array<kSlot>;
      using Dense = Pack<typename Array::Type, N>;
      Dense& cell = as<Dense>(shared)[place];
      if constexpr (kPuts) {
        cell = repack<Dense, N>(in.template of<kSlot>());
      } else {
        in.template of<kSlot>() = repack<typename Array::template Loaded<N>, N>(Dense(cell));
      }
      shared += room * sizeof(Dense);
    });
  }

  // The last step of a launch that walks along rows.
  DEVICE static void end(const Totals& totals, const Buffers& buffers, const Arguments& a) {
    if constexpr (L::kSums && C::kPhase == kWhole) {
      L::commit(totals, buffers, a);
    } else if constexpr (L::kSums && C::kPhase == kAccumulate) {
      if (blockIdx.x == 0 && thread_in_block() == 0) arrivals(buffers, a) = 0;
    }
  }

  // How many blocks of RowMerge are done.
  DEVICE static u32& arrivals(const Buffers& buffers, const Arguments& a) {
    return *a.template buffer<u32>(buffers.arrivals);
  }

  // Members that go unused are not read.
  DEVICE static Kept kept(const Buffers& buffers, const Arguments& a, const Place& at) {
    Words words;
    UNROLL for (int i = 0; i < count_of(words.word); ++i) words.word[i] = word(buffers, a, at, i);
    return bit_cast<Kept>(words);
  }

  DEVICE static State saved_state(const Layout& g, const Arguments& a, const Place& at) {
    const Header header = fetch(a, at);
    const Row row = resolve(g, a, header, [](Index) { return Real(0); });
    return {kept(g.buffers, a, at), label_after_masks(header, row)};
  }

  DEVICE static Sums& saved_sums(const Layout& g, const Arguments& a, const Place& at, Index part) {
    const i64 record = at[kWorkspace] * g.parts.value + part;
    return *a.template buffer<Sums>(g.buffers.partials + record * kRecordReals * sizeof(Real));
  }

 private:
  struct Words {
    Real word[sizeof(Kept) / sizeof(Real)];
  };

  // The states of this many rows are interleaved, so that threads on neighbouring rows coalesce.
  static constexpr int kInterleaved = 32;

  DEVICE static Real& word(const Buffers& buffers, const Arguments& a, const Place& at, int i) {
    const auto row = Unsigned<sizeof(Index)>(at[kWorkspace]), own = row % kInterleaved;
    Real* const first = a.template buffer<Real>(buffers.states) + u64(row - own) * kRecordReals;
    return first[own + i * kInterleaved];
  }

  DEVICE static void save(const Buffers& buffers, const Arguments& a, const Place& at,
                          const Kept& state) {
    const Words words = bit_cast<Words>(state);
    UNROLL for (int i = 0; i < count_of(words.word); ++i) word(buffers, a, at, i) = words.word[i];
  }

  template <int N, class Store, class Result>
  DEVICE static void emit(const Store& store, const Result& result) {
    static_for<L::kOutputs>([&](auto k) {
      constexpr int kSlot = L::template kOutput<decltype(k)::kValue>;
      if constexpr (L::template Array<kSlot>::kPresent) {
        Real results[N];
        UNROLL for (int i = 0; i < N; ++i) results[i] = result(k, i);
        store(Constant<kSlot>{}, results);
      }
    });
  }

  DEVICE static Real filler(Index label) {
    return label == kIgnored ? Real(0) : not_a_number<Real>();
  }
};

}  // namespace cupyloss
