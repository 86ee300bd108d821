// Float atomics, a pack at a time. The order of the additions changes from run to run.
//
// Atomics on one cell queue up. So the cells that a block meets in its first batches claim slots in
// shared memory, which a hot cell is all but sure to do. The block sums those cells there, and adds
// the sums to the target at the end. If hardly a cell repeats in the first batch then none is hot,
// and the block uses no slots.
#pragma once

#include "scatter/assign.hip"

namespace cupyloss {

template <class C>
struct AtomicAdd {
  using Arguments = Addresses<C>;
  using Real = typename C::Real;
  using Sums = Real[C::kWidth];

  struct Geometry {
    typename EntryBatch<C>::Geometry batches;
    i64 claiming_batches;  // After these a plain load finds a slot's owner, at far less cost.
  };

  DEVICE static void run(const Geometry& g, const Arguments& a) {
    constexpr u64 kFree = 0;
    __shared__ int repeats;
    u64* const owners = as<u64>(dynamic_shared());
    Sums* const sums = as<Sums>(dynamic_shared() + C::kSlots * sizeof(u64));
    const auto for_own_slots = [](const auto& visit) {
      UNROLL for (int i = 0; i < C::kSlots / C::kThreads; ++i) visit(i * C::kThreads + threadIdx.x);
    };
    if (threadIdx.x == 0) repeats = 0;
    for_own_slots([&](int slot) {
      owners[slot] = kFree;
      UNROLL for (Real& sum : sums[slot]) sum = 0;
    });
    __syncthreads();

    int batches = 0;
    bool is_skewed = true;
    EntryBatch<C>::for_each(g.batches, a, [&](const EntryBatch<C>& batch) {
      const auto cell = [&](int i) { return reinterpret_cast<u64>(batch.targets[i]); };
      const auto slot = [&](int i) { return int(cell(i) / sizeof(Sums) % C::kSlots); };
      if (is_skewed && batches++ < int(g.claiming_batches)) {
        UNROLL for (int i = 0; i < C::kDepth; ++i) {
          if (!batch.exists[i]) continue;
          const u64 owner = atomicCAS(owners + slot(i), kFree, cell(i));
          if (batches == 1 && owner == cell(i)) atomicAdd(&repeats, 1);
        }
        __syncthreads();
        is_skewed = repeats >= C::kLeastRepeats;
      }
      bool has_slot[C::kDepth];
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        has_slot[i] = is_skewed && owners[slot(i)] == cell(i);
      }
      // No thread may claim a slot for the next batch while another still reads the owners.
      if (is_skewed && batches < int(g.claiming_batches)) __syncthreads();
      UNROLL for (int i = 0; i < C::kDepth; ++i) {
        if (!batch.exists[i]) continue;
        Sums values;
        UNROLL for (int j = 0; j < C::kWidth; ++j) values[j] = widen<Real>(batch.values[i].get(j));
        if (has_slot[i]) {
          UNROLL for (int j = 0; j < C::kWidth; ++j) atomicAdd(sums[slot(i)] + j, values[j]);
          end_shared_branch();
        } else {
          add_atomically(as<Real>(batch.targets[i]), values);
        }
      }
    });
    if (!is_skewed) return;
    __syncthreads();
    for_own_slots([&](int slot) {
      // As an offset from the target, the address is known to be global.
      char* const target = a.address[C::kTo];
      if (owners[slot] != kFree)
        add_atomically(as<Real>(target + i64(owners[slot] - reinterpret_cast<u64>(target))),
                       sums[slot]);
    });
  }
};

}  // namespace cupyloss
