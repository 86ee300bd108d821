// The two kernels of getitem_backward that need no grouping of the entries.
#pragma once

#include "skeletons/scatter.hip"

namespace cupyloss {

// target = source, or += it. With no source it writes zeros.
template <class C>
struct Assign {
  using Arguments = Addresses<C>;
  using Index = typename C::Index;
  using Source = typename C::Source;
  using Target = typename C::Target;

  struct Geometry {
    Offsets<2> start;
    Space<C::kRank, 2> packs;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    const Index packs = Index(g.packs.size), step = blockDim.x, batch = step * C::kDepth;
    for (Index first = blockIdx.x * batch + threadIdx.x; first < packs;
         first += gridDim.x * batch) {
      Pack<typename Source::Type, C::kWidth> values[C::kDepth] = {};
      Pack<typename Target::Type, C::kWidth> old[C::kDepth] = {};
      char* targets[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        const auto at = g.packs.locate(lesser(first + i * step, packs - 1), g.start);
        targets[i] = a.address[C::kTo] + at[kTarget];
        if constexpr (Source::kPresent) {
          values[i] = Source::template load<C::kWidth>(a.address[C::kFrom] + at[kSource], 0);
        }
        if (C::kAccumulates && first + i * step < packs) {
          old[i] = Target::template load<C::kWidth>(targets[i], 0);
        }
      }
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        typename C::Real sums[C::kWidth];
        UNROLL for (int j = 0; j < C::kWidth; ++j) sums[j] =
            widen<typename C::Real>(values[i].get(j));
        if (first + i * step < packs) store_sums<C>(targets[i], sums, old[i]);
      }
    }
  }
};

// One float atomic per element. The order of the additions changes from run to run.
//
// Atomics on one cell queue up. So each block gives the first cells that it meets a sum in shared
// memory, which a hot cell is all but sure to get, and adds those to the target at the end.
template <class C>
struct AtomicAdd {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Index = typename C::Index;

  struct Geometry {
    Keys<C> keys;
    Offsets<2> start;
    Divisor width;
    Space<C::kColumnRank, 2> columns;
    Space<C::kEntryRank, 1> entries;
    Space<C::kCellRank, 1> cells;
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    constexpr u64 kFree = 0;
    u64* const owners = as<u64>(dynamic_shared());
    Real* const sums = as<Real>(dynamic_shared() + C::kSlots * sizeof(u64));
    for (int slot = threadIdx.x; slot < C::kSlots; slot += blockDim.x) {
      owners[slot] = kFree;
      sums[slot] = 0;
    }
    __syncthreads();

    const Index size = Index(g.entries.size * g.columns.size);
    const Index step = blockDim.x, batch = step * C::kDepth;
    for (Index first = blockIdx.x * batch + threadIdx.x; first < size; first += gridDim.x * batch) {
      Index entries[C::kDepth];
      i64 columns[C::kDepth];
      Real values[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        const Index element = lesser(first + i * step, size - 1);
        const auto at = g.columns.locate(g.width.remainder(element), g.start);
        entries[i] = g.width.quotient(element);
        columns[i] = at[kTarget];
        values[i] = C::Source::template get<Real>(a.address[kSourceAddress] + at[kSource] +
                                                  g.entries.locate(entries[i])[0]);
      }
      typename C::Key keys[C::kDepth];
      g.keys.fetch(a, entries, keys);
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        char* const cell = a.address[C::kTo] + columns[i] + g.cells.locate(keys[i])[0];
        if (first + i * step >= size) continue;
        const u64 address = reinterpret_cast<u64>(cell);
        const int slot = int(address / sizeof(Real) % C::kSlots);
        const u64 owner = atomicCAS(owners + slot, kFree, address);
        if (owner == kFree || owner == address) {
          atomicAdd(sums + slot, values[i]);
        } else {
          atomicAdd(as<Real>(cell), values[i]);
        }
      }
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < C::kSlots; slot += blockDim.x) {
      if (owners[slot] != kFree) atomicAdd(reinterpret_cast<Real*>(owners[slot]), sums[slot]);
    }
  }
};

}  // namespace cupyloss
