// Sums of floats that have the same bits in any order, and so need no sort.
//
// Integers add associatively, so each cell sums its terms in fixed point, by atomics in shared
// memory. A first sweep over the terms finds each cell's largest exponent, which becomes its scale.
// A second sweep adds the terms at that scale, down to 2^-59 of it, or 2^-91 for doubles. What a
// term loses is thus measured against its own cell's largest term, and never against another's.
//
// NVIDIA's shared memory adds 32 bits at most, so a sum has several limbs, and carries by hand. The
// scale puts the largest terms wholly inside one limb, so that most terms cost one atomic.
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
  // By how many bits to shift the terms down, if one cell may get so many.
  DEVICE static int headroom(u32 terms) {
    int bits = 0;
    while (terms >> bits >> kCountBits) ++bits;
    return bits;
  }

  DEVICE static void clear(int keys) {
    const int vectors = (keys * kRowWords + 3) / 4;
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) as<Vector>(dynamic_shared())[i] = {};
  }

  DEVICE static void clear(int key, int column) { cell(key, column) = {}; }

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
        const u32 head = (scales[j] << kHighBits) + kHighZero;
        if (terms.keys[i] >= 0) atomicMax(&cell(terms.keys[i], j).head, head);
        scales[j] = 0;
      }
    }
    if (highest == kNotFinite) mark_not_finite(terms);
  }

  template <int N>
  DEVICE static void add(const Terms<Real, kColumns, N>& terms, int headroom) {
    static_assert(N <= 1 << (62 - kLeadingBit));
    // All loads come first: none could pass an atomic.
    u32 scales[N][kColumns];
    UNROLL for (int i = 0; i < N; ++i) {
      UNROLL for (int j = 0; j < kColumns; ++j) {
        scales[i][j] = cell(greater(terms.keys[i], 0), j).head >> kHighBits;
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
    const u32 scale = own.head >> kHighBits;
    const i64 high = int(own.head % (2 * kHighZero)) - int(kHighZero);
    Real rest = Real(own.low[0]);
    if constexpr (kIsDouble) rest += own.low[1] * 0x1p-32;
    const Real number = Real(high * (i64(1) << 32) + i32(own.middle)) * Real(0x1p32) + rest;
    // The whole power of two may lie outside the range of a Real, where the result does not.
    const int power = int(scale) + headroom - kBias - kLeadingBit;
    const Real result = number * power_of_two(power >> 1) * power_of_two(power - (power >> 1));
    const Bits sign = scale & kRises ? 0 : kSign,
               nan = scale > kRises + kFalls ? kLeadingOne / 2 : 0;
    const Real not_finite = bit_cast<Real>(sign | kNotFinite * kLeadingOne | nan);
    return scale == 0 ? -Real(0) : scale > kNotFinite ? not_finite : result;
  }

 private:
  using Bits = Unsigned<sizeof(Real)>;
  static constexpr bool kIsDouble = sizeof(Real) == 8;
  static constexpr int kBits = 8 * sizeof(Real), kMantissaBits = kIsDouble ? 52 : 23;
  static constexpr int kExponentBits = kBits - 1 - kMantissaBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr Bits kLeadingOne = Bits(1) << kMantissaBits, kSign = Bits(1) << (kBits - 1);
  static constexpr u32 kNotFinite = 2 * kBias + 1;

  // The head holds, from the top: marks of -inf and of +inf, of which a NaN sets both; the largest
  // exponent; and the highest limb, offset so that it never borrows from them.
  struct Cell {
    u32 head, middle, low[1 + kIsDouble];
  };
  static constexpr u32 kRises = 1 << kExponentBits, kFalls = 2 * kRises;
  static constexpr int kHighBits = 30 - kExponentBits;
  static constexpr u32 kHighZero = 1 << (kHighBits - 1);
  // Of a cell's largest term, in the 64 bits of `middle` and `low[0]`. Eight such terms fit them.
  static constexpr int kLeadingBit = 59, kCountBits = kHighBits + 61 - kLeadingBit;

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
        const u32 marks = (x < 0 ? 0 : kRises) | (x > 0 ? 0 : kFalls);
        atomicOr(&cell(terms.keys[i], j).head, marks << kHighBits);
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
      const Bits mantissa = (bits & ~kSign) - (exponent(x) - 1) * kLeadingOne;
      const u64 digits = u64(mantissa << (kLeadingBit - 64 + kBits - kMantissaBits))
                         << (64 - kBits);
      const u32 drop = scale - exponent(x);
      const auto with_sign = [&](u64 size) { return bits & kSign ? -i64(size) : i64(size); };
      whole += with_sign(digits >> lesser(drop, 63u));
      if constexpr (kIsDouble) {
        const u64 below = drop <= 32 ? digits << (32 - drop) : digits >> lesser(drop - 32, 63u);
        fraction += with_sign(u32(below));
      }
    }

    DEVICE void add_to(Cell& cell) const {
      const i64 upper = kIsDouble ? whole + carry_of(cell.low[kIsDouble], fraction) : whole;
      const i64 middle = carry_of(cell.low[0], upper);
      // The middle limb is signed, so that a sum that changes its sign carries nothing.
      const i64 sum = middle + i32(atomicAdd(&cell.middle, u32(middle)));
      if (sum != i32(sum)) atomicAdd(&cell.head, u32((sum - i32(sum)) >> 32));
    }

    // Adds the low half of `x` to `limb`, and returns what the next limb is owed.
    DEVICE static i64 carry_of(u32& limb, i64 x) {
      return (x + (u32(x) ? atomicAdd(&limb, u32(x)) : 0)) >> 32;
    }
  };
};

}  // namespace cupyloss
