// Sums the rows of entries that are sorted by key, in a fixed order and without atomics.
//
// Work is divided by entries and not by keys, so a hot key costs no more than any other. A team of
// blockDim.x lanes walks its share, and writes each run of equal keys that lies inside it. A team's
// first and last runs, its edges, may go on in a neighbour's share, so the block adds those up. The
// block's own first and last runs are carried to ScatterCarries.
#pragma once

#include "scatter/scatter.hip"

namespace cupyloss {

// The sorted list of a block has `key(i)` and `entry(i)`, and `pass(key, next)`, which is told of
// every step from one key to another inside a share. With its kHasLongShares, a share may be so
// long that a running sum would drift.
template <class C>
struct Segments {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Key = typename C::Key;
  using Index = typename C::Index;
  using Source = typename C::Source;
  using Target = typename C::Target;

  // A lane has kGroups packs of every row: more than one where packs are less than a vector.
  static constexpr int kGroups = C::kGroups, kWidth = C::kWidth, kDepth = C::kDepth;
  static constexpr int kThreads = C::kThreads;
  using Sums = Real[kGroups][kWidth];
  using Old = typename Target::template Loaded<kWidth>[kGroups];

  // The first and last run of each team.
  struct Edges {
    Real sums[2][kGroups][kWidth][kThreads];
    Key keys[2 * kThreads];
  };

  // Where a block leaves the keys and the sums of its first and last run.
  struct Carry {
    Key* keys;  // Null if the block has all entries.
    Pack<Real, kWidth>* rows;
    bool takes_all = false;  // If so, every run goes to the row that its key numbers.
  };

  // `strip` says which blockDim.x * kGroups packs of every row this block takes.
  DEVICE Segments(const ScatterLayout<C>& g, const Arguments& a, Index strip)
      : g(g), first_pack(strip * (lanes() * kGroups) + threadIdx.x) {
    UNROLL for (int j = 0; j < kGroups; ++j) {
      const auto at = g.packs.locate(has(j) ? pack_number(j) : 0, g.start);
      columns[j][kSource] = a.address[C::kFrom] + at[kSource];
      columns[j][kTarget] = a.address[C::kTo] + at[kTarget];
    }
  }

  // Sums the block's `count` entries, `span` to a team.
  template <class SortedList>
  DEVICE void sum(const SortedList& list, int count, int span, Edges& edges,
                  const Carry& carry) const {
    const int begin = threadIdx.y * span, end = lesser(begin + span, count);
    if (begin < end) sum_share(list, begin, end, edges, carry);
    const int edge_count = 2 * ((count + span - 1) / span);
    const auto for_own_edges = [&](const auto& visit) {
      __syncthreads();
      NO_UNROLL for (int edge = 2 * threadIdx.y; begin < end && edge < 2 * int(threadIdx.y + 1);
                     ++edge) {
        visit(edge, edge == 0 || edges.keys[edge - 1] != edges.keys[edge]);
      }
    };
    // A hot key's run has hundreds of edges. Adding them in two levels is quicker, and drifts less.
    for_own_edges([&](int edge, bool begins_run) {
      if (!begins_run && edge % kPiece != 0) return;
      Sums sums = {};
      add_edges(sums, edges, edge, lesser(next_piece(edge), edge_count), 1, edges.keys[edge]);
      for_each_element([&](int j, int k) { edge_sum(edges, edge, j, k) = sums[j][k]; });
    });
    for_own_edges([&](int edge, bool begins_run) {
      if (begins_run) finish_run(edges, edge, edge_count, carry);
    });
  }

  DEVICE void zero(Key key) const { write(key, Sums{}, Old{}); }

  // Zeroes the rows of the keys between `key` and `next`, as far as they lie in the same aligned
  // group of 2^bits keys as either of the two.
  DEVICE void zero_beside(Key key, Key next, int bits) const {
    NO_UNROLL while (++key < next) {
      if (key == key >> bits << bits) key = next >> bits << bits;
      if (key < next) zero(key);
    }
  }

 private:
  static constexpr int kPiece = 16, kStretch = 8;

  const ScatterLayout<C>& g;
  const Index first_pack;
  char* columns[kGroups][2];

  // Where rows are contiguous and a lane has several packs, kDenseLanes is blockDim.x. The packs
  // then lie at constant distances, and share one address in registers.
  DEVICE static int lanes() { return C::kDenseLanes ? C::kDenseLanes : blockDim.x; }

  DEVICE Index pack_number(int j) const { return first_pack + j * lanes(); }
  DEVICE bool has(int j) const { return pack_number(j) < Index(g.packs.size); }

  // Calls `visit(j, address)` for this lane's packs of the row at `offset`.
  template <Side kSide, class Visit>
  DEVICE void for_each_pack(i64 offset, const Visit& visit) const {
    constexpr int kPackBytes = kWidth * (kSide == kSource ? Source::kBytes : Target::kBytes);
    char* const first = columns[0][kSide] + offset;
    UNROLL for (int j = 0; j < kGroups; ++j) {
      char* const at =
          C::kDenseLanes ? first + j * lanes() * kPackBytes : columns[j][kSide] + offset;
      if (has(j)) visit(j, at);
    }
  }

  // The entries whose index is out of range are summed as one last run, which goes nowhere.
  DEVICE bool has_row(Key key) const { return key != Key(g.cells.size); }

  DEVICE void read_old(Key key, Old& old) const {
    if (!has_row(key)) return;
    for_each_pack<kTarget>(g.cells.locate(key)[0], [&](int j, const char* at) {
      if (C::kAccumulates) old[j] = Target::template load<kWidth>(at, 0);
    });
  }

