// Copies a tile of rows by columns between an array and shared memory, along whichever axis is
// fast in that array. After that, threads can walk the tile in any order.
#pragma once

#include "core/space.hip"
#include "core/team.hip"

namespace cupyloss {

// A tile is copied as runs of evenly spaced elements: its rows, its columns, or all of it at once.
struct TileGeometry {
  i64 is_one_run;
  i64 run_stride, step;  // In the array: between runs, and between elements of a run.
  i64 low, high;         // The bytes that the array spans, about its first element.
  i64 is_ragged;         // Whether either lies inside a vector.
  i64 start, pitch;      // In shared memory: the first run, and from one to the next.
  Divisor pieces;        // The most vectors, or else elements, in a run.
  i64 sweep;             // The runs from a thread's vector to its next.
};

// Where its elements are adjacent, a run keeps its address modulo 16 in shared memory, so whole
// vectors move however the run is aligned. A thread takes the same vector of every sweep-th run.
// Those runs are aligned alike, so it finds out once whether that vector lies wholly inside them.
template <class Array, bool kByRows>
struct Tile {
  // The tile's corner lies `offset` bytes into the array.
  DEVICE Tile(const TileGeometry& g, char* array, i64 offset, int rows, int columns)
      : g(g),
        offset(offset),
        corner(array + offset),
        origin(int(g.start) + (kVectors ? skew(corner) : 0)),
        runs(kByRows ? rows : columns),
        run_bytes((kByRows ? columns : rows) * Array::kBytes) {}

  // Where an element lies in shared memory, and how far on the one in another row or column does.
  DEVICE int place(int row, int column) const { return origin + distance(g, row, column); }

  DEVICE static int distance(const TileGeometry& g, int rows, int columns) {
    return (kByRows ? rows : columns) * int(g.pitch) + (kByRows ? columns : rows) * Array::kBytes;
  }

  // Call `await_shared_copies` and a barrier before reading what this copies.
  DEVICE void load() const {
    char* const shared = dynamic_shared() + origin;
    if constexpr (!kVectors) {
      load_elements(shared);
    } else if (g.is_ragged && touches_an_end()) {
      load_at_an_end(shared);
    } else if (g.is_one_run) {
      for_each_copy(first_in_one_run(), one_run_bytes(), block_threads() * kVectorBytes,
                    [&](int at, SharedCopy& copy) { copy.begin(shared + at, corner + at); });
    } else {
      for_own_vectors([&](int first_run, int in_run) {
        for_each_copy(first_run, runs, int(g.sweep), [&](int run, SharedCopy& copy) {
          copy.begin(shared + in_run + run * int(g.pitch), corner + in_run + run_offset(run));
        });
      });
    }
  }

  DEVICE void store() const {
    char* const shared = dynamic_shared() + origin;
    if constexpr (!kVectors) {
      NO_UNROLL for (int number = thread_in_block(); number < runs * int(g.pieces.value);
                     number += block_threads()) {
        const Element element = find(number);
        if (!element.exists) continue;
        Array::write(corner + element.offset, *as<typename Array::Type>(shared + element.shared));
      }
    } else if (g.is_one_run) {
      const int bytes = runs * run_bytes, step = block_threads() * kVectorBytes;
      int at = first_in_one_run();
      if (at < 0) {
        copy_part(corner + at, shared + at, at, bytes);
        at += step;
      }
      NO_UNROLL for (; at + kVectorBytes <= bytes; at += step) {
        *as<Vector>(corner + at) = *as<Vector>(shared + at);
      }
      if (at < bytes) copy_part(corner + at, shared + at, at, bytes);
    } else {
      for_own_vectors([&](int first_run, int in_run) {
        if (in_run < 0 || in_run + kVectorBytes > run_bytes) return;
        NO_UNROLL for (int run = first_run; run < runs; run += int(g.sweep)) {
          *as<Vector>(corner + in_run + run_offset(run)) =
              *as<Vector>(shared + in_run + run * int(g.pitch));
        }
      });
      if ((skew(corner) | int(g.run_stride) | run_bytes) % kVectorBytes) store_ends(shared);
    }
  }

 private:
  static constexpr bool kVectors = Array::kAccess == kVector;

  const TileGeometry& g;
  const i64 offset;
  char* const corner;
  const int origin, runs, run_bytes;

  struct Element {
    bool exists;
    int shared;  // Bytes from the tile's origin.
    i64 offset;  // Bytes from the tile's corner in the array.
  };

  DEVICE int first_in_one_run() const { return thread_in_block() * kVectorBytes - skew(corner); }

