// Where several blocks sum the same bucket of keys, each takes a part of its entries, and leaves a
// table of sums in the workspace. MergeParts adds these tables up, in a fixed order.
//
// A Config here has kColumns, the length of a row. A bucket's cells are numbered row by row.
#pragma once

#include "scatter/scatter.hip"

namespace cupyloss {

struct alignas(16) Part {
  int bucket, number;
  int count;  // Of the bucket's parts, whose tables are neighbours. With 0 there is no such part.
};

template <class C>
struct Parts {
  using Real = typename C::Real;

  i64 bucket_keys;
  i64 list, tables;  // Offsets in the workspace. The list has the Part of each table.

  DEVICE Part& of_table(const Addresses<C>& a, int table) const {
    return a.template buffer<Part>(list)[table];
  }

  DEVICE Real* table(const Addresses<C>& a, int number) const {
    return a.template buffer<Real>(tables) + number * bucket_keys * C::kColumns;
  }

  // The last bucket may have fewer than the others.
  DEVICE int keys(const ScatterLayout<C>& layout, int bucket) const {
    return int(lesser(bucket_keys, layout.cells.size - bucket * bucket_keys));
  }

  // Stores the bucket's pack of this `number`. Sums of -0 stand for a key that has no entry.
  DEVICE void store(const ScatterLayout<C>& layout, const Addresses<C>& a, int bucket, u32 number,
                    Real (&sums)[C::kWidth]) const {
    using Bits = Unsigned<sizeof(Real)>;
    const auto is_untouched = [](Real sum) {
      return bit_cast<Bits>(sum) == bit_cast<Bits>(-Real(0));
    };
    bool is_needed = !C::kAccumulates;
    UNROLL for (Real& sum : sums) {
      is_needed |= !is_untouched(sum);
      sum = is_untouched(sum) ? 0 : sum;
    }
    if (!is_needed) return;
    constexpr u32 kPacks = C::kColumns / C::kWidth;
    const int key = bucket * int(bucket_keys) + number / kPacks;
    char* const at = a.address[kTargetAddress] + layout.cells.locate(key)[0] +
                     layout.packs.locate(int(number % kPacks), layout.start)[kTarget];
    typename C::Target::template Loaded<C::kWidth> old{};
    if constexpr (C::kAccumulates) old = C::Target::template load<C::kWidth>(at, 0);
    store_sums<C>(at, sums, old);
  }
};

// A row of the source, as it lies there.
template <class C>
struct SourceRow {
  static constexpr int kPacks = C::kColumns / C::kWidth;

  Pack<typename C::Source::Type, C::kWidth> packs[kPacks];

  DEVICE static const char* find(const ScatterLayout<C>& layout, const Addresses<C>& a, int entry,
                                 int pack) {
    const i64 column = layout.packs.locate(pack)[kSource];
    return a.address[kSourceAddress] + column + layout.entries.locate(entry)[0];
  }

  DEVICE void load(const ScatterLayout<C>& layout, const Addresses<C>& a, int entry) {
    UNROLL for (int j = 0; j < kPacks; ++j) {
      packs[j] = repack<Pack<typename C::Source::Type, C::kWidth>, C::kWidth>(
          C::Source::template load<C::kWidth>(find(layout, a, entry, j), 0));
    }
  }

  DEVICE typename C::Real get(int column) const {
    return widen<typename C::Real>(packs[column / C::kWidth].get(column % C::kWidth));
  }
};

// There is a block for each table. The blocks of a bucket share out its cells, so each reads as
// much as one table holds, however many parts there are.
template <class C>
struct MergeParts {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  static constexpr int kLeastLanes = 8, kDepth = 4, kCells = C::kCells;

  struct Geometry {
    Parts<C> parts;
    ScatterLayout<C> layout;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Part part = g.parts.of_table(a, blockIdx.x);
    if (part.count == 0) return;
    const int cells = g.parts.keys(g.layout, part.bucket) * C::kColumns;
    // A team takes every `teams`-th table, and its lanes take neighbouring cells.
    int lanes = C::kThreads, teams = 1;
    while (lanes > kLeastLanes && teams * kDepth < part.count) lanes /= 2, teams *= 2;
    const int team = threadIdx.x / lanes, first_table = blockIdx.x - part.number;
    NO_UNROLL for (int first = part.number * kCells * lanes; first < cells;
                   first += part.count * kCells * lanes) {
      const auto cell = [&](int j) { return first + j * lanes + int(threadIdx.x & (lanes - 1)); };
      double sums[kCells];
      UNROLL for (double& sum : sums) sum = -0.0;
      NO_UNROLL for (int done = team; done < part.count; done += kDepth * teams) {
        Real terms[kDepth][kCells];
        UNROLL for (int i = 0; i < kDepth; ++i) {
          const int own = done + i * teams;
          const Real* const table = g.parts.table(a, first_table + lesser(own, part.count - 1));
          UNROLL for (int j = 0; j < kCells; ++j) {
            terms[i][j] = own < part.count && cell(j) < cells ? table[cell(j)] : -Real(0);
          }
        }
        UNROLL for (const auto& of_table : terms) {
          UNROLL for (int j = 0; j < kCells; ++j) sums[j] += of_table[j];
        }
      }
      add_teams(sums, lanes);
      UNROLL for (int j = 0; j < kCells; ++j) {
        Real sum[1] = {Real(sums[j])};
        if (team == 0 && cell(j) < cells) g.parts.store(g.layout, a, part.bucket, cell(j), sum);
      }
    }
  }

 private:
  // The first team gets the sums of all.
  DEVICE static void add_teams(double (&sums)[kCells], u32 lanes) {
    auto* const of_thread = as<double[C::kThreads]>(dynamic_shared());
    for (u32 half = C::kThreads / 2; half >= lanes; half /= 2) {
      UNROLL for (int j = 0; j < kCells; ++j) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) of_thread[j][threadIdx.x] = sums[j];
      }
      __syncthreads();
      UNROLL for (int j = 0; j < kCells; ++j) {
        if (threadIdx.x < half) sums[j] += of_thread[j][threadIdx.x + half];
      }
    }
    __syncthreads();
  }
};

}  // namespace cupyloss
