// A row loss with so few columns that a thread takes whole rows into its registers, and needs no
// other thread to conclude them. It has kDepth groups of kWidth neighbouring rows. A pack holds
// one column of a group, or if that is a single row, up to kRun of its columns.
//
// A wave's loads along rows are scattered, and the cache hides that. Scattered stores would each
// write part of a sector, which is slow. So the wave lays out the results of kGatheredSlots in
// shared memory as they will lie in their arrays, and copies them from there in vectors.
//
// Registers cannot be indexed at run time. So the kernel has a loop for each length that it serves,
// from kShortest to kLongest, and a launch runs one of them.
#pragma once

#include "rows/rows.hip"

namespace cupyloss {

template <class C>
struct RowsShort {
  using L = Loss<C>;
  using R = Rows<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = typename R::Place;

  struct Geometry {
    typename R::Layout layout;
    Space<C::kRank, L::kSlots> groups;
    Place row_stride;
    Place gathered;  // Where each result begins in shared memory.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    Totals totals;
    static_for<C::kLongest - C::kShortest + 1>([&](auto k) {
      constexpr int kColumns = C::kShortest + decltype(k)::kValue;
      if (g.layout.columns == kColumns) totals = walk<kColumns>(g, a);
    });
    R::end(totals, g.layout.buffers, a);
  }

 private:
  static constexpr int kRows = C::kWidth, kWaveGroups = kWave * C::kDepth;
  static_assert(C::kLongest <= 64, "`pick` looks at six bits of a label");
  static_assert(kRows == 1 || (C::kRun == 1 && C::kGatheredSlots == 0));

  template <int kSlot>
  using Array = typename L::template Array<kSlot>;
  template <int kSlot>
  using Element = typename Array<kSlot>::Type;
  template <int kSlot>
  static constexpr bool kIsGathered = C::kGatheredSlots >> kSlot & 1;

  DEVICE static int lane() { return threadIdx.x % kWave; }
  DEVICE static int wave_start() { return threadIdx.x / kWave * kWaveGroups; }

