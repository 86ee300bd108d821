// Multi-label margin loss: the sum of max(0, 1 - x[y] + x[i]) / C over a row's labels y, and over
// the classes i that are none of them. A team of kLanes lanes takes each row, in chunks of which a
// lane holds kDepth packs of kWidth scores.
#pragma once

#include "own/samples.hip"

namespace cupyloss {

template <class P>
struct NoOptions {};

template <class C>
struct MultilabelMargin {
  using L = Loss<C>;
  using Arguments = typename L::Arguments;
  using Real = typename C::Real;
  using Index = typename C::Index;
  using Place = Offsets<L::kSlots>;

  struct Geometry {
    Buffers buffers;
    Space<C::kRank, L::kSlots> rows;
    Place step;
    i64 columns;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    constexpr int kTeams = kWave / kLanes;
    const auto scales = L::scales(g.buffers, a);
    const Index rows = Index(g.rows.size);
    Totals totals;
    for_each_task_of_wave((rows + kTeams - 1) / kTeams, [&](Index task) {
      const Index row = task * kTeams + threadIdx.x % kWave / kLanes;
      const Place at = g.rows.locate(lesser(row, rows - 1));
      Row{g, a, at, row < rows}.run({a, scales, at}, totals);
    });
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  static constexpr int kScores = kInput<0>, kResult = kGradient<0>;
  static constexpr int kLanes = C::kLanes, kWidth = C::kWidth, kDepth = C::kDepth;
  static constexpr int kHeld = kDepth * kWidth, kChunk = kLanes * kHeld;
  // A team keeps notes on so many labels in shared memory. Each further group of labels takes
  // another sweep over the row.
  static constexpr int kGroup = C::kGroup;

  struct Note {
    Index label;
    Real score;
    u32 tally;  // Of the other classes that come too close to the label.
  };
  static_assert(sizeof(Note) <= C::kNoteBytes);

  template <int kSlot>
  using Array = typename L::template Array<kSlot>;

  struct Chunk {
    Index first;  // This lane's first column.
    typename Array<kScores>::template Loaded<kWidth> packs[kDepth];
  };

  // The teams of a wave shuffle together, so all go on for as long as one of them has labels.
  struct Row {
    const Geometry& g;
    const Arguments& a;
    const Place& at;
    const bool exists;
    const Index columns = Index(g.columns), lane = threadIdx.x % kLanes;
    Note* const notes = as<Note>(dynamic_shared()) + threadIdx.x / kLanes * (kGroup + 1);
    Index count = columns;  // Of the labels.
    Index noted = -1;       // The first of those whose labels and scores the notes hold.

    DEVICE void run(const Samples<C>& sample, Totals& totals) {
      Chunk chunk = load(0);
      const bool is_bad = count_labels(), is_zero = sample.has_no_gradient();
      if (is_bad || sample.is_masked() || !exists) count = 0;
      Real scale = is_bad ? not_a_number<Real>() : sample.upstream() / Real(columns);
      double total = sweep<true>(chunk, 0, is_zero, scale);
      total = wave_sum(is_bad ? not_a_number<double>() : total, kLanes);
      if (lane == 0 && exists) sample.report(total / double(columns), totals);
      if constexpr (C::kWantsGradient) {
        scale = is_zero ? Real(0) : total != total ? Real(total) : scale;
        write_labels(0, scale);
        NO_UNROLL for (Index group = kGroup; ballot(group < count); group += kGroup) {
          sweep<false>(chunk = load(0), group, is_zero, scale);
          write_labels(group, scale);
        }
      }
    }

    // Returns whether one of them is out of range.
    DEVICE bool count_labels() {
      const auto of_team = [&](bool vote) {
        constexpr LaneMask kTeam = ~LaneMask(0) >> (8 * sizeof(LaneMask) - kLanes);
        return ballot(vote) >> (threadIdx.x % kWave - lane) & kTeam;
      };
      bool is_bad = false;
      NO_UNROLL for (Index first = 0; ballot(first < count); first += kLanes) {
        const i64 own = first + lane < count ? label(first + lane) : 0;
        if (const LaneMask ends = of_team(own == -1)) count = first + first_lane(ends);
        is_bad |= of_team(first + lane < count && u64(own) >= u64(columns)) != 0;
      }
      return is_bad;
    }

    DEVICE i64 label(Index j) const { return a.template get<kLabels, i64>(offset<kLabels>(j)); }
    DEVICE Real score(Index i) const { return a.template get<kScores>(offset<kScores>(i)); }

    template <int kSlot>
    DEVICE i64 offset(Index column) const {
      return at[kSlot] + column * Array<kSlot>::distance(g.step[kSlot]);
    }

    // Notes the labels from `first` on, unless that is done, and returns how many those are. The
    // tallies stay with the group that is being swept.
    DEVICE int take_notes(Index first) {
      const int size = int(lesser(count - first, Index(kGroup)));
      if (noted == first) return size;
      noted = first;
      wave_barrier();
      NO_UNROLL for (int j = lane; j < size; j += kLanes) {
        notes[j].score = score(notes[j].label = Index(label(first + j)));
      }
      wave_barrier();
      return size;
    }

