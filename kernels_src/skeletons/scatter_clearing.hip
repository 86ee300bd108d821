// A short sort waits for barriers and single loads, and leaves memory idle. With kClears, further
// blocks of its launches clear the target meanwhile.
#pragma once

#include "skeletons/scatter.hip"

namespace cupyloss {

template <class C>
struct Clearing {
  i64 first_block, block_bytes;
  i64 begin, end;  // Offsets in the target.

  DEVICE bool has_block() const { return C::kClears && blockIdx.x >= first_block; }

  DEVICE void clear_share(const Addresses<C>& a) const {
    char* const target = a.address[kTargetAddress];
    // Shares meet between vectors, so only the two ends go by the byte.
    const i64 start = begin - skew(target + begin) + (blockIdx.x - first_block) * block_bytes;
    char* const share = target + start;
    const int first = int(greater(begin - start, i64(0)));
    const int size = int(lesser(end - start, block_bytes));
    NO_UNROLL for (int at = thread_in_block() * kVectorBytes; at < size;
                   at += C::kThreads * kVectorBytes) {
      if (at >= first && at + kVectorBytes <= size) {
        *as<Vector>(share + at) = {};
        continue;
      }
      NO_UNROLL for (int own = greater(at, first); own < lesser(at + kVectorBytes, size); ++own) {
        share[own] = 0;
      }
    }
  }
};

}  // namespace cupyloss