  // A load may take in small gaps between the runs.
  DEVICE int one_run_bytes() const { return (runs - 1) * int(g.pitch) + run_bytes; }

  DEVICE i64 run_offset(int run) const { return u32(run) * g.run_stride; }

  DEVICE bool is_in_array(i64 first, i64 end) const {
    return offset + first >= g.low && offset + end <= g.high;
  }

  // A vector may take in the neighbours of a run, but nothing outside the array.
  DEVICE bool touches_an_end() const {
    const auto touches = [&](int run) {
      const i64 first = run_offset(run);
      return !is_in_array(first - kVectorBytes, first + run_bytes + kVectorBytes);
    };
    return touches(0) || touches(runs - 1);
  }

  DEVICE void load_at_an_end(char* shared) const {
    const int pieces = int(g.pieces.value), count = g.is_one_run ? 1 : runs;
    const int bytes = g.is_one_run ? one_run_bytes() : run_bytes;
    for_each_copy<1>(thread_in_block(), count * pieces, block_threads(),
                     [&](int number, SharedCopy& copy) {
                       const int run = g.pieces.quotient(number);
                       const int in_run =
                           (number - run * pieces) * kVectorBytes - skew(corner + run_offset(run));
                       const i64 from = run_offset(run) + in_run;
                       char* const to = shared + run * int(g.pitch) + in_run;
                       if (in_run >= bytes) return;
                       if (is_in_array(from, from + kVectorBytes))
                         return copy.begin(to, corner + from);
                       copy_part(to, corner + from, in_run, bytes);
                     });
  }

  // Stores what whole vectors leave of each run. The L2 cache pays for every store to a part of a
  // sector, so neighbouring threads take an element each, which makes an end one store.
  DEVICE void store_ends(const char* shared) const {
    constexpr int kLanes = kVectorBytes / Array::kBytes;
    NO_UNROLL for (u32 number = thread_in_block(); number < u32(runs * kLanes);
                   number += block_threads()) {
      const int run = number / kLanes, own = number % kLanes * Array::kBytes;
      char* const to = corner + run_offset(run);
      const auto copy = [&](int at) {
        if (u32(at) >= u32(run_bytes)) return;
        Array::write(to + at, Array::read(shared + run * int(g.pitch) + at));
      };
      if (skew(to)) copy(own - skew(to));
      copy(own + run_bytes - skew(to + run_bytes));
    }
  }

  // Calls `visit(first_run, in_run)` for this thread's vectors of the first sweep.
  template <class Visit>
  DEVICE void for_own_vectors(const Visit& visit) const {
    const int pieces = int(g.pieces.value), vectors = lesser(int(g.sweep), runs) * pieces;
    NO_UNROLL for (int number = thread_in_block(); number < vectors; number += block_threads()) {
      const int run = g.pieces.quotient(number), within = number - run * pieces;
      const int in_run = within * kVectorBytes - skew(corner + run_offset(run));
      if (in_run < run_bytes) visit(run, in_run);
    }
  }

  DEVICE Element find(int number) const {
    const int run = g.pieces.quotient(number), within = number - run * int(g.pieces.value);
    return {run < runs && within * Array::kBytes < run_bytes,
            run * int(g.pitch) + within * Array::kBytes, run_offset(run) + u32(within) * g.step};
  }

  template <int kDepth = SharedCopy::kDepth, class Begin>
  DEVICE static void for_each_copy(int first, int end, int step, const Begin& begin) {
    NO_UNROLL for (; first < end; first += kDepth * step) {
      SharedCopy copies[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (first + i * step < end) begin(first + i * step, copies[i]);
      }
      UNROLL for (SharedCopy& copy : copies) copy.end();
    }
  }

  DEVICE void load_elements(char* shared) const {
    constexpr int kDepth = 4;
    for (int first = thread_in_block(); first < runs * int(g.pieces.value);
         first += kDepth * block_threads()) {
      typename Array::Type values[kDepth] = {};
      Element elements[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        elements[i] = find(first + i * block_threads());
        if (elements[i].exists) values[i] = Array::read(corner + elements[i].offset);
      }
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (elements[i].exists) *as<typename Array::Type>(shared + elements[i].shared) = values[i];
      }
    }
  }

  // Copies those elements of the vector at `in_run` that belong to its run of `bytes`.
  DEVICE static void copy_part(char* to, const char* from, int in_run, int bytes) {
    UNROLL for (int at = 0; at < kVectorBytes; at += Array::kBytes) {
      if (u32(in_run + at) < u32(bytes)) Array::write(to + at, Array::read(from + at));
    }
  }
};

}  // namespace cupyloss
