// A record for each row in the workspace, by which one launch tells the next what it has found.
#pragma once

#include "core/storage.hip"

namespace cupyloss {

template <class T>
struct Records {
  char* start;

  // Members that go unused are not read.
  template <class Row>
  DEVICE T load(Row row) const {
    Words words;
    UNROLL for (int i = 0; i < kWords; ++i) words.of[i] = word(row, i);
    return bit_cast<T>(words);
  }

  template <class Row>
  DEVICE void save(Row row, const T& record) const {
    const Words words = bit_cast<Words>(record);
    UNROLL for (int i = 0; i < kWords; ++i) word(row, i) = words.of[i];
  }

 private:
  static constexpr int kWords = sizeof(T) / sizeof(u32);
  using Words = Several<u32, kWords>;

  // The records of this many rows are interleaved, so that threads on neighbouring rows coalesce.
  static constexpr int kInterleaved = 32;

  template <class Row>
  DEVICE u32& word(Row row, int i) const {
    const Row own = row % kInterleaved;
    return (as<u32>(start) + u64(row - own) * kWords)[own + i * kInterleaved];
  }
};

}  // namespace cupyloss
