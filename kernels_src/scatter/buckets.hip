// Sums many short rows, for which a whole sort would take as long as the sums.
//
// Groups of keys are dealt out to buckets in turn, which parts the hot keys that tend to be
// neighbours. BucketTiles sorts each tile of entries by bucket, and leaves it in its place. A block
// of BucketSums then gathers a bucket from all tiles, sorts it by key, and writes all its rows.
//
// A bucket with more entries than a block's capacity is hot. It is cut into parts, whose sums go to
// the workspace, and BucketMerge adds those up. All counts here fit 32 bits.
#pragma once

#include "core/sort.hip"
#include "scatter/segments.hip"

namespace cupyloss {

template <class C>
struct Buckets {
  // A key's digit is its number within its bucket. An item is one word, with the digit in its high
  // bits and the number of an entry in its low bits.
  static constexpr int kDigits = C::kDigits;
  static constexpr u32 kEntries = u32((u64(1) << 32) / kDigits);
  using Counters = DigitCounters<C::kThreads, kDigits>;

  struct Table {
    i64 group_bits, bucket_bits, group_mask, bucket_mask;
    i64 bucket_keys, tiles, tile;
    Divisor capacity;
    // Offsets in the workspace. `ends` has a row for each tile, of where its buckets end. RadixScan
    // replaces each row by the sum of those before it, and appends the sum of all.
    i64 items, ends, touched;

    DEVICE int end(const Addresses<C>& a, int row, int bucket) const {
      return bucket < 0 ? 0 : a.template buffer<int>(ends)[row * kDigits + bucket];
    }

    DEVICE int capacities(int entries) const {
      return capacity.quotient(entries + int(capacity.value) - 1);
    }
  };

  // A bucket, and the positions that its entries would have if all entries were sorted by bucket.
  // Among those positions, each multiple of the capacity is a mark. The host cannot know which
  // buckets are hot, but it knows the number of marks, and launches a spare task for each. A hot
  // bucket holds at least one mark for each of its parts after the first.
  struct Bucket {
    int number, begin, end;

    DEVICE int size() const { return end - begin; }
    DEVICE int parts(const Table& g) const { return g.capacities(size()); }
    DEVICE int first_mark(const Table& g) const { return g.capacities(begin); }
    DEVICE int marks(const Table& g) const { return g.capacities(end) - first_mark(g); }

    // Where a part of a hot bucket leaves its sums in the workspace: a row for each of the bucket's
    // keys. A hot bucket has at most one part more than it has marks, so room for two parts at each
    // mark is enough.
    DEVICE int first_row(const Table& g, int part) const {
      return (2 * first_mark(g) + part) * int(g.bucket_keys);
    }
  };

  DEVICE static Bucket numbered(const Table& g, const Addresses<C>& a, int number) {
    return {number, g.end(a, int(g.tiles), number - 1), g.end(a, int(g.tiles), number)};
  }

  // Entries whose index is out of range are in no bucket, so the last marks may lie past the end.
  DEVICE static bool has_mark(const Table& g, const Addresses<C>& a, int mark) {
    return mark * int(g.capacity.value) < g.end(a, int(g.tiles), kDigits - 1);
  }

  DEVICE static Bucket at_mark(const Table& g, const Addresses<C>& a, int mark) {
    __shared__ Bucket found;
    Bucket own[Counters::kOwn];
    UNROLL for (int j = 0; j < Counters::kOwn; ++j) {
      own[j] = numbered(g, a, j * C::kThreads + thread_in_block());
    }
    const int position = mark * int(g.capacity.value);
    UNROLL for (const Bucket& bucket : own) {
      if (bucket.begin <= position && position < bucket.end) found = bucket;
    }
    __syncthreads();
    return found;
  }

  struct SortedList {
    static constexpr bool kHasLongShares = true;

    const u32* items;
    int first_key, group_mask, others;  // Between two of its groups lie so many others.

    DEVICE int key_of(int digit) const {
      return first_key + digit + (digit & ~group_mask) * others;
    }
    DEVICE int key(int i) const { return key_of(items[i] / kEntries); }
    DEVICE int entry(int i) const { return items[i] % kEntries; }
    DEVICE void pass(int, int) const {}
  };

