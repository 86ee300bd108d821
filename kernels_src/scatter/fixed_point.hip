// Sums of floats that have the same bits in any order, and so need no sort.
//
// Integers add associatively, so each cell sums its terms in fixed point, by atomics in shared
// memory. A first sweep over the terms finds each cell's largest exponent, which becomes its scale.
// A second sweep adds the terms at that scale, in 64 bits, or 96 for doubles. What a term loses is
// thus measured against its own cell's largest term, and never against another cell's: among the
// 2^18 floats that a block sums as a rule, it is 2^-43 of that.
#pragma once

#include "core/team.hip"

namespace cupyloss {

// A thread's terms: a row of values for each key. A negative key stands for no row.
template <class Real, int kColumns, int N>
struct Terms {
  int keys[N];
  Real values[N][kColumns];

  // Atomics on one cell queue up, so a thread joins neighbouring terms of one key first.
  DEVICE bool ends_run(int i) const { return i == N - 1 || keys[i] != keys[(i + 1) % N]; }
};

// A table at the start of shared memory. A barrier must come between any two of its steps.
template <class Real, int kColumns>
class FixedPointTable {
 public:
  // The bits that a sum must keep free for so many terms.
  DEVICE static constexpr int headroom(u32 terms) {
    int bits = 0;
    while (terms >> bits > 0 && bits < 31) ++bits;
    return bits;
  }

  DEVICE static void clear(int key, int column) { cell(key, column) = {}; }

  DEVICE static void clear(int keys) {
    const int vectors = (keys * kRowWords + 3) / 4;
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) as<Vector>(dynamic_shared())[i] = {};
  }

  template <int N>
  DEVICE static void raise_scales(const Terms<Real, kColumns, N>& terms) {
    u32 scales[kColumns] = {}, highest = 0;
    UNROLL for (int i = 0; i < N; ++i) {
      UNROLL for (int j = 0; j < kColumns; ++j) {
        scales[j] = greater(scales[j], exponent(terms.values[i][j]));
        highest = greater(highest, scales[j]);
      }
      if (!terms.ends_run(i)) continue;
      UNROLL for (int j = 0; j < kColumns; ++j) {
        if (terms.keys[i] >= 0) atomicMax(&cell(terms.keys[i], j).scale, scales[j]);
        scales[j] = 0;
      }
    }
    if (highest == kNotFinite) mark_not_finite(terms);
  }

  template <int N>
  DEVICE static void add(const Terms<Real, kColumns, N>& terms, int headroom) {
    // All loads come first: none could pass an atomic.
    u32 scales[N][kColumns];
    UNROLL for (int i = 0; i < N; ++i) {
      UNROLL for (int j = 0; j < kColumns; ++j) {
        scales[i][j] = cell(greater(terms.keys[i], 0), j).scale;
      }
    }
    Number sums[kColumns] = {};
    UNROLL for (int i = 0; i < N; ++i) {
      UNROLL for (int j = 0; j < kColumns; ++j) {
        sums[j].add(terms.values[i][j], scales[i][j] + headroom);
      }
      if (terms.ends_run(i) && terms.keys[i] >= 0) {
        UNROLL for (int j = 0; j < kColumns; ++j) sums[j].add_to(cell(terms.keys[i], j));
      }
      UNROLL for (Number& sum : sums) sum = terms.ends_run(i) ? Number{} : sum;
    }
  }

  // A cell that had no term gives -0, which changes no sum that it is added to.
  DEVICE static Real sum(int key, int column, int headroom) {
    const Cell own = cell(key, column);
    Real number = Real(i64(u64(own.limbs[0]) << 32 | own.limbs[1]));
    if constexpr (kIsDouble) number += own.limbs[2] * 0x1p-32;
    // The whole power of two may lie outside the range of a Real, where the result does not.
    const int power = int(own.scale) + headroom - kBias - kLeadingBit;
    const Real finite = number * power_of_two(power >> 1) * power_of_two(power - (power >> 1));
    const Bits sign = own.scale & kRises ? 0 : kSign;
    const Bits quiet = own.scale >= (kRises | kFalls) ? kLeadingOne / 2 : 0;
    const Real not_finite = bit_cast<Real>(sign | kNotFinite * kLeadingOne | quiet);
    return own.scale == 0 ? -Real(0) : own.scale >= kRises ? not_finite : finite;
  }

