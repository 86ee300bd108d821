// Multi-label margin loss: the sum of max(0, 1 - x[y] + x[i]) / C over a row's labels y, and over
// the classes i that are none of them. A wave takes each row.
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
    const auto scales = L::scales(g.buffers, a);
    Totals totals;
    for_each_task_of_wave(Index(g.rows.size), [&](Index row) {
      const Place at = g.rows.locate(row);
      Row(g, a, at).run({a, scales, at}, totals);
    });
    if constexpr (L::kSums) L::commit(totals, g.buffers, a);
  }

 private:
  static constexpr int kScores = kInput<0>, kResult = kGradient<0>, kDepth = 4;
  // The classes of which a lane keeps its own as the bits of one register.
  static constexpr int kWindow = 32 * kWave;

  struct Row {
    const Geometry& g;
    const Arguments& a;
    const Place& at;
    const Index columns = Index(g.columns), lane = threadIdx.x % kWave;
    Index count = columns;  // Of the labels.
    bool is_bad = false;

    DEVICE Row(const Geometry& g, const Arguments& a, const Place& at) : g(g), a(a), at(at) {
      for (Index first = 0; first < count; first += kWave) {
        const i64 own = first + lane < columns ? label(first + lane) : 0;
        if (const LaneMask ends = ballot(own == -1)) count = first + first_lane(ends);
        is_bad |= ballot(first + lane < count && u64(own) >= u64(columns)) != 0;
      }
    }

    DEVICE void run(const Samples<C>& sample, Totals& totals) {
      const bool is_void = is_bad || sample.is_masked(), is_zero = sample.has_no_gradient();
      const Real scale = is_bad ? not_a_number<Real>() : sample.upstream() / Real(columns);
      if (is_void) count = 0;
      double total = 0;
      for (Index first = lane; first < columns; first += kDepth * kWave) {
        total += against_labels(first, is_zero, scale);
      }
      total = is_bad ? not_a_number<double>() : wave_sum(total);
      if (lane == 0) sample.report(total / double(columns), totals);
      if constexpr (C::kWantsGradient) {
        write_labels(is_zero ? Real(0) : total != total ? Real(total) : scale);
      }
    }

    DEVICE i64 label(Index j) const {
      return a.template get<kLabels, i64>(at[kLabels] + j * g.step[kLabels]);
    }

    DEVICE Real score(Index i) const {
      return a.template get<kScores>(at[kScores] + i * g.step[kScores]);
    }

    DEVICE void write(Index i, Real gradient) const {
      L::template Array<kResult>::put(a.address[kResult] + at[kResult] + i * g.step[kResult],
                                      gradient);
    }

    // Returns the hinges of kDepth classes, and writes the gradient of those that are no label.
    DEVICE double against_labels(Index first, bool is_zero, Real scale) const {
      Real x[kDepth], violations[kDepth] = {};
      double hinges[kDepth] = {}, total = 0;
      bool is_other[kDepth];
      UNROLL for (int k = 0; k < kDepth; ++k) {
        is_other[k] = first + k * kWave < columns;
        x[k] = is_other[k] ? score(first + k * kWave) : Real(0);
      }
      NO_UNROLL for (Index j = 0; j < count; ++j) {
        const Index own = Index(label(j));
        const Real at_label = score(own);
        UNROLL for (int k = 0; k < kDepth; ++k) {
          const Real hinge = rectify((x[k] - at_label) + 1);
          hinges[k] += hinge;
          violations[k] += hinge > 0 ? Real(1) : hinge;
          is_other[k] &= own != first + k * kWave;
        }
      }
      UNROLL for (int k = 0; k < kDepth; ++k) {
        if (!is_other[k]) continue;
        total += hinges[k];
        write(first + k * kWave, is_zero ? Real(0) : violations[k] * scale);
      }
      return total;
    }

    DEVICE u32 labels_in_window(Index first) const {
      u32 bits = 0;
      NO_UNROLL for (Index j = 0; j < count; ++j) {
        const Index ahead = Index(label(j)) - first - lane;
        if (ahead >= 0 && ahead < kWindow && ahead % kWave == 0) bits |= 1u << ahead / kWave;
      }
      return bits;
    }

    // A label that is listed twice counts twice, as in PyTorch.
    DEVICE void write_labels(Real scale) const {
      const u32 in_first_window = labels_in_window(0);
      NO_UNROLL for (Index j = 0; j < count; ++j) {
        const Index own = Index(label(j));
        const Real at_label = score(own);
        Index violations = 0, repeats = 0;
        NO_UNROLL for (Index first = 0; first < columns; first += kWindow) {
          u32 bits = first ? labels_in_window(first) : in_first_window;
          for (Index i = first + lane; i < lesser(first + kWindow, columns);
               i += kWave, bits >>= 1) {
            violations += !(bits & 1) && (score(i) - at_label) + 1 > 0;
          }
        }
        for (Index k = lane; k < count; k += kWave) repeats += label(k) == own;
        const Real gradient = -Real(wave_sum(violations)) * Real(wave_sum(repeats)) * scale;
        if (lane == 0) write(own, gradient);
      }
    }
  };
};

}  // namespace cupyloss