  DEVICE static SortedList list_of(const Table& g, const Bucket& bucket, const u32* items) {
    return {items, bucket.number << g.group_bits, int(g.group_mask), int(g.bucket_mask)};
  }

  DEVICE static int span(int count) { return (count + blockDim.y - 1) / blockDim.y | 1; }

  // The edges take the start of shared memory.
  template <class S, class List>
  DEVICE static void sum(const S& segments, const List& list, int count,
                         const typename S::Carry& carry) {
    segments.sum(list, count, span(count), *as<typename S::Edges>(dynamic_shared()), carry);
  }
};

template <class C>
struct BucketTiles {
  using Arguments = Addresses<C>;
  using B = Buckets<C>;
  static constexpr int kDepth = C::kDepth, kTile = kDepth * C::kThreads;

  struct Geometry {
    typename B::Table table;
    Keys<C> keys;
  };

  struct Shared {
    alignas(Vector) u32 sorted[kTile];
    typename B::Counters counters;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    Shared& shared = *as<Shared>(dynamic_shared());
    const auto& table = g.table;
    const int first = blockIdx.x * kTile, size = int(g.keys.entries.size);
    const auto entry = [&](int i) { return first + B::Counters::position(i, kDepth); };
    int entries[kDepth], keys[kDepth];
    UNROLL for (int i = 0; i < kDepth; ++i) entries[i] = entry(i) < size ? entry(i) : 0;
    g.keys.fetch(a, entries, keys);
    UNROLL for (int i = 0; i < kDepth; ++i) keys[i] = entry(i) < size ? keys[i] : g.keys.none();
    shared.counters.clear();
    __syncthreads();

    const auto ranges = shared.counters.template sort<kDepth>(
        kDepth,
        [&](int i) {
          const int bucket = keys[i] >> int(table.group_bits) & int(table.bucket_mask);
          return keys[i] == g.keys.none() ? -1 : bucket;
        },
        [&](int i, u32 slot) {
          const u32 in_group = u32(table.group_mask);
          const u32 digit = (keys[i] >> int(table.bucket_bits) & ~in_group) | (keys[i] & in_group);
          shared.sorted[slot] = digit * B::kEntries + entry(i);
        });
    Pack<int, B::Counters::kOwn> ends;
    UNROLL for (int j = 0; j < B::Counters::kOwn; ++j) ends.set(j, ranges.ends.get(j));
    a.template buffer<decltype(ends)>(table.ends)[blockIdx.x * C::kThreads + threadIdx.x] = ends;
    Vector* const tile = a.template buffer<Vector>(table.items + first * sizeof(u32));
    UNROLL for (int i = 0; i < int(kDepth * sizeof(u32) / sizeof(Vector)); ++i) {
      const int own = i * C::kThreads + threadIdx.x;
      tile[own] = reinterpret_cast<const Vector*>(shared.sorted)[own];
    }
  }
};

// Sums the buckets. The first tasks are those of the marks, which take the further parts of hot
// buckets. Then comes a task for each bucket, which takes its first or only part.
template <class C>
struct BucketSums {
  using Arguments = Addresses<C>;
  using B = Buckets<C>;
  using Table = typename B::Table;

  struct Geometry {
    Table table;
    ScatterLayout<C> layout;
    Divisor strips;
    i64 marks;
    i64 sums;        // Of parts, in the workspace.
    i64 list_start;  // In shared memory. What the sort needs lies before it.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    __shared__ bool touched[C::kDigits];
    const Table& table = g.table;
    const int task = g.strips.quotient(int(blockIdx.x)),
              strip = g.strips.remainder(int(blockIdx.x));
    int number = task - int(g.marks), part = 0;
    if (number < 0) {
      if (!B::has_mark(table, a, task)) return;
      const auto marked = B::at_mark(table, a, task);
      number = marked.number;
      part = task - marked.first_mark(table) + 1;
      if (part >= marked.parts(table)) return;
    }
    const auto bucket = B::numbered(table, a, number);
    read_tallies(table, a, number);
    const int parts = greater(bucket.parts(table), 1), most = (bucket.size() + parts - 1) / parts;
    const int begin = part * most, count = lesser(most, bucket.size() - begin);
    u32* const items = as<u32>(dynamic_shared() + g.list_start);
    gather_sorted(table, a, begin, count, items, touched);