 private:
  using Bits = Unsigned<sizeof(Real)>;
  static constexpr bool kIsDouble = sizeof(Real) == 8;
  static constexpr int kBits = 8 * sizeof(Real);
  static constexpr int kMantissaBits = kIsDouble ? 52 : 23, kBias = kIsDouble ? 1023 : 127;
  static constexpr Bits kLeadingOne = Bits(1) << kMantissaBits, kSign = ~(~Bits(0) >> 1);
  static constexpr u32 kNotFinite = 2 * kBias + 1;
  // Marks in a scale, above any exponent: of +inf and of -inf. A NaN counts as both.
  static constexpr u32 kRises = 1 << 16, kFalls = 1 << 17;
  // Where the leading one of a cell's largest term would lie with no headroom.
  static constexpr int kLeadingBit = 62;

  // The limbs are in two's complement, highest first. NVIDIA's shared memory adds 32 bits at most.
  struct Cell {
    u32 scale, limbs[kIsDouble ? 3 : 2];
  };

  // An odd length spreads the rows over all banks.
  static constexpr int kRowWords = kColumns * sizeof(Cell) / sizeof(u32) | 1;

  DEVICE static Cell& cell(int key, int column) {
    return reinterpret_cast<Cell*>(as<u32>(dynamic_shared()) + key * kRowWords)[column];
  }

  // A denormal has the exponent 1, and no leading one.
  DEVICE static u32 exponent(Real x) {
    return greater(u32(bit_cast<Bits>(x) >> kMantissaBits) & kNotFinite, 1u);
  }

  DEVICE static Real power_of_two(int power) {
    return bit_cast<Real>(Bits(power + kBias) << kMantissaBits);
  }

  template <int N>
  DEVICE static void mark_not_finite(const Terms<Real, kColumns, N>& terms) {
    UNROLL for (int i = 0; i < N; ++i) {
      UNROLL for (int j = 0; j < kColumns; ++j) {
        const Real x = terms.values[i][j];
        if (terms.keys[i] < 0 || exponent(x) != kNotFinite) continue;
        atomicOr(&cell(terms.keys[i], j).scale, (x < 0 ? 0 : kRises) | (x > 0 ? 0 : kFalls));
      }
    }
  }

  // A sum of a few terms in registers: whole + fraction / 2^32. Floats need no fraction.
  struct Number {
    i64 whole, fraction;

    // Bits below the last limb are cut from the magnitude, so that x and -x cancel exactly. A
    // marked scale is so large that nothing is left of any term.
    DEVICE void add(Real x, u32 scale) {
      const Bits bits = bit_cast<Bits>(x);
      // Of the exponent's field, this leaves the leading one of a normal number.
      const Bits mantissa = (bits - (exponent(x) - 1) * kLeadingOne) << (kBits - 2 - kMantissaBits);
      const u64 digits = u64(mantissa) << (64 - kBits);
      const u32 drop = scale - exponent(x);
      const auto with_sign = [&](u64 size) { return bits & kSign ? -i64(size) : i64(size); };
      whole += with_sign(digits >> lesser(drop, 63u));
      if constexpr (kIsDouble) {
        const u64 below = drop <= 32 ? digits << (32 - drop) : digits >> lesser(drop - 32, 63u);
        fraction += with_sign(u32(below));
      }
    }

    DEVICE void add_to(Cell& cell) const {
      const i64 upper = kIsDouble ? whole + carry_of(cell.limbs[1 + kIsDouble], fraction) : whole;
      atomicAdd(&cell.limbs[0], u32(carry_of(cell.limbs[1], upper)));
    }

    // Adds the low half of `x` to `limb`, and returns what the next limb is owed.
    DEVICE static i64 carry_of(u32& limb, i64 x) { return (x + atomicAdd(&limb, u32(x))) >> 32; }
  };
};

}  // namespace cupyloss
