// For many narrow rows. A bucket is a range of keys whose sums fit shared memory.
//
// DealTiles groups each tile of entries by bucket, and copies it to the workspace, rows and all.
// A block of DealtSums then reads its bucket's run in every tile, and sums it in fixed point. The
// order within a run changes from launch to launch, and the sums do not. All counts fit 32 bits.
//
// A bucket with two or more shares of the entries is hot, and has a part for each share. Of n
// parts, each takes every n-th tile, which spreads the entries evenly even if the index is sorted.
#pragma once

#include "scatter/fixed_point.hip"
#include "scatter/parts.hip"

namespace cupyloss {

struct Deal {
  i64 buckets, tiles, tile;
  // Offsets in the workspace: each bucket's count of entries, which starts at 0; for each tile,
  // where its runs begin and the last one ends; each entry's key within its bucket; and its row.
  i64 counts, starts, keys, rows;
};

template <class C>
struct DealTiles {
  using Arguments = Addresses<C>;
  using Row = SourceRow<C>;
  static constexpr int kDepth = C::kDepth, kTile = kDepth * C::kThreads;

  struct Geometry {
    Deal deal;
    Keys<C> keys;
    ScatterLayout<C> layout;
    Divisor bucket_keys;
    // Atomics on one counter queue up, so a bucket has 2^counter_bits, each for some of the lanes.
    i64 counter_bits;
  };

  struct Shared {
    alignas(Vector) Row rows[kTile];
    alignas(Vector) u16 keys[kTile];
    alignas(Vector) u32 counters[C::kThreads * C::kOwnCounters];
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    Shared& shared = *as<Shared>(dynamic_shared());
    UNROLL for (int j = 0; j < C::kOwnCounters; ++j) {
      shared.counters[j * C::kThreads + threadIdx.x] = 0;
    }
    __syncthreads();
    int tickets[kDepth];
    count(g, a, shared, tickets);
    __syncthreads();
    scan(shared);
    __syncthreads();
    place(g, a, shared, tickets);
    __syncthreads();
    write_runs(g, a, shared);
    copy_out(a.template buffer<Vector>(g.deal.keys), shared.keys);
    copy_out(a.template buffer<Vector>(g.deal.rows), shared.rows);
  }

 private:
  // A ticket is an entry's counter above its key within the bucket.
  static constexpr int kKeyBits = 16;

  DEVICE static int entry(int i) { return blockIdx.x * kTile + i * C::kThreads + threadIdx.x; }
  DEVICE static int clamped(const Geometry& g, int entry) {
    return lesser(entry, int(g.keys.entries.size) - 1);
  }

  DEVICE static void count(const Geometry& g, const Arguments& a, Shared& shared,
                           int (&tickets)[kDepth]) {
    const int bits = int(g.counter_bits), of_lane = (threadIdx.x % kWave << bits) / kWave;
    UNROLL for (int first = 0; first < kDepth; first += C::kKeyBatch) {
      int entries[C::kKeyBatch], keys[C::kKeyBatch];
      UNROLL for (int i = 0; i < C::kKeyBatch; ++i) entries[i] = clamped(g, entry(first + i));
      g.keys.fetch(a, entries, keys);
      UNROLL for (int i = 0; i < C::kKeyBatch; ++i) {
        // What is no entry goes to a bucket behind all others, which costs less than a branch.
        const bool exists = entries[i] == entry(first + i) && keys[i] != g.keys.none();
        const int key = exists ? keys[i] : int(g.deal.buckets * g.bucket_keys.value);
        const int counter = g.bucket_keys.quotient(key) << bits | of_lane;
        atomicAdd(shared.counters + counter, 1u);
        tickets[first + i] = keep(counter << kKeyBits | g.bucket_keys.remainder(key));
      }
    }
  }

  // Replaces each count by the place of the first of those entries.
  DEVICE static void scan(Shared& shared) {
    using Counts = Pack<u32, C::kOwnCounters>;
    Counts& own = reinterpret_cast<Counts*>(shared.counters)[threadIdx.x];
    Counts counts = own;
    u32 sum = 0, total;
    UNROLL for (const u32 count : counts.word) sum += count;
    u32 next = block_prefix(sum, total);
    UNROLL for (u32& count : counts.word) {
      next += count;
      count = next - count;
    }
    own = counts;
  }

  // This leaves each counter at the end of its entries.
  DEVICE static void place(const Geometry& g, const Arguments& a, Shared& shared,
                           const int (&tickets)[kDepth]) {
    UNROLL for (int first = 0; first < kDepth; first += C::kRowBatch) {
      Row rows[C::kRowBatch];
      UNROLL for (int i = 0; i < C::kRowBatch; ++i) {
        rows[i].load(g.layout, a, clamped(g, entry(first + i)));
      }
      u32 slots[C::kRowBatch];
      UNROLL for (int i = 0; i < C::kRowBatch; ++i) {
        slots[i] = atomicAdd(shared.counters + (tickets[first + i] >> kKeyBits), 1u);
      }
      UNROLL for (int i = 0; i < C::kRowBatch; ++i) {
        shared.keys[slots[i]] = u16(tickets[first + i]);
        shared.rows[slots[i]] = rows[i];
      }
    }
  }

