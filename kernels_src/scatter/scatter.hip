// What the kernels of getitem_backward share. The problem is
//
//   target[key(n), column] += source[n, column]    for each entry n
//
// where a key numbers the cells that the index arrays can address, and the columns are the axes
// that they leave alone. A Config holds
//   Real, Index, Key    the types of arithmetic, of entries and columns, and of keys
//   Source, Target      Operands; Indices is a List of kIndices more
//   kFrom, kTo          their Addresses, which may be the workspace's
//   kWidth              elements to a pack
//   kAccumulates        whether the target's old content counts
#pragma once

#include "core/space.hip"
#include "core/team.hip"

namespace cupyloss {

// The operands of a Space of columns.
enum Side { kSource, kTarget };

// Arguments of every kernel here, as cupyloss/_core/scatter.py numbers them.
enum Address { kSourceAddress, kTargetAddress, kScratchAddress, kIndexAddress };

template <class C>
struct Addresses {
  char* address[kIndexAddress + C::kIndices];

  template <class T>
  DEVICE T* buffer(i64 offset) const {
    return as<T>(address[kScratchAddress] + offset);
  }
};

// What a sort puts in order. It is loaded and stored whole.
template <class C>
struct alignas(2 * sizeof(typename C::Index)) Item {
  typename C::Key key;
  typename C::Index entry;
};

// Where the columns, the entries and the keys lie in the source and the target.
template <class C>
struct ScatterLayout {
  Offsets<2> start;
  Space<C::kColumnRank, 2> packs;
  Space<C::kEntryRank, 1> entries;
  Space<C::kCellRank, 1> cells;
};

template <class C>
struct Keys {
  using Key = typename C::Key;
  using Index = typename C::Index;

  Space<C::kIndexRank, C::kIndices> entries;
  i64 extent[C::kIndices];
  i64 count;
  // A launch that checks the indices has no target. In its place is a flag in the host's memory, so
  // the host needs no copy to learn the answer, and waits for no later launch.
  i64 checks;

  // The key of an entry with an index out of range. It sorts behind all others, and has no cell.
  DEVICE Key none() const { return Key(count); }

  // Several at once, so that all their loads are in flight before the first is looked at.
  template <int N>
  DEVICE void fetch(const Addresses<C>& a, const Index (&numbers)[N], Key (&keys)[N]) const {
    static_assert(N <= 32);
    u32 out_of_range = 0;  // A bit for each entry.
    static_for<C::kIndices>([&](auto which) {
      constexpr int k = decltype(which)::kValue;
      using Array = At<k, typename C::Indices>;
      typename Array::Type raw[N];
      UNROLL for (int i = 0; i < N; ++i) {
        raw[i] = Array::read(a.address[kIndexAddress + k] + entries.locate(numbers[i])[k]);
      }
      // Nearly always every index is in range and not negative, so one branch serves all N.
      bool is_plain = true;
      UNROLL for (const auto index : raw) is_plain &= u64(index) < u64(extent[k]);
      Key own[N];
      UNROLL for (int i = 0; i < N; ++i) own[i] = Key(raw[i]);
      if (!is_plain) {
        UNROLL for (int i = 0; i < N; ++i) {
          const u64 position = from_start(raw[i], u64(extent[k]));
          const bool exists = position < u64(extent[k]);
          own[i] = exists ? Key(position) : 0;
          out_of_range |= u32(!exists) << i;
        }
      }
      UNROLL for (int i = 0; i < N; ++i) keys[i] = (k == 0 ? 0 : keys[i] * Key(extent[k])) + own[i];
    });
    if (out_of_range == 0) return;
    if (checks) *as<u32>(a.address[kTargetAddress]) = 1;
    UNROLL for (int i = 0; i < N; ++i) keys[i] = out_of_range >> i & 1 ? none() : keys[i];
  }

 private:
  // A negative index counts from the end.
  template <class T>
  DEVICE static u64 from_start(T index, u64 extent) {
    const bool is_negative = T(-1) < T(0) && i64(index) < 0;
    return is_negative ? u64(index) + extent : u64(index);
  }
};

// Writes sums to a pack of the target, on top of `old` if the call accumulates.
template <class C, int N, class Old>
DEVICE void store_sums(char* at, const typename C::Real (&sums)[N], const Old& old) {
  typename C::Real results[N];
  UNROLL for (int i = 0; i < N; ++i) {
    results[i] = C::kAccumulates ? sums[i] + widen<typename C::Real>(old.get(i)) : sums[i];
  }
  C::Target::store(at, 0, narrow<typename C::Target::Type>(results));
}

}  // namespace cupyloss
