// Copies a tile of rows by columns between an array and shared memory, along whichever axis is
// fast in that array. After that, threads can walk the tile in any order.
#pragma once

#include "core/space.hip"
#include "core/team.hip"

namespace cupyloss {

enum TileForm { kRunsAreRows, kRunsAreColumns, kOneRun };

// A tile is copied as runs of evenly spaced elements. Where they are adjacent, a run keeps its
// address modulo 16 in shared memory, so whole vectors move however the run is aligned. A thread
// takes the same vector of every sweep-th run. Those runs are aligned alike, so it finds out once
// whether that vector lies wholly inside them.
template <bool kLeaps>
struct Tile {
  i64 form;
  i64 run_stride, step;         // In the array: between runs, and between elements of a run.
  i64 low, high;                // The bytes that the array spans, about its first element.
  i64 start, run_pitch;         // In shared memory.
  i64 row_pitch, column_pitch;  // In shared memory.
  Divisor pieces;               // The most vectors, or else elements, in a run.
  i64 sweep;
  Divisor
      sheaf;  // With kLeaps, runs span two axes: after so many, the next lies `leap` further on.
  i64 leap;

  // Where the tile that begins at `corner` of the array begins in shared memory.
  template <class Array>
  DEVICE int origin(const char* corner) const {
    return int(start) + (Array::kAccess == kVector ? skew(corner) : 0);
  }

  // Call `await_shared_copies` and a barrier before reading what this copies.
  template <class Array>
  DEVICE void load(const char* array, i64 offset, int rows, int columns) const {
    const char* const corner = array + offset;
    char* const shared = dynamic_shared() + origin<Array>(corner);
    const Runs runs = split<Array>(rows, columns);
    if constexpr (Array::kAccess != kVector) {
      load_elements<Array>(shared, corner, runs);
    } else {
      // A vector may take in the neighbours of a run, but nothing outside the array.
      const auto is_inside = [&](i64 first, int bytes) {
        return first >= low - offset && first + bytes <= high - offset;
      };
      const int lead = skew(corner),
                vectors = (lead + runs.bytes + kVectorBytes - 1) / kVectorBytes;
      if (form == kOneRun && is_inside(-lead, vectors * kVectorBytes)) {
        for_each_copy(thread_in_block(), vectors, block_threads(),
                      [&](int number, SharedCopy& copy) {
                        copy.begin(shared + (number * kVectorBytes - lead),
                                   corner + (number * kVectorBytes - lead));
                      });
        return;
      }
      for_own_vectors(corner, runs, [&](int first_run, int in_run) {
        char* const to = shared + in_run;
        const char* const from = corner + in_run;
        const auto is_safe = [&](int run) {
          return is_inside(run_offset(run) + in_run, kVectorBytes);
        };
        if (runs.hold(in_run) || (!kLeaps && is_safe(first_run) && is_safe(runs.count - 1))) {
          for_each_copy(first_run, runs.count, int(sweep), [&](int run, SharedCopy& copy) {
            copy.begin(to + run * int(run_pitch), from + run_offset(run));
          });
          return;
        }
        NO_UNROLL for (int run = first_run; run < runs.count; run += int(sweep)) {
          copy_part<Array>(to + run * int(run_pitch), from + run_offset(run), in_run, runs);
        }
      });
    }
  }

  template <class Array>
  DEVICE void store(char* corner, int rows, int columns) const {
    char* const shared = dynamic_shared() + origin<Array>(corner);
    const Runs runs = split<Array>(rows, columns);
    const auto store_vector = [&](char* to, char* from, int in_run) {
      if (runs.hold(in_run)) {
        *as<Vector>(to) = *as<Vector>(from);
      } else {
        copy_part<Array>(to, from, in_run, runs);
      }
    };
    if constexpr (Array::kAccess != kVector) {
      NO_UNROLL for (int number = thread_in_block(); number < runs.count * int(pieces.value);
                     number += block_threads()) {
        const Element element = find<Array>(number, runs);
        if (!element.exists) continue;
        Array::write(corner + element.offset, *as<typename Array::Type>(shared + element.shared));
      }
    } else if (form == kOneRun) {
      NO_UNROLL for (int at = thread_in_block() * kVectorBytes - skew(corner); at < runs.bytes;
                     at += block_threads() * kVectorBytes) {
        store_vector(corner + at, shared + at, at);
      }
    } else {
      for_own_vectors(corner, runs, [&](int first_run, int in_run) {
        NO_UNROLL for (int run = first_run; run < runs.count; run += int(sweep)) {
          store_vector(corner + in_run + run_offset(run), shared + (run * int(run_pitch) + in_run),
                       in_run);
        }
      });
    }
  }

