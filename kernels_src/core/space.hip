// From a flat position to each operand's offset. Geometry comes from the host as 64-bit words,
// in the order of the members; cupyloss/_plan/packing.py writes these two structs.
#pragma once

#include "core/meta.hip"

namespace cupyloss {

// Division by a run-time constant. GPUs have no integer divide, so 32-bit ones multiply.
struct Divisor {
  i64 value, magic, shift;

  DEVICE i32 quotient(i32 n) const { return i32((__umulhi(u32(n), u32(magic)) + n) >> u32(shift)); }
  DEVICE i64 quotient(i64 n) const { return i64(u64(n) / u64(value)); }

  template <class Index>
  DEVICE Index remainder(Index n) const {
    return n - quotient(n) * Index(value);
  }
};

template <int kOperands>
struct Offsets {
  i64 bytes[kOperands];

  DEVICE i64 operator[](int operand) const { return bytes[operand]; }

  template <class Index>
  DEVICE Offsets advanced(Index n, const Offsets& stride) const {
    Offsets result;
    // An unsigned factor saves the multiplication by its sign.
    const i64 factor = i64(Unsigned<sizeof(Index)>(n));
    UNROLL for (int k = 0; k < kOperands; ++k) result.bytes[k] = bytes[k] + factor * stride[k];
    return result;
  }
};

// Merged axes, fastest first. Offsets that a kernel does not use cost nothing.
template <int kRank, int kOperands>
struct Space {
  i64 size;
  Divisor length[kRank];
  Offsets<kOperands> stride[kRank];

  template <class Index>
  DEVICE Offsets<kOperands> locate(Index n, Offsets<kOperands> at = {}) const {
    UNROLL for (int axis = 0; axis < kRank - 1; ++axis) {
      const Index rest = length[axis].quotient(n);
      at = at.advanced(n - rest * Index(length[axis].value), stride[axis]);
      n = rest;
    }
    return at.advanced(n, stride[kRank - 1]);
  }
};

}  // namespace cupyloss
