// What the kernels of a row loss share: labels, weights, and the step from sums to gradients.
// Its functor has
//
//   struct Sums;    what is accumulated along a row; neutral as constructed
//   struct Slopes;  what the gradient of an element needs to know of its row
//   template <int N> void add(Sums&, const Sample<P>&, const Column<P> (&)[N]) const;
//   Sums merge(const Sums&, const Sums&) const;    the same bits in either order
//   Real finish(const Sums&, const Sample<P>&, Real upstream, Slopes&) const;    the loss
//   Terms<Real, kInputs> differentiate(const Slopes&, const Column<P>&) const;
//
// A functor that gains by seeing several columns at once has, in the place of the last,
//
//   template <int N>
//   void differentiate(const Slopes&, const Column<P> (&)[N], Terms<Real, kInputs> (&)[N]) const;
//
// An input that is outside its domain arrives as NaN. The results are dropped for a row that is
// masked, or whose label is out of range, and the derivatives for one whose upstream gradient is 0.
//
// With N results, `finish` takes and returns Several<Real, N>, and the derivatives are dropped if
// all N upstream gradients are 0. Where one result can be NaN while another is finite, the functor
// multiplies its share of the gradient by `times`, so that its own upstream of 0 masks that share.
#pragma once

#include "core/loss.hip"
#include "rows/records.hip"

namespace cupyloss {

// What a functor is told of a row as a whole.
template <class P>
struct Sample {
  using Real = typename P::Real;

  Real at_label[P::kInputs];
  Real class_weight;  // Of the label.
  Real per_class;     // One over the length of the row.
  Several<Real, P::kRowInputs> inputs;
  Several<Real, P::kPrior> prior;  // The Slopes of the first sweep, if the loss has one.
};

template <class P>
struct Column {
  using Real = typename P::Real;

  Real x[P::kInputs];
  Real class_weight;
  Real per_class;
  i64 index;
  bool is_label;
};

// Rows too few to fill the GPU are split over blocks: kAccumulate leaves each part's sums, and
// RowsMerge turns them into a state per row. A launch of kWhole may keep such states too. From them
// kDifferentiate writes the gradient, in parts of its own. A kWhole writes it if kDifferentiates.
enum Phase { kWhole, kAccumulate, kDifferentiate };

template <class C>
struct Rows {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Sums = typename C::Op::Sums;
  using Slopes = typename C::Op::Slopes;
  using Column = cupyloss::Column<typename C::Pass>;
  using Place = Offsets<L::kSlots>;
  using Values = Several<Real, C::kValues>;

  static_assert(sizeof(Sums) == C::kSumsSize * sizeof(Real), "the loss declares other sums");
  static_assert(sizeof(Slopes) == C::kSlopesSize * sizeof(Real), "the loss declares other slopes");
  static constexpr bool kHasLabels = C::kHasLabels;
  static constexpr int kIgnored = -1, kOutOfRange = -2;  // In the place of a class.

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
    Real weight;
    Values upstream;
    Several<Real, C::kRowInputs> inputs;
    Several<Real, C::kPrior> prior;
  };

  struct Row {
    Index label;
    Sample<typename C::Pass> sample;
  };

  struct WithoutLabel {
    Slopes slopes;
  };

  struct WithLabel : WithoutLabel {
    Real at_label[L::kOutputs];  // The outputs of the label's own column.
  };

  // All that the gradient needs of a row. Without labels, `label` is 0 or kIgnored.
  template <class Label>
  struct StateWith : At<kHasLabels, List<WithoutLabel, WithLabel>> {
    Label label;
  };

  using State = StateWith<Index>;

  // The totals of a thread's current rows, which are few enough for Real.
  struct Tally {
    Real value = 0, weight = 0;

    DEVICE void add_to(Totals& totals) const {
      totals = {totals.value + value, totals.weight + weight};
    }
  };

  // Calls `body(Constant<slot>)` for each operand that goes into a header.
  template <class Body>
  DEVICE static void for_each_in_header(const Body& body) {
    body(Constant<kLabels>{});
    body(Constant<kSampleWeight>{});
    static_for<C::kValues>(
        [&](auto k) { body(Constant<L::template kUpstreamOf<decltype(k)::kValue>>{}); });
    static_for<C::kRowInputs>(
        [&](auto k) { body(Constant<L::template kRowInput<decltype(k)::kValue>>{}); });
  }