    const bool is_hot = parts > 1;
    const int first_row = bucket.first_row(table, part);
    if (is_hot && strip == 0) save_touched(table, a, touched, first_row);

    const S segments(g.layout, a, strip);
    const SortedList by_key = B::list_of(table, bucket, items), by_row{items, first_row, 0, 0};
    auto* const rows = a.template buffer<Pack<typename C::Real, C::kWidth>>(g.sums);
    const auto sum = [&](bool to_rows) {
      const ZeroingList list{to_rows ? by_row : by_key, segments, C::kZeroesPairs && !to_rows};
      B::sum(segments, list, count, {nullptr, rows, to_rows});
      list.pass_ends(count, int(g.layout.cells.size));
      // Other parts of a hot bucket may touch these rows. BucketMerge then overwrites them.
      if (C::kZeroes && part == 0) zero_untouched(g, segments, by_key, touched, list.zeroes_pairs);
    };
    // Where a lane takes one pack, a copy of the loop for hot buckets and one for the others is
    // faster. Where it takes more, the second copy only adds to the time of compiling.
    if constexpr (C::kGroups == 1) {
      is_hot ? sum(true) : sum(false);
    } else {
      sum(is_hot);
    }
  }

 private:
  static constexpr int kDepth = C::kListDepth, kBatch = 4;

  using S = Segments<C>;
  using SortedList = typename B::SortedList;

  // A row that is not whole sectors shares a sector with each neighbour. So keys go in pairs. The
  // team that sums one key of a pair also zeroes the other's row, if that key has no entry, while
  // the shared sector is in the cache.
  struct ZeroingList : SortedList {
    const S& segments;
    bool zeroes_pairs;

    DEVICE void pass(int key, int next) const {
      if (zeroes_pairs) segments.zero_beside(key, next, 1);
    }

    // Calls `pass` for the steps from key to key that Segments does not see: the one before the
    // first entry, and the one after each team's share.
    DEVICE void pass_ends(int count, int key_count) const {
      const int first = threadIdx.y * B::span(count), end = lesser(first + B::span(count), count);
      if (first >= end) return;
      if (first == 0) pass(-1, this->key(0));
      const int last = this->key(end - 1);
      pass(last, end < count ? this->key(end) : lesser((last | 1) + 1, key_count));
    }
  };

  DEVICE static void save_touched(const Table& g, const Arguments& a, const bool* touched,
                                  int first_row) {
    NO_UNROLL for (int digit = thread_in_block(); digit < int(g.bucket_keys);
                   digit += C::kThreads) {
      a.template buffer<bool>(g.touched)[first_row + digit] = touched[digit];
    }
  }

  DEVICE static void zero_untouched(const Geometry& g, const S& segments, const SortedList& list,
                                    const bool* touched, bool whole_pairs) {
    NO_UNROLL for (int digit = threadIdx.y; digit < int(g.table.bucket_keys); digit += blockDim.y) {
      const int key = list.key_of(digit);
      const bool is_done = touched[digit] | touched[digit ^ whole_pairs];
      if (!is_done && key < int(g.layout.cells.size)) segments.zero(key);
    }
  }

  // The entries of all tiles before some tile.
  struct alignas(8) Tally {
    int key;     // Those in this bucket, by which tallies are searched.
    int others;  // Those in earlier buckets.
  };

  DEVICE static auto& counters() { return *as<typename B::Counters>(dynamic_shared()); }
  DEVICE static Tally* tallies() { return reinterpret_cast<Tally*>(&counters() + 1); }

  // Reads this bucket's tally for each tile from the table of ends, where each tile's row lies in a
  // cache line of its own. Two neighbouring lanes read a row, so that one load fetches both the
  // bucket's start and its end.
  DEVICE static void read_tallies(const Table& g, const Arguments& a, int bucket) {
    constexpr int kPairs = C::kThreads / 2;
    const int own = thread_in_block() / 2, side = thread_in_block() % 2, tiles = int(g.tiles);
    NO_UNROLL for (int first = 0; first <= tiles; first += kBatch * kPairs) {
      int ends[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        ends[i] = g.end(a, lesser(first + i * kPairs + own, tiles), bucket - side);
      }
      UNROLL for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * kPairs + own, others = exchange(ends[i], 1);
        if (side == 0 && row <= tiles) tallies()[row] = {ends[i] - others, others};
      }
    }
  }

