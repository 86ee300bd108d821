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

  static constexpr int kDepth = 4;  // Loads in flight per thread.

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
    for (int first = thread_in_block(); first < runs.pieces; first += kDepth * block_threads()) {
      if constexpr (Array::kAccess == kVector) {
        SharedCopy<Vector> copies[kDepth];
        UNROLL for (int i = 0; i < kDepth; ++i) {
          const Piece piece = find<Array>(first + i * block_threads(), runs, corner);
          if (!piece.exists) continue;
          // A vector may take in the neighbours of a run, but nothing outside the array.
          if (piece.offset >= low - offset && piece.offset <= high - offset - kVectorBytes) {
            copies[i].begin(as<Vector>(shared + piece.shared), corner + piece.offset);
          } else {
            copy_part<Array>(shared + piece.shared, corner + piece.offset, piece, runs);
          }
        }
        UNROLL for (int i = 0; i < kDepth; ++i) copies[i].end();
      } else {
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
  }

  template <class Array>
  DEVICE void store(char* corner, int rows, int columns) const {
    char* const shared = dynamic_shared() + origin<Array>(corner);
    const Runs runs = split<Array>(rows, columns);
    for (int number = thread_in_block(); number < runs.pieces; number += block_threads()) {
      const Piece piece = find<Array>(number, runs, corner);
      if (!piece.exists) continue;
      if constexpr (Array::kAccess != kVector) {
        Array::write(corner + piece.offset, *as<typename Array::Type>(shared + piece.shared));
      } else if (piece.in_run >= 0 && piece.in_run + kVectorBytes <= runs.bytes) {
        *as<Vector>(corner + piece.offset) = *as<Vector>(shared + piece.shared);
      } else {
        copy_part<Array>(corner + piece.offset, shared + piece.shared, piece, runs);
      }
    }
  }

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

  // Copies those elements of a vector that belong to its run.
  template <class Array>
  DEVICE static void copy_part(char* to, const char* from, const Piece& piece, const Runs& runs) {
    const int end = lesser(kVectorBytes, runs.bytes - piece.in_run);
    NO_UNROLL for (int at = greater(0, -piece.in_run); at < end; at += Array::kBytes) {
      Array::write(to + at, Array::read(from + at));
    }
  }
};

}  // namespace cupyloss