    DEVICE static Index column_of(const Chunk& chunk, int i) {
      return chunk.first + i * kLanes * kWidth;
    }

    DEVICE Chunk load(Index start) const {
      Chunk chunk{start + lane * kWidth};
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (column_of(chunk, i) >= columns) continue;
        const char* const from = a.address[kScores] + offset<kScores>(column_of(chunk, i));
        chunk.packs[i] = Array<kScores>::template load<kWidth>(from, g.step[kScores]);
      }
      return chunk;
    }

    // A bit for each of the lane's scores, set if it is in the row and is no label.
    DEVICE u32 find_others(const Chunk& chunk) {
      u32 bits = 0;
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (column_of(chunk, i) < columns) bits |= ((1u << kWidth) - 1) << i * kWidth;
      }
      NO_UNROLL for (Index first = 0; ballot(first < count); first += kGroup) {
        NO_UNROLL for (int j = take_notes(first); j-- > 0;) {
          const auto ahead = Unsigned<sizeof(Index)>(notes[j].label - chunk.first);
          const auto pack = ahead / (kLanes * kWidth), within = ahead % (kLanes * kWidth);
          if (pack < kDepth && within < kWidth) bits &= ~(1u << (pack * kWidth + within));
        }
      }
      return bits;
    }

    // Tallies the labels from `group` on. The first sweep also takes all later labels, returns the
    // lane's hinges, and writes the gradient of each class as if it were no label.
    template <bool kIsFirst>
    DEVICE double sweep(Chunk& chunk, Index group, bool is_zero, Real scale) {
      double total = 0;
      NO_UNROLL for (Index start = 0; start < columns; start += kChunk) {
        const u32 others = find_others(chunk);
        Real x[kHeld], is_other[kHeld], violations[kHeld] = {};
        UNROLL for (int k = 0; k < kHeld; ++k) {
          x[k] = widen<Real>(chunk.packs[k / kWidth].get(k % kWidth));
          is_other[k] = others >> k & 1 ? Real(1) : Real(0);
        }
        const Chunk done = chunk;
        chunk = load(start + kChunk);
        const Index end = kIsFirst ? count : lesser(count, group + kGroup);
        NO_UNROLL for (Index first = group; ballot(first < end); first += kGroup) {
          Real hinges[kHeld] = {}, sum = 0;
          const int size = take_notes(first);
          NO_UNROLL for (int j = 0; ballot(j < size); ++j) {
            const Real tally =
                j < size ? compare(notes[j].score, x, is_other, hinges, violations) : 0;
            if (!C::kWantsGradient || first != group) continue;
            const u32 all = u32(wave_sum(tally, kLanes));
            if (lane == 0) notes[j].tally = start ? notes[j].tally + all : all;
          }
          UNROLL for (int k = 0; k < kHeld; ++k) {
            sum += is_other[k] != 0 ? hinges[k] : Real(0);
            violations[k] = unless_nan(hinges[k], violations[k]);
          }
          total += sum;
        }
        if constexpr (kIsFirst && C::kWantsGradient) write(done, violations, is_zero, scale);
      }
      return total;
    }

    // Adds the hinges against a label's score, and returns how many of the other classes have one.
    DEVICE static Real compare(Real at_label, const Real (&x)[kHeld], const Real (&is_other)[kHeld],
                               Real (&hinges)[kHeld], Real (&violations)[kHeld]) {
      Real tally = 0;
      UNROLL for (int k = 0; k < kHeld; ++k) {
        const Real hinge = (x[k] - at_label) + 1;
        if (hinge <= 0) continue;
        hinges[k] += hinge;
        violations[k] += 1;
        tally += is_other[k];
      }
      return tally;
    }

    DEVICE void write(const Chunk& chunk, const Real (&violations)[kHeld], bool is_zero,
                      Real scale) const {
      UNROLL for (int i = 0; i < kDepth; ++i) {
        Real results[kWidth];
        UNROLL for (int k = 0; k < kWidth; ++k) {
          results[k] = is_zero ? Real(0) : violations[i * kWidth + k] * scale;
        }
        if (!exists || column_of(chunk, i) >= columns) continue;
        Array<kResult>::store(a.address[kResult] + offset<kResult>(column_of(chunk, i)),
                              g.step[kResult], narrow<typename Array<kResult>::Type>(results));
      }
    }

    // A label that is listed twice counts twice, as in PyTorch.
    DEVICE void write_labels(Index group, Real scale) const {
      wave_barrier();
      NO_UNROLL for (Index j = group + lane; j < lesser(count, group + kGroup); j += kLanes) {
        const i64 own = label(j);
        Index repeats = 0;
        NO_UNROLL for (Index k = 0; k < count; ++k) repeats += label(k) == own;
        const Real gradient = -Real(notes[j - group].tally) * Real(repeats) * scale;
        Array<kResult>::put(a.address[kResult] + offset<kResult>(Index(own)), gradient);
      }
      wave_barrier();
    }
  };
};

}  // namespace cupyloss