  // `read(Constant<slot>)` gives the element of each of those that belongs to the row `at`.
  template <class Read>
  DEVICE static Header header(const Layout& g, const Arguments& a, const Place& at,
                              const Read& read) {
    Header header{widen<i64>(read(Constant<kLabels>{})),
                  widen<Real>(read(Constant<kSampleWeight>{}))};
    static_for<C::kValues>([&](auto k) {
      constexpr int kIndex = decltype(k)::kValue;
      header.upstream.of[kIndex] = widen<Real>(read(Constant<L::template kUpstreamOf<kIndex>>{}));
    });
    static_for<C::kRowInputs>([&](auto k) {
      constexpr int kIndex = decltype(k)::kValue;
      header.inputs.of[kIndex] =
          admit<C::kInputs + kIndex>(read(Constant<L::template kRowInput<kIndex>>{}));
    });
    if constexpr (C::kPrior > 0 && !C::kBothSweeps) {
      header.prior = records<decltype(header.prior)>(a, g.buffers.priors).load(number(at));
    }
    return header;
  }

  DEVICE static Header fetch(const Layout& g, const Arguments& a, const Place& at) {
    return header(g, a, at, [&](auto slot) { return read_at<decltype(slot)::kValue>(a, at); });
  }

  // `at_label(Constant<i>, label)` gives input i there, as a Real.
  template <class AtLabel>
  DEVICE static Row resolve(const Layout& g, const Arguments& a, const Header& header,
                            const AtLabel& at_label) {
    Row row{0, {{}, 1, Real(g.per_class), header.inputs, header.prior}};
    if constexpr (kHasLabels) {
      const Labels labels{g.columns, g.ignore_index};
      if (labels.ignores<C>(header.label)) {
        row.label = kIgnored;
        row.sample.class_weight = 0;
      } else if (labels.lacks(header.label)) {
        // It counts in the mean if all classes count alike, so the other rows stay finite.
        row.label = kOutOfRange;
        row.sample.class_weight = !L::template Array<kClassWeight>::kPresent;
      } else {
        row.label = Index(header.label);
        static_for<C::kInputs>(
            [&](auto k) { row.sample.at_label[decltype(k)::kValue] = at_label(k, row.label); });
        row.sample.class_weight = class_weight(g, a, row.label);
      }
    }
    return row;
  }

  DEVICE static Row resolve(const Layout& g, const Arguments& a, const Header& header,
                            const Place& at) {
    return resolve(g, a, header, [&](auto k, Index label) {
      constexpr int kIndex = decltype(k)::kValue;
      constexpr int kSlot = kInput<kIndex>;
      return admit<kIndex>(
          L::template Array<kSlot>::read(a.address[kSlot] + (at[kSlot] + label * g.step[kSlot])));
    });
  }

  DEVICE static Real class_weight(const Layout& g, const Arguments& a, Index column) {
    const i64 step = L::template Array<kClassWeight>::distance(g.step[kClassWeight]);
    return a.template get<kClassWeight>(column * step);
  }

  // Widens an element of input kIndex, and holds it to its domain.
  template <int kIndex, class T>
  DEVICE static Real admit(T stored) {
    return At<kIndex, typename C::Domains>::template admit<T>(widen<Real>(stored));
  }

  // Element i of each input's pack, as a column that is not the label's.
  template <int N>
  DEVICE static Column column(const Layout& g, const Packs<C, N>& in, int i, i64 index,
                              Real weight) {
    Column column{{}, weight, Real(g.per_class), index, false};
    static_for<C::kInputs>([&](auto k) {
      constexpr int kIndex = decltype(k)::kValue;
      column.x[kIndex] = admit<kIndex>(in.template of<kInput<kIndex>>().get(i));
    });
    return column;
  }

  template <class Op>
  DEVICE static auto merger(const Op& op) {
    return [&op](const typename Op::Sums& x, const typename Op::Sums& y) { return op.merge(x, y); };
  }

  // A skeleton that holds whole rows takes kBothSweeps of a loss in one launch. It sums a row with
  // this functor first, which has the main one's options, and hands those sums to `set_prior`.
  template <class Config = C>
  DEVICE static auto first_op(const Arguments& a) {
    return bit_cast<typename Config::FirstOp>(a.op);
  }

  template <class Op>
  DEVICE static void set_prior(const Op& op, const typename Op::Sums& sums, Row& row) {
    typename Op::Slopes slopes;
    op.finish(sums, row.sample, 0, slopes);
    row.sample.prior = bit_cast<decltype(row.sample.prior)>(slopes);
  }

  // Turns a row's sums into its state. The one thread that `reports` also records its loss.
  DEVICE static State conclude(const Layout& g, const Arguments& a,
                               const typename L::Scales& scales, const Place& at,
                               const Header& header, const Row& row, const Sums& sums, bool reports,
                               Tally& tally) {
    Values values;
    const State state = finish(a, scales, header, row, sums, values);
    if (reports) {
      static_for<C::kReduces ? 0 : C::kValues>([&](auto k) {
        constexpr int kSlot = L::template kValueOf<decltype(k)::kValue>;
        L::template Array<kSlot>::put(a.address[kSlot] + at[kSlot], values.of[decltype(k)::kValue]);
      });
      record(g, a, at, row, values, state, tally);
    }
    return state;
  }

