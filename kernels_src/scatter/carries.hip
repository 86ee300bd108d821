// Finishes the runs of equal keys that ScatterSorted left open at the ends of its chunks.
//
// A chunk leaves the keys of its first and last run, and a row of sums for each; if the two are one
// run, it leaves only the first row. A team of kLanes takes each chunk, and sums the runs that
// begin there. A hot key's run may go on through thousands of chunks, so the whole block sums such
// a run.
#pragma once

#include "scatter/scatter.hip"

namespace cupyloss {

template <class C>
struct ScatterCarries {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Key = typename C::Key;
  using Index = typename C::Index;
  static constexpr int kWidth = C::kWidth, kLanes = C::kLanes, kDepth = C::kDepth;
  static constexpr int kTeams = C::kThreads / kLanes, kWaves = C::kThreads / kWave;

  struct Geometry {
    ScatterLayout<C> layout;
    Divisor strips;
    i64 chunks, apart;
    i64 keys, sums;  // Offsets in the workspace.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    __shared__ LaneMask hot_lanes[kWaves];
    NO_UNROLL for (i64 task = blockIdx.x; task < g.strips.value * g.apart; task += gridDim.x) {
      // Hot keys tend to be neighbours, so a block's chunks lie far apart. Some teams have none.
      const auto chunk = [&](int team) { return Index(g.strips.quotient(task) + team * g.apart); };
      const Column column{g, a, Index(g.strips.remainder(task)) * kLanes + Index(threadIdx.x)};
      const bool is_hot = column.finish_short_runs(chunk(threadIdx.y));
      const LaneMask own = ballot(is_hot && threadIdx.x == 0);
      if (thread_in_block() % kWave == 0) hot_lanes[thread_in_block() / kWave] = own;
      __syncthreads();
      NO_UNROLL for (int wave = 0; wave < kWaves; ++wave) {
        for (LaneMask hot = hot_lanes[wave]; hot; hot &= hot - 1) {
          column.finish_hot_run(chunk((wave * kWave + first_lane(hot)) / kLanes));
        }
      }
      __syncthreads();
    }
  }

 private:
  static constexpr Key kNoKey = -1;
  using Row = Pack<Real, kWidth>;

  struct Sums {
    Real of[kWidth];

    DEVICE void add(const Row& row) { UNROLL for (int k = 0; k < kWidth; ++k) of[k] += row.get(k); }
  };

  // One pack of every row.
  struct Column {
    const Geometry& g;
    const Arguments& a;
    const Index pack;

    // Returns whether the chunk's last run is left to `finish_hot_run`.
    DEVICE bool finish_short_runs(Index chunk) const {
      const Key before = key(2 * chunk - 1), head = key(2 * chunk), tail = key(2 * chunk + 1);
      Key later[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) later[i] = key(2 * (chunk + 1 + i));
      if (tail == kNoKey || tail == before) return false;

      const bool ends_head = head != before && head != tail, is_hot = later[kDepth - 1] == tail;
      const Row of_head = row(2 * chunk, ends_head);
      Row rows[kDepth];
      rows[0] = row(2 * chunk + (head != tail), !is_hot);
      UNROLL for (int i = 1; i < kDepth; ++i) {
        rows[i] = row(2 * (chunk + i), !is_hot && later[i - 1] == tail);
      }
      Sums sums{}, head_sums{};
      head_sums.add(of_head);
      UNROLL for (const Row& next : rows) sums.add(next);
      if (ends_head) write(head, head_sums);
      if (!is_hot) write(tail, sums);
      return is_hot;
    }

    DEVICE void finish_hot_run(Index chunk) const {
      const Key own = key(2 * chunk + 1);
      const Index start = 2 * chunk + (key(2 * chunk) != own);
      // The run may be long enough for floats to drift.
      double totals[kWidth] = {};
      Key keys[kDepth];
      Index first = chunk + threadIdx.y;
      NO_UNROLL do {
        Row rows[kDepth];
        UNROLL for (int i = 0; i < kDepth; ++i, first += kTeams) {
          const Index carry = greater(2 * first, start);
          keys[i] = key(carry);
          rows[i] = row(carry, first < Index(g.chunks));
        }
        Sums batch{};
        UNROLL for (int i = 0; i < kDepth; ++i) {
          if (keys[i] == own) batch.add(rows[i]);
        }
        UNROLL for (int k = 0; k < kWidth; ++k) totals[k] += batch.of[k];
      }
      while (keys[kDepth - 1] == own);

      Sums sums;
      UNROLL for (int k = 0; k < kWidth; ++k) {
        sums.of[k] = Real(totals[k]);
        UNROLL for (int mask = kLanes; mask < kWave; mask *= 2) {
          sums.of[k] += exchange(sums.of[k], mask);
        }
      }
      Row* const of_wave = as<Row>(dynamic_shared()) + threadIdx.x;
      const int thread = thread_in_block();
      if (thread % kWave < kLanes) of_wave[thread / kWave * kLanes] = narrow<Real>(sums.of);
      __syncthreads();
      if (threadIdx.y == 0) {
        UNROLL for (int wave = 1; wave < kWaves; ++wave) sums.add(of_wave[wave * kLanes]);
        write(own, sums);
      }
      __syncthreads();
    }

    DEVICE bool exists() const { return pack < Index(g.layout.packs.size); }

    DEVICE Key key(Index carry) const {
      return carry >= 0 && carry < Index(2 * g.chunks) ? a.template buffer<Key>(g.keys)[carry]
                                                       : kNoKey;
    }

    DEVICE Row row(Index carry, bool is_wanted) const {
      Row row{};
      if (is_wanted && exists()) {
        row = a.template buffer<Row>(g.sums)[carry * g.layout.packs.size + pack];
      }
      return row;
    }

    DEVICE void write(Key key, const Sums& sums) const {
      if (!exists() || key == Key(g.layout.cells.size)) return;
      char* const at = a.address[C::kTo] + g.layout.cells.locate(key)[0] +
                       g.layout.packs.locate(pack, g.layout.start)[kTarget];
      typename C::Target::template Loaded<kWidth> old{};
      if (C::kAccumulates) old = C::Target::template load<kWidth>(at, 0);
      store_sums<C>(at, sums.of, old);
    }
  };
};

}  // namespace cupyloss