  // Sorts `count` of the bucket's entries, from `begin` on. It begins and ends with a barrier.
  DEVICE static void gather_sorted(const Table& g, const Arguments& a, int begin, int count,
                                   u32* sorted, bool* touched) {
    counters().clear();
    __syncthreads();
    const int depth = (count + C::kThreads - 1) / C::kThreads;
    u32 items[kDepth];
    UNROLL for (int first = 0; first < kDepth; first += kBatch) {
      if (first >= depth) continue;
      int ends[kBatch], tiles[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        ends[i] = begin + B::Counters::position(first + i, depth) + 1;
      }
      count_below(tallies() + 1, int(g.tiles), ends, tiles);
      UNROLL for (int i = 0; i < kBatch; ++i) {
        // A place without an entry gets an item that sorts behind all others.
        items[first + i] = ~0u;
        if (ends[i] > begin + count) continue;
        const Tally before = tallies()[tiles[i]], after = tallies()[tiles[i] + 1];
        const int in_tile = after.others - before.others + ends[i] - 1 - before.key;
        items[first + i] = a.template buffer<u32>(g.items)[tiles[i] * int(g.tile) + in_tile];
      }
    }
    const auto ranges = counters().template sort<kDepth>(
        depth, [&](int i) { return items[i] / B::kEntries; },
        [&](int i, u32 slot) { sorted[slot] = items[i]; });
    UNROLL for (int j = 0; j < B::Counters::kOwn; ++j) {
      touched[thread_in_block() * B::Counters::kOwn + j] =
          ranges.starts.get(j) < lesser(int(ranges.ends.get(j)), count);
    }
    __syncthreads();
  }
};

// Adds up the parts of hot buckets, whose sums in the workspace are its source. Each mark has
// kShares tasks. A task takes some keys of the bucket at its mark, and sums their rows over all
// parts.
template <class C>
struct BucketMerge {
  using Arguments = Addresses<C>;
  using B = Buckets<C>;
  static constexpr int kBatch = 4;

  struct Geometry {
    typename B::Table table;
    ScatterLayout<C> layout;
    Divisor strips;
    i64 list_start;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const auto& table = g.table;
    const int task = g.strips.quotient(int(blockIdx.x));
    if (!B::has_mark(table, a, task / C::kShares)) return;
    const auto bucket = B::at_mark(table, a, task / C::kShares);
    const int parts = bucket.parts(table);
    if (parts == 1) return;

    // Neighbouring keys go to different tasks, as they may all be hot.
    const int tasks = bucket.marks(table) * C::kShares;
    const int own = task - bucket.first_mark(table) * C::kShares;
    const int rows = (int(table.bucket_keys) - own + tasks - 1) / tasks * parts;
    u32* const items = as<u32>(dynamic_shared() + g.list_start);
    int count = 0;
    NO_UNROLL for (int done = 0; done < rows; done += kBatch * C::kThreads) {
      u32 batch[kBatch];
      bool is_touched[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) {
        const int n = done + thread_in_block() * kBatch + i, digit = own + n / parts * tasks;
        const int row = bucket.first_row(table, n % parts) + digit;
        batch[i] = digit * B::kEntries + row;
        is_touched[i] = n < rows && a.template buffer<bool>(table.touched)[row];
      }
      int found = 0, total;
      UNROLL for (const bool counts : is_touched) found += counts;
      int next = count + block_prefix(found, total);
      UNROLL for (int i = 0; i < kBatch; ++i) {
        if (is_touched[i]) items[next++] = batch[i];
      }
      count += total;
    }
    __syncthreads();
    const int strip = g.strips.remainder(int(blockIdx.x));
    B::sum(Segments<C>(g.layout, a, strip), B::list_of(table, bucket, items), count, {});
  }
};

}  // namespace cupyloss