 private:
  struct Runs {
    int count, bytes;

    // Whether all of the vector that begins `in_run` bytes into a run belongs to it.
    DEVICE bool hold(int in_run) const { return in_run >= 0 && in_run + kVectorBytes <= bytes; }
  };

  struct Element {
    bool exists;
    int shared;  // Bytes from the tile's origin.
    i64 offset;  // Bytes from the tile's corner in the array.
  };

  DEVICE static int skew(const char* at) { return int(reinterpret_cast<u64>(at) % kVectorBytes); }

  template <class Array>
  DEVICE Runs split(int rows, int columns) const {
    const int runs = form == kRunsAreRows ? rows : form == kRunsAreColumns ? columns : 1;
    const int length = form == kRunsAreRows      ? columns
                       : form == kRunsAreColumns ? rows
                                                 : rows * columns;
    return {runs, length * Array::kBytes};
  }

  DEVICE i64 run_offset(int run) const {
    return u32(run) * run_stride + (kLeaps ? u32(sheaf.quotient(run)) * leap : 0);
  }

  // Calls `visit(first_run, in_run)` for this thread's vectors of the first sweep.
  template <class Visit>
  DEVICE void for_own_vectors(const char* corner, const Runs& runs, const Visit& visit) const {
    const int vectors = lesser(int(sweep), runs.count) * int(pieces.value);
    NO_UNROLL for (int number = thread_in_block(); number < vectors; number += block_threads()) {
      const int run = pieces.quotient(number), within = number - run * int(pieces.value);
      const int in_run = within * kVectorBytes - skew(corner + u32(run) * run_stride);
      if (in_run < runs.bytes) visit(run, in_run);
    }
  }

  template <class Array>
  DEVICE Element find(int number, const Runs& runs) const {
    const int run = pieces.quotient(number), within = number - run * int(pieces.value);
    return {run < runs.count && within * Array::kBytes < runs.bytes,
            run * int(run_pitch) + within * Array::kBytes, run_offset(run) + u32(within) * step};
  }

  template <class Begin>
  DEVICE static void for_each_copy(int first, int end, int step, const Begin& begin) {
    constexpr int kDepth = SharedCopy::kDepth;
    NO_UNROLL for (; first < end; first += kDepth * step) {
      SharedCopy copies[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (first + i * step < end) begin(first + i * step, copies[i]);
      }
      UNROLL for (SharedCopy& copy : copies) copy.end();
    }
  }

  template <class Array>
  DEVICE void load_elements(char* shared, const char* corner, const Runs& runs) const {
    constexpr int kDepth = 4;
    for (int first = thread_in_block(); first < runs.count * int(pieces.value);
         first += kDepth * block_threads()) {
      typename Array::Type values[kDepth] = {};
      Element elements[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        elements[i] = find<Array>(first + i * block_threads(), runs);
        if (elements[i].exists) values[i] = Array::read(corner + elements[i].offset);
      }
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (elements[i].exists) *as<typename Array::Type>(shared + elements[i].shared) = values[i];
      }
    }
  }

  // Copies those elements of the vector at `in_run` that belong to its run.
  template <class Array>
  DEVICE static void copy_part(char* to, const char* from, int in_run, const Runs& runs) {
    UNROLL for (int at = 0; at < kVectorBytes; at += Array::kBytes) {
      if (u32(in_run + at) < u32(runs.bytes)) Array::write(to + at, Array::read(from + at));
    }
  }
};

}  // namespace cupyloss