  // This and `record` are `conclude` without its store, for a thread that packs several losses.
  DEVICE static State finish(const Arguments& a, const typename L::Scales& scales,
                             const Header& header, const Row& row, const Sums& sums,
                             Values& values) {
    State state{};
    const Index label = label_after_masks(header, row);
    Values upstream = header.upstream;
    bool has_no_gradient = true;
    UNROLL for (Real& own : upstream.of) {
      has_no_gradient &= L::is_zero_upstream(a, own);
      own *= scales.gradient * header.weight;
    }
    state.label = has_no_gradient ? kIgnored : label;
    if constexpr (C::kValues == 1) {
      values.of[0] = a.op.finish(sums, row.sample, upstream.of[0], state.slopes);
    } else {
      values = a.op.finish(sums, row.sample, upstream, state.slopes);
    }
    if constexpr (kHasLabels) {
      Column own[1] = {{{}, row.sample.class_weight, row.sample.per_class, row.label, true}};
      UNROLL for (int k = 0; k < C::kInputs; ++k) own[0].x[k] = row.sample.at_label[k];
      Terms<Real, C::kInputs> terms[1];
      derive(a.op, state.slopes, own, terms, 0);
      static_for<L::kOutputs>([&](auto k) {
        state.at_label[decltype(k)::kValue] = L::template output<decltype(k)::kValue>(terms[0]);
      });
    }
    UNROLL for (Real& value : values.of) {
      value *= header.weight;
      if constexpr (!C::kReduces) value *= scales.value;
      if (label < 0) value = filler(label);
    }
    return state;
  }

  DEVICE static void record(const Layout& g, const Arguments& a, const Place& at, const Row& row,
                            const Values& values, const State& state, Tally& tally) {
    if constexpr (C::kReduces) tally.value += values.of[0];
    if constexpr (C::kReduces && C::kMeanByWeight) tally.weight += row.sample.class_weight;
    if constexpr (C::kIsFirstSweep) {
      records<Slopes>(a, g.buffers.priors).save(number(at), state.slopes);
    } else if constexpr (C::kKeepsStates) {
      records<Kept>(a, g.buffers.states).save(number(at), Kept{state, state.label});
    }
  }

  // Hands each output for N columns to `store(Constant<slot>, results)`. A skeleton may mark no
  // column as the label's, which saves two instructions on each, and then call `store_label`.
  template <int N, class Store>
  DEVICE static void differentiate(const Arguments& a, const State& state,
                                   const Column (&columns)[N], const Store& store) {
    Terms<Real, C::kInputs> terms[N];
    Column plain[N];
    UNROLL for (int i = 0; i < N; ++i) {
      plain[i] = columns[i];
      plain[i].is_label = false;
    }
    derive(a.op, state.slopes, plain, terms, 0);
    emit<N>(store, [&](auto k, int i) {
      constexpr int kOutput = decltype(k)::kValue;
      Real at_mark = 0;  // Without labels, only the columns of a void row are marked.
      if constexpr (kHasLabels) at_mark = state.at_label[kOutput];
      return columns[i].is_label ? at_mark : L::template output<kOutput>(terms[i]);
    });
  }

  template <class Store>
  DEVICE static void store_label(const State& state, const Store& store) {
    if constexpr (kHasLabels) {
      emit<1>(store, [&](auto k, int) { return state.at_label[decltype(k)::kValue]; });
    }
  }

  // A row is void if it is masked, its upstream gradient is 0, or its label is out of range. It
  // gets `fill` for all its columns.
  DEVICE static bool is_void(const State& state) { return state.label < 0; }

  template <int N, class Store>
  DEVICE static void fill(const State& state, const Store& store) {
    emit<N>(store, [&](auto, int) { return filler(state.label); });
  }

  // A thread that holds several rows cannot branch to `fill` for one of them. It marks all columns
  // of a void row as the label's, and uses this state, whose label's outputs are the filler.
  DEVICE static State for_marks(State state) {
    if constexpr (kHasLabels) {
      UNROLL for (Real& output : state.at_label) {
        if (is_void(state)) output = filler(state.label);
      }
    }
    return state;
  }