  DEVICE static void write_runs(const Geometry& g, const Arguments& a, const Shared& shared) {
    const int buckets = int(g.deal.buckets);
    const auto start = [&](int bucket) {
      return bucket ? shared.counters[(bucket << int(g.counter_bits)) - 1] : 0;
    };
    u16* const starts = a.template buffer<u16>(g.deal.starts) + blockIdx.x * (g.deal.buckets + 1);
    NO_UNROLL for (int bucket = threadIdx.x; bucket <= buckets; bucket += C::kThreads) {
      starts[bucket] = u16(start(bucket));
      const u32 count = bucket < buckets ? start(bucket + 1) - start(bucket) : 0;
      if (count) atomicAdd(a.template buffer<u32>(g.deal.counts) + bucket, count);
    }
  }

  template <class Array>
  DEVICE static void copy_out(Vector* tiles, const Array& tile) {
    constexpr int kVectors = sizeof(Array) / sizeof(Vector);
    UNROLL for (int first = 0; first < kVectors; first += C::kThreads) {
      const int own = first + threadIdx.x;
      if (first + C::kThreads > kVectors && own >= kVectors) break;
      tiles[i64(blockIdx.x) * kVectors + own] = reinterpret_cast<const Vector*>(tile)[own];
    }
  }
};

// A block for each bucket comes first, and then one for each part that hot buckets can have.
template <class C>
struct DealtSums {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Table = FixedPointTable<Real, C::kColumns>;

  struct Geometry {
    Deal deal;
    ScatterLayout<C> layout;
    Parts<C> parts;
    Divisor share;
    i64 window_start;  // In shared memory, behind the table.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const int table = int(blockIdx.x) - int(g.deal.buckets);
    Part part{int(blockIdx.x), 0, 1};
    if (table >= 0) {
      part = find_part(g, a, table);
      if (threadIdx.x == 0) g.parts.of_table(a, table) = part;
      if (part.count == 0) return;
    }
    // This load has the time of the next steps to arrive.
    const bool is_left_to_parts = table < 0 && hot_parts(g, a, part.bucket);
    const int keys = g.parts.keys(g.layout, part.bucket);
    Runs runs{g, a, part, (int(g.deal.tiles) - part.number + part.count - 1) / part.count};
    runs.open_window(0, [&] { Table::clear(keys); });
    if (is_left_to_parts) return;

    const u32 most = runs.sweep([](const auto& terms) { Table::raise_scales(terms); });
    const int headroom = Table::headroom(most);
    runs.sweep([&](const auto& terms) { Table::add(terms, headroom); });

    constexpr u32 kPacks = C::kColumns / C::kWidth;
    NO_UNROLL for (u32 pack = threadIdx.x; pack < keys * kPacks; pack += C::kThreads) {
      Real sums[C::kWidth];
      UNROLL for (int j = 0; j < C::kWidth; ++j) {
        sums[j] = Table::sum(pack / kPacks, pack % kPacks * C::kWidth + j, headroom);
      }
      if (table < 0) {
        g.parts.store(g.layout, a, part.bucket, pack, sums);
      } else {
        reinterpret_cast<Pack<Real, C::kWidth>*>(g.parts.table(a, table))[pack] =
            narrow<Real>(sums);
      }
    }
  }

 private:
  // A thread loads aligned packs of kEntries entries, and leaves out those beyond a run's ends.
  static constexpr int kEntries = C::kEntries, kDepth = C::kDepth;
  static constexpr int kOwnRuns = C::kOwnRuns, kWindow = kOwnRuns * C::kThreads;

  // The rows of a pack of entries, one after another.
  struct Rows {
    static constexpr int kValues = kEntries * C::kColumns, kWidth = kValues & -kValues;
    Pack<typename C::Value, kWidth> packs[kValues / kWidth];

    DEVICE Real get(int entry, int column) const {
      const int number = entry * C::kColumns + column;
      return widen<Real>(packs[number / kWidth].get(number % kWidth));
    }
  };

  DEVICE static int hot_parts(const Geometry& g, const Arguments& a, int bucket) {
    const int shares = g.share.quotient(a.template buffer<int>(g.deal.counts)[bucket]);
    return shares > 1 ? shares : 0;
  }