  template <int kColumns>
  DEVICE static Totals walk(const Geometry& g, const Arguments& a) {
    const auto scales = L::scales(g.layout.buffers, a);
    const Index size = Index(g.groups.size), batch = blockDim.x * C::kDepth;
    Totals totals;
    NO_UNROLL for (Index start = blockIdx.x * batch; start < size; start += gridDim.x * batch) {
      const Index first = start + wave_start();
      const int count = int(lesser(size - first, Index(kWaveGroups)));
      const auto own = [](int i) { return i * kWave + lane(); };
      Group<kColumns> groups[C::kDepth];
      // Past the end a thread reads the last group again, which costs less than a branch.
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        groups[i].load(g, a, lesser(first + own(i), size - 1));
      }
      typename R::Tally tally;
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (own(i) < count) groups[i].evaluate(g, a, scales, wave_start() + own(i), tally);
      }
      tally.add_to(totals);
      if constexpr (C::kGatheredSlots != 0) {
        wave_barrier();
        static_for<L::kSlots>([&](auto slot) {
          constexpr int kSlot = decltype(slot)::kValue;
          if constexpr (kIsGathered<kSlot>) copy_out<kSlot, kColumns>(g, a, first, count);
        });
        wave_barrier();
      }
    }
    return totals;
  }

  // Row `number` of the block's batch.
  template <int kSlot, int kColumns>
  DEVICE static Element<kSlot>* gathered(const Geometry& g, int number) {
    return as<Element<kSlot>>(dynamic_shared() + g.gathered[kSlot]) + number * kColumns;
  }

  template <int kSlot, int kColumns>
  DEVICE static void copy_out(const Geometry& g, const Arguments& a, Index first, int count) {
    constexpr int kPerVector = kVectorBytes / Array<kSlot>::kBytes;
    constexpr int kVectors = kWaveGroups * kColumns / kPerVector;
    using Whole = Pack<Element<kSlot>, kPerVector>;
    const auto* const from = gathered<kSlot, kColumns>(g, wave_start());
    auto* const to = as<Element<kSlot>>(a.address[kSlot]) + i64(first) * kColumns;
    if (count < kWaveGroups) {
      NO_UNROLL for (int i = lane(); i < count * kColumns; i += kWave) to[i] = from[i];
      return;
    }
    UNROLL for (int done = 0; done < kVectors; done += kWave) {
      if (const int i = done + lane(); i < kVectors) {
        reinterpret_cast<Whole*>(to)[i] = reinterpret_cast<const Whole*>(from)[i];
      }
    }
  }

  // The kRows neighbouring rows that a thread holds. Their elements are numbered down one column
  // after another, and go into packs in that order.
  template <int kColumns>
  class Group {
   public:
    DEVICE void load(const Geometry& g, const Arguments& a, Index number) {
      at = g.groups.locate(number);
      R::for_each_in_header([&](auto slot) { load_header<decltype(slot)::kValue>(g, a); });
      static_for<C::kInputs>([&](auto k) {
        constexpr int kSlot = kInput<decltype(k)::kValue>;
        for_each_pack<kSlot>(g, a, [&](int i, const char* from, i64 step) {
          packs[i].template of<kSlot>() = Array<kSlot>::template load<kPack>(from, step);
        });
      });
    }

    // `number` counts within the block's batch.
    DEVICE void evaluate(const Geometry& g, const Arguments& a, const typename L::Scales& scales,
                         int number, typename R::Tally& tally) const {
      Real values[C::kValues][kRows];
      Results results[L::kSlots];
      UNROLL for (int r = 0; r < kRows; ++r) {
        typename R::Column columns[kColumns];
        UNROLL for (int j = 0; j < kColumns; ++j) {
          const Real weight = R::class_weight(g.layout, a, j);
          columns[j] = R::column(g.layout, packs[pack_of(r, j)], place_of(r, j), j, weight);
        }
        const Place own = at.advanced(r, g.row_stride);
        const auto header = R::header(g.layout, a, own, [&](auto slot) {
          return headers.template of<decltype(slot)::kValue>().get(r);
        });
        Real at_label[C::kInputs];
        const i32 label = keep(i32(header.label));
        UNROLL for (int k = 0; k < C::kInputs; ++k) at_label[k] = pick(columns, k, label);
        const auto held = [&](auto k, Index) { return at_label[decltype(k)::kValue]; };
        // A loss that needs no other column fetches the label's alone, and the loads above go.
        auto row = C::kReadsColumns ? R::resolve(g.layout, a, header, held)
                                    : R::resolve(g.layout, a, header, own);
        mark(columns, i32(row.label), -1);
        if constexpr (C::kBothSweeps) {
          const auto op = R::first_op(a);
          typename C::FirstOp::Sums first;
          op.add(first, row.sample, columns);
          R::set_prior(op, first, row);
        }
        typename R::Sums sums;
        a.op.add(sums, row.sample, columns);
        typename R::Values own_values;
        const auto state = R::finish(a, scales, header, row, sums, own_values);
        R::record(g.layout, a, own, row, own_values, state, tally);
        UNROLL for (int k = 0; k < C::kValues; ++k) values[k][r] = own_values.of[k];

        mark(columns, i32(row.label), keep(R::is_void(state) ? 0 : -1));
        R::differentiate(a, R::for_marks(state), columns, [&](auto slot, const auto& of_row) {
          Results& to = results[decltype(slot)::kValue];
          UNROLL for (int j = 0; j < kColumns; ++j) to[pack_of(r, j)][place_of(r, j)] = of_row[j];
        });
      }
      static_for<C::kReduces ? 0 : C::kValues>([&](auto k) {
        constexpr int kSlot = L::template kValueOf<decltype(k)::kValue>;
        Array<kSlot>::store(a.address[kSlot] + at[kSlot], g.row_stride[kSlot],
                            narrow<Element<kSlot>>(values[decltype(k)::kValue]));
      });
      static_for<L::kOutputs>([&](auto k) {
        constexpr int kSlot = L::template kOutput<decltype(k)::kValue>;
        if constexpr (Array<kSlot>::kPresent) store<kSlot>(g, a, number, results[kSlot]);
      });
    }

   private:
    // The largest power of two that divides the length is its lowest bit.
    static constexpr int kPack = kRows * lesser(kColumns & -kColumns, C::kRun);
    static constexpr int kPacks = kRows * kColumns / kPack;
    using Results = Real[kPacks][kPack];

    Place at;
    Packs<C, kRows> headers;
    Packs<C, kPack> packs[kPacks];

    DEVICE static int pack_of(int r, int j) { return (j * kRows + r) / kPack; }
    DEVICE static int place_of(int r, int j) { return (j * kRows + r) % kPack; }

    template <int kSlot>
    DEVICE void load_header(const Geometry& g, const Arguments& a) {
      headers.template of<kSlot>() =
          Array<kSlot>::template load<kRows>(a.address[kSlot] + at[kSlot], g.row_stride[kSlot]);
    }

    // Calls `visit(i, address, step)` for each pack, whose elements lie `step` apart.
    template <int kSlot, class Visit>
    DEVICE void for_each_pack(const Geometry& g, const Arguments& a, const Visit& visit) const {
      char* const first = a.address[kSlot] + at[kSlot];
      if constexpr (kRows == 1 && Array<kSlot>::kAccess <= kAdjacent) {
        constexpr int kBytes = Array<kSlot>::kBytes;
        UNROLL for (int i = 0; i < kPacks; ++i) visit(i, first + i * kPack * kBytes, kBytes);
      } else {
        const i64 step = g.layout.step[kSlot], inside = kRows > 1 ? g.row_stride[kSlot] : step;
        for_each_place<kPacks>(first, kPack / kRows * step, kPacks,
                               [&](int i, char* address) { visit(i, address, inside); });
      }
    }

    template <int kSlot>
    DEVICE void store(const Geometry& g, const Arguments& a, int number,
                      const Results& results) const {
      if constexpr (kIsGathered<kSlot>) {
        auto* const row =
            reinterpret_cast<Pack<Element<kSlot>, kPack>*>(gathered<kSlot, kColumns>(g, number));
        UNROLL for (int i = 0; i < kPacks; ++i) row[i] = narrow<Element<kSlot>>(results[i]);
      } else {
        for_each_pack<kSlot>(g, a, [&](int i, char* to, i64 step) {
          Array<kSlot>::store(to, step, narrow<Element<kSlot>>(results[i]));
        });
      }
    }

    // Marks the columns that agree with the label in these `bits`, which is a single instruction.
    // With no bits, it marks them all.
    DEVICE static void mark(typename R::Column (&columns)[kColumns], i32 label, i32 bits) {
      UNROLL for (int j = 0; j < kColumns; ++j) columns[j].is_label =
          R::kHasLabels ? ((label ^ j) & bits) == 0 : bits == 0;
    }

    // The label's element of one input. Registers cannot be indexed, so this is a binary tree of
    // selects, with one comparison for each bit of the label.
    template <int kFirst = 0, int kBit = 32>
    DEVICE static Real pick(const typename R::Column (&columns)[kColumns], int input, i32 label) {
      if constexpr (kBit == 0) {
        return columns[kFirst].x[input];
      } else if constexpr (kFirst + kBit >= kColumns) {
        return pick<kFirst, kBit / 2>(columns, input, label);
      } else {
        const Real low = pick<kFirst, kBit / 2>(columns, input, label);
        const Real high = pick<kFirst + kBit, kBit / 2>(columns, input, label);
        return label & kBit ? high : low;
      }
    }
  };
};

}  // namespace cupyloss