  // Loads the first `count` of kDepth packs, each of which holds one column of N rows. They begin
  // at `start(Constant<slot>)`, and lie `step` apart.
  template <int N, int kDepth, class Start>
  DEVICE static void load_across(Packs<C, N> (&packs)[kDepth], const Start& start,
                                 const Place& step, const Place& row_stride, Index count) {
    static_for<C::kInputs>([&](auto k) {
      constexpr int kSlot = kInput<decltype(k)::kValue>;
      for_each_place<kDepth>(start(Constant<kSlot>{}), step[kSlot], count, [&](int i, char* from) {
        packs[i].template of<kSlot>() =
            L::template Array<kSlot>::template load<N>(from, row_stride[kSlot]);
      });
    });
  }

  // Writes the outputs of such packs, given `column(row, pack)` and states that are `for_marks`.
  // Packs past `count` are worked out from whatever they hold, and dropped.
  template <int N, int kDepth, class GetColumn, class Start>
  DEVICE static void write_across(const Arguments& a, const State (&states)[N],
                                  const GetColumn& column, Constant<kDepth>, const Start& start,
                                  const Place& step, const Place& row_stride, Index count) {
    Real results[L::kSlots][kDepth][N];
    UNROLL for (int r = 0; r < N; ++r) {
      Column columns[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        columns[i] = column(r, i);
        columns[i].is_label |= is_void(states[r]);
      }
      differentiate(a, states[r], columns, [&](auto slot, const Real(&of_row)[kDepth]) {
        UNROLL for (int i = 0; i < kDepth; ++i) results[decltype(slot)::kValue][i][r] = of_row[i];
      });
    }
    static_for<L::kOutputs>([&](auto k) {
      constexpr int kSlot = L::template kOutput<decltype(k)::kValue>;
      using Array = typename L::template Array<kSlot>;
      if constexpr (Array::kPresent) {
        for_each_place<kDepth>(start(Constant<kSlot>{}), step[kSlot], count, [&](int i, char* to) {
          Array::store(to, row_stride[kSlot], narrow<typename Array::Type>(results[kSlot][i]));
        });
      }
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

  // How many blocks of RowsMerge are done.
  DEVICE static u32& arrivals(const Buffers& buffers, const Arguments& a) {
    return *a.template buffer<u32>(buffers.arrivals);
  }

  DEVICE static State saved_state(const Buffers& buffers, const Arguments& a, const Place& at) {
    const Kept kept = records<Kept>(a, buffers.states).load(number(at));
    return {kept, Index(kept.label)};
  }

  DEVICE static Sums& saved_sums(const Layout& g, const Arguments& a, const Place& at, Index part) {
    return a.template buffer<Sums>(g.buffers.partials)[at[kWorkspace] * g.parts.value + part];
  }

 private:
  // A state in the workspace has a 64-bit label, since the launch that reads it may have another
  // Index than the launch that wrote it.
  using Kept = StateWith<i64>;

  // The functor's `differentiate` of several columns. The last argument prefers its own to the
  // loop.
  template <class Op, int N>
  DEVICE static auto derive(const Op& op, const Slopes& slopes, const Column (&columns)[N],
                            Terms<Real, C::kInputs> (&terms)[N], int)
      -> decltype(op.differentiate(slopes, columns, terms)) {
    op.differentiate(slopes, columns, terms);
  }

  template <class Op, int N>
  DEVICE static void derive(const Op& op, const Slopes& slopes, const Column (&columns)[N],
                            Terms<Real, C::kInputs> (&terms)[N], long) {
    UNROLL for (int i = 0; i < N; ++i) terms[i] = op.differentiate(slopes, columns[i]);
  }

  // The row's number. The host sets the workspace's strides so that its offset counts rows.
  DEVICE static auto number(const Place& at) { return Unsigned<sizeof(Index)>(at[kWorkspace]); }

  template <class T>
  DEVICE static Records<T> records(const Arguments& a, i64 offset) {
    return {a.template buffer<char>(offset)};
  }

  template <int kSlot>
  DEVICE static auto read_at(const Arguments& a, const Place& at) {
    return L::template Array<kSlot>::read(a.address[kSlot] + at[kSlot]);
  }

  // A weight of 0 masks the row, even if its label is out of range. This is no part of `resolve`,
  // so that the sums along the row need not wait for the class weight's load.
  DEVICE static Index label_after_masks(const Header& header, const Row& row) {
    const bool has_no_weight = !C::kWeighsColumns && row.label >= 0 && row.sample.class_weight == 0;
    const bool is_weighted = L::template Array<kClassWeight>::kPresent;
    return L::is_masked(header.weight) || (is_weighted && has_no_weight) ? kIgnored : row.label;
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
    return !kHasLabels || label == kIgnored ? Real(0) : not_a_number<Real>();
  }
};

}  // namespace cupyloss
