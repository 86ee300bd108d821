// Copies a tile of rows by columns between an array and shared memory, along whichever axis is
// fast in that array. After that, threads can walk the tile in any order.
#pragma once

#include "core/space.hip"
#include "core/team.hip"

namespace cupyloss {

enum TileForm { kRunsAreRows, kRunsAreColumns, kOneRun };

// A tile is copied as runs of evenly spaced elements. Where they are adjacent, a run keeps its
// address modulo 16 in shared memory, so whole vectors move however the run is aligned.
struct Tile {
  i64 form;
  i64 run_stride, step;         // In the array: between runs, and between elements of a run.
  i64 low, high;                // The bytes that the array spans, about its first element.
  i64 start, run_pitch;         // In shared memory.
  i64 row_pitch, column_pitch;  // In shared memory.
  Divisor pieces;               // The most vectors, or else elements, in a run.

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
        for_each_copy(vectors, [&](int number, SharedCopy& copy) {
          copy.begin(shared + (number * kVectorBytes - lead),
                     corner + (number * kVectorBytes - lead));
        });
        return;
      }
      for_each_copy(runs.pieces, [&](int number, SharedCopy& copy) {
        const Piece piece = find<Array>(number, runs, corner);
        if (!piece.exists) return;
        if (is_inside(piece.offset, kVectorBytes)) {
          copy.begin(shared + piece.shared, corner + piece.offset);
        } else {
          copy_part<Array>(shared + piece.shared, corner + piece.offset, piece.in_run, runs);
        }
      });
    }
  }

  template <class Array>
  DEVICE void store(char* corner, int rows, int columns) const {
    char* const shared = dynamic_shared() + origin<Array>(corner);
    const Runs runs = split<Array>(rows, columns);
    const auto store_vector = [&](char* to, char* from, int in_run) {
      if (in_run >= 0 && in_run + kVectorBytes <= runs.bytes) {
        *as<Vector>(to) = *as<Vector>(from);
      } else {
        copy_part<Array>(to, from, in_run, runs);
      }
    };
    if (Array::kAccess == kVector && form == kOneRun) {
      NO_UNROLL for (int at = thread_in_block() * kVectorBytes - skew(corner); at < runs.bytes;
                     at += block_threads() * kVectorBytes) {
        store_vector(corner + at, shared + at, at);
      }
      return;
    }
    NO_UNROLL for (int number = thread_in_block(); number < runs.pieces;
                   number += block_threads()) {
      const Piece piece = find<Array>(number, runs, corner);
      if (!piece.exists) continue;
      if constexpr (Array::kAccess == kVector) {
        store_vector(corner + piece.offset, shared + piece.shared, piece.in_run);
      } else {
        Array::write(corner + piece.offset, *as<typename Array::Type>(shared + piece.shared));
      }
    }
  }

 private:
  struct Runs {
    int pieces, bytes;  // In all runs together, and in each.
  };

  struct Piece {
    bool exists;
    int in_run, shared;  // Bytes from the start of the run, and from the tile's origin.
    i64 offset;          // Bytes from the tile's corner in the array.
  };

  DEVICE static int skew(const char* at) { return int(reinterpret_cast<u64>(at) % kVectorBytes); }

  template <class Array>
  DEVICE Runs split(int rows, int columns) const {
    const int runs = form == kRunsAreRows ? rows : form == kRunsAreColumns ? columns : 1;
    const int length = form == kRunsAreRows      ? columns
                       : form == kRunsAreColumns ? rows
                                                 : rows * columns;
    return {runs * int(pieces.value), length * Array::kBytes};
  }

  template <class Array>
  DEVICE Piece find(int number, const Runs& runs, const char* corner) const {
    const int run = pieces.quotient(number), within = number - run * int(pieces.value);
    const i64 run_offset = u32(run) * run_stride;
    constexpr bool kVectors = Array::kAccess == kVector;
    const int in_run =
        kVectors ? within * kVectorBytes - skew(corner + run_offset) : within * Array::kBytes;
    return {number < runs.pieces && in_run < runs.bytes, in_run, run * int(run_pitch) + in_run,
            run_offset + (kVectors ? in_run : u32(within) * step)};
  }

  template <class Begin>
  DEVICE static void for_each_copy(int count, const Begin& begin) {
    constexpr int kDepth = SharedCopy::kDepth;
    NO_UNROLL for (int first = thread_in_block(); first < count;
                   first += kDepth * block_threads()) {
      SharedCopy copies[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (first + i * block_threads() < count) begin(first + i * block_threads(), copies[i]);
      }
      UNROLL for (SharedCopy& copy : copies) copy.end();
    }
  }

  template <class Array>
  DEVICE void load_elements(char* shared, const char* corner, const Runs& runs) const {
    constexpr int kDepth = 4;
    for (int first = thread_in_block(); first < runs.pieces; first += kDepth * block_threads()) {
      typename Array::Type values[kDepth] = {};
      Piece piece[kDepth];
      UNROLL for (int i = 0; i < kDepth; ++i) {
        piece[i] = find<Array>(first + i * block_threads(), runs, corner);
        if (piece[i].exists) values[i] = Array::read(corner + piece[i].offset);
      }
      UNROLL for (int i = 0; i < kDepth; ++i) {
        if (piece[i].exists) *as<typename Array::Type>(shared + piece[i].shared) = values[i];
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