  DEVICE static Part find_part(const Geometry& g, const Arguments& a, int table) {
    __shared__ Part found;
    const auto for_own_buckets = [&](const auto& visit) {
      NO_UNROLL for (int bucket = threadIdx.x; bucket < int(g.deal.buckets);
                     bucket += C::kThreads) {
        visit(bucket, hot_parts(g, a, bucket));
      }
    };
    int own = 0, total;
    for_own_buckets([&](int, int parts) { own += parts; });
    int number = table - block_prefix(own, total);
    if (table >= total) return {};
    for_own_buckets([&](int bucket, int parts) {
      if (number >= 0 && number < parts) found = {bucket, number, parts};
      number -= parts;
    });
    __syncthreads();
    return found;
  }

  // The runs of a part, one for each of its tiles. Runs differ in length, so threads share out
  // their packs, and find a pack's run by a search. Shared memory holds a window of the runs.
  struct Runs {
    const Geometry& g;
    const Arguments& a;
    const Part part;
    const int count;
    int open_run = 0, packs = 0;  // The first run in the window, and the packs of all.

    struct Window {
      int packs_before[kWindow];
      u32 bounds[kWindow];  // The run's end in its tile, above its start.
    };

    DEVICE Window& window() const { return *as<Window>(dynamic_shared() + int(g.window_start)); }
    DEVICE int tile(int run) const { return part.number + run * part.count; }

    // Visits all terms, and returns a bound on their number. It ends with a barrier.
    template <class Visit>
    DEVICE u32 sweep(const Visit& visit) {
      u32 most = 0;
      NO_UNROLL for (int first_run = 0; first_run < count; first_run += kWindow) {
        if (first_run != open_run) open_window(first_run, [] {});
        NO_UNROLL for (int first = threadIdx.x; first < packs; first += kDepth * C::kThreads) {
          visit_packs(first, visit);
        }
        most += packs * kEntries;
        __syncthreads();
      }
      return most;
    }

    // It calls `meanwhile` while its loads are in flight, and ends with a barrier.
    template <class Work>
    DEVICE void open_window(int first_run, const Work& meanwhile) {
      open_run = first_run;
      u32 bounds[kOwnRuns];
      UNROLL for (int i = 0; i < kOwnRuns; ++i) {
        const int run = first_run + threadIdx.x * kOwnRuns + i;
        const u16* const starts = a.template buffer<u16>(g.deal.starts) + part.bucket +
                                  tile(lesser(run, count - 1)) * (g.deal.buckets + 1);
        bounds[i] = run < count ? u32(starts[1]) << 16 | starts[0] : 0;
      }
      meanwhile();
      const auto packs_of = [](u32 bounds) {
        const u32 start = u16(bounds), end = bounds >> 16;
        return start < end ? int((end + kEntries - 1) / kEntries - start / kEntries) : 0;
      };
      int own = 0;
      UNROLL for (const u32 of_run : bounds) own += packs_of(of_run);
      int next = block_prefix(own, packs);
      UNROLL for (int i = 0; i < kOwnRuns; ++i) {
        window().packs_before[threadIdx.x * kOwnRuns + i] = next;
        window().bounds[threadIdx.x * kOwnRuns + i] = bounds[i];
        next += packs_of(bounds[i]);
      }
      __syncthreads();
    }

    template <class Visit>
    DEVICE void visit_packs(int first, const Visit& visit) const {
      const int* const packs_before = window().packs_before;
      Pack<u16, kEntries> keys[kDepth];
      Rows rows[kDepth];
      int skipped[kDepth], lengths[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        const int wanted = first + i * C::kThreads, pack = lesser(wanted, packs - 1);
        int run = 0;
        UNROLL for (int step = kWindow / 2; step > 0; step /= 2) {
          if (packs_before[run + step] <= pack) run += step;
        }
        const u32 bounds = window().bounds[run], start = u16(bounds);
        const int place = (start / kEntries + pack - packs_before[run]) * kEntries;
        skipped[i] = int(start) - place;
        lengths[i] = wanted < packs ? (bounds >> 16) - start : 0;
        const u32 number = u32(tile(open_run + run) * int(g.deal.tile) + place) / kEntries;
        keys[i] = a.template buffer<Pack<u16, kEntries>>(g.deal.keys)[number];
        rows[i] = a.template buffer<Rows>(g.deal.rows)[number];
      }
      UNROLL for (int i = 0; i < kDepth; ++i) {
        Terms<Real, C::kColumns, kEntries> terms;
        UNROLL for (int k = 0; k < kEntries; ++k) {
          terms.keys[k] = u32(k - skipped[i]) < u32(lengths[i]) ? keys[i].get(k) : -1;
          UNROLL for (int j = 0; j < C::kColumns; ++j) { terms.values[k][j] = rows[i].get(k, j); }
        }
        visit(terms);
      }
    }
  };
};

}  // namespace cupyloss