  DEVICE void write(Key key, const Sums& sums, const Old& old) const {
    if (!has_row(key)) return;
    for_each_pack<kTarget>(g.cells.locate(key)[0],
                           [&](int j, char* at) { store_sums<C>(at, sums[j], old[j]); });
  }

  DEVICE void leave(const Carry& carry, Key row, const Sums& sums) const {
    auto* const packs = carry.rows + row * g.packs.size + first_pack;
    UNROLL for (int j = 0; j < kGroups; ++j) {
      if (has(j)) packs[j * lanes()] = narrow<Real>(sums[j]);
    }
  }

  template <class Body>
  DEVICE static void for_each_element(const Body& body) {
    UNROLL for (int j = 0; j < kGroups; ++j) { UNROLL for (int k = 0; k < kWidth; ++k) body(j, k); }
  }

  template <class SortedList>
  DEVICE void sum_share(const SortedList& list, int begin, int end, Edges& edges,
                        const Carry& carry) const {
    const Key first_key = list.key(begin);
    const int thread = thread_in_block();
    if (threadIdx.x == 0) {
      edges.keys[2 * threadIdx.y] = first_key;
      edges.keys[2 * threadIdx.y + 1] = list.key(end - 1);
    }
    Sums sums = {};
    for_each_element([&](int j, int k) { edges.sums[0][j][k][thread] = 0; });

    typename Source::template Loaded<kWidth> values[kDepth][kGroups] = {};
    Old old[kDepth] = {};
    int streak = 0;
    NO_UNROLL for (int first = begin; first < end; first += kDepth) {
      const auto key = [&](int i) { return list.key(lesser(first + i, end - 1)); };
      UNROLL for (int i = 0; i < kDepth; ++i) {
        // Past its end a share reads its last row again, which costs less than a branch.
        const Index entry = list.entry(lesser(first + i, end - 1));
        for_each_pack<kSource>(g.entries.locate(entry)[0], [&](int j, const char* at) {
          values[i][j] = Source::template load<kWidth>(at, 0);
        });
        if (C::kAccumulates && !carry.takes_all && key(i) != key(i + 1) && key(i) != first_key)
          read_old(key(i), old[i]);
      }
      if constexpr (SortedList::kHasLongShares) {
        set_aside(sums, edges, streak, first + kDepth < end && key(0) == key(kDepth));
      }
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (first + i >= end) break;
        for_each_element([&](int j, int k) { sums[j][k] += widen<Real>(values[i][j].get(k)); });
        const Key own = key(i), next = key(i + 1);
        if (own == next) continue;
        if (own == first_key) {
          for_each_element([&](int j, int k) { edges.sums[0][j][k][thread] = sums[j][k]; });
          end_shared_branch();
        } else if (carry.takes_all) {
          leave(carry, own, sums);
        } else {
          write(own, sums, old[i]);
        }
        for_each_element([&](int j, int k) { sums[j][k] = 0; });
        list.pass(own, next);
      }
    }
    for_each_element([&](int j, int k) { edges.sums[1][j][k][thread] = sums[j][k]; });
  }

  // Sums a long run in two levels, so that it does not drift. `streak` counts the batches through
  // which the current run has lasted. After every kStretch of them, the running sum is added to the
  // team's last edge, which is still unused, and starts again at 0. The batch in which the run ends
  // takes the total back.
  DEVICE static void set_aside(Sums& sums, Edges& edges, int& streak, bool outlasts_batch) {
    const bool has_aside = streak >= kStretch;
    streak = outlasts_batch ? streak + 1 : 0;
    if (outlasts_batch ? streak % kStretch != 0 : !has_aside) return;
    for_each_element([&](int j, int k) {
      Real& aside = edges.sums[1][j][k][thread_in_block()];
      aside = has_aside ? aside + sums[j][k] : sums[j][k];
      sums[j][k] = outlasts_batch ? Real(0) : aside;
    });
  }

  DEVICE static int next_piece(int edge) { return edge - edge % kPiece + kPiece; }

  DEVICE static Real& edge_sum(Edges& edges, int edge, int j, int k) {
    return edges.sums[edge % 2][j][k][edge / 2 * lanes() + threadIdx.x];
  }

  DEVICE static void add_edges(Sums& sums, Edges& edges, int edge, int end, int step, Key key) {
    NO_UNROLL for (; edge < end && edges.keys[edge] == key; edge += step) {
      for_each_element([&](int j, int k) { sums[j][k] += edge_sum(edges, edge, j, k); });
    }
  }

  // Adds up the pieces of the run of edges that begins at `first`, and writes or carries the sum.
  DEVICE void finish_run(Edges& edges, int first, int count, const Carry& carry) const {
    const Key key = edges.keys[first];
    Sums sums;
    for_each_element([&](int j, int k) { sums[j][k] = edge_sum(edges, first, j, k); });
    add_edges(sums, edges, next_piece(first), count, kPiece, key);
    if (carry.takes_all) return leave(carry, key, sums);
    const bool is_first = first == 0, is_last = key == edges.keys[count - 1];
    if (!carry.keys || !(is_first || is_last)) {
      Old old = {};
      read_old(key, old);
      write(key, sums, old);
      return;
    }
    if (is_first && first_pack == 0) carry.keys[0] = key;
    if (is_last && first_pack == 0) carry.keys[1] = key;
    leave(carry, is_first ? 0 : 1, sums);
  }
};

}  // namespace cupyloss
