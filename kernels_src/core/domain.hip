// The values that an input may hold. cupyloss/_core/domains.py has the same sets for the host.
//
// A kernel cannot raise, so `admit` turns a value outside its domain into NaN, which a functor
// passes on to all its results. Checking each element would slow a 16-bit loss by a tenth. So
// `is_plain` first clears a whole pack by its bits, and may say no to a pack that is in order.
#pragma once

#include "core/maths.hip"
#include "core/storage.hip"

namespace cupyloss {

struct AnyNumber {
  template <class T, class AnyPack>
  DEVICE static bool is_plain(const AnyPack&) {
    return true;
  }

  template <class T, class Real>
  DEVICE static Real admit(Real x) {
    return x;
  }
};

// How far rounding may put a probability past 0 or 1. It then counts as that end.
template <class T>
constexpr float kSlack = kIsSame<T, bf16>  ? 0x1p-6f
                         : kIsSame<T, f16> ? 0x1p-9f
                                           : 0x1p-18f;

struct Probability {
  // Read as unsigned integers, the floats from +0 to 1 come before all others.
  template <class T, class AnyPack>
  DEVICE static bool is_plain(const AnyPack& pack) {
    auto bits = pack.word[0];
    using Word = decltype(bits);
    if constexpr (kIsSame<T, Bool>) {
      return true;
    } else if constexpr (kIsHalf<T>) {
      constexpr u32 kOnes = kIsSame<T, f16> ? 0x3c003c00u : 0x3f803f80u;
      UNROLL for (int i = 1; i < count_of(pack.word); ++i) bits = max_halves(bits, pack.word[i]);
      return max_halves(bits, kOnes) == kOnes;
    } else if constexpr (kIsSame<T, float> || kIsSame<T, double>) {
      UNROLL for (const Word word : pack.word) bits = greater(bits, word);
      return bits <= bit_cast<Word>(T(1));
    } else {
      constexpr Word kOnes = Word(-1) / Unsigned<sizeof(T)>(-1);
      UNROLL for (const Word word : pack.word) bits |= word;
      return (bits | kOnes) == kOnes;
    }
  }

  template <class T, class Real>
  DEVICE static Real admit(Real x) {
    const Real nearest = minimum(maximum(x, Real(0)), Real(1));
    return magnitude(x - nearest) <= kSlack<T> ? nearest : not_a_number<Real>();
  }
};

struct NonNegative {
  template <class T, class AnyPack>
  DEVICE static bool is_plain(const AnyPack& pack) {
    auto bits = pack.word[0];
    using Word = decltype(bits);
    constexpr Word kSigns = Word(-1) / Unsigned<sizeof(T)>(-1) << (8 * sizeof(T) - 1);
    UNROLL for (const Word word : pack.word) bits |= word;
    return (bits & kSigns) == 0;
  }

  template <class T, class Real>
  DEVICE static Real admit(Real x) {
    return x < 0 ? not_a_number<Real>() : x;
  }
};

struct Mass : NonNegative {
  template <class T, class Real>
  DEVICE static Real admit(Real x) {
    return x >= -kSlack<T> ? maximum(x, Real(0)) : not_a_number<Real>();
  }
};

struct Sign {
  template <class T, class AnyPack>
  DEVICE static bool is_plain(const AnyPack& pack) {
    if constexpr (!kIsHalf<T>) return false;
    constexpr u32 kOnes = kIsSame<T, f16> ? 0x3c003c00u : 0x3f803f80u;
    u32 differences = 0;
    UNROLL for (const auto word : pack.word) differences |= u32(word) ^ kOnes;
    return (differences & 0x7fff7fffu) == 0;
  }

  template <class T, class Real>
  DEVICE static Real admit(Real x) {
    return magnitude(x) == 1 ? x : not_a_number<Real>();
  }
};

struct SignOrTie : Sign {
  template <class T, class Real>
  DEVICE static Real admit(Real x) {
    return x == 0 ? x : Sign::admit<T>(x);
  }
};

struct AnySign : Sign {
  template <class T, class Real>
  DEVICE static Real admit(Real x) {
    return magnitude(x) == 1 ? x : Real(0);
  }
};

// No single element shows that a box is inverted, so the functor looks for that.
struct Box : AnyNumber {};

// Labels are checked in 64 bits, whatever the type of positions.
struct Labels {
  i64 count, ignore_index;

  template <class C>
  DEVICE bool ignores(i64 label) const {
    return C::kIgnores && label == ignore_index;
  }

  DEVICE bool lacks(i64 label) const { return u64(label) >= u64(count); }
};

// Widens a pack of T, with NaN in the place of each element that is outside the domain.
template <class Domain, class T, class AnyPack, class Real, int N>
DEVICE void widen_within(AnyPack pack, Real (&values)[N]) {
  const auto widen_all = [&] {
    UNROLL for (int i = 0; i < N; ++i) values[i] = widen<Real>(pack.get(i));
  };
  if (__builtin_expect(Domain::template is_plain<T>(pack), true)) {
    if constexpr (!kIsHalf<T>) widen_all();
  } else {
    widen_all();
    UNROLL for (Real& value : values) value = Domain::template admit<T>(value);
    // Packed again, they take half the registers where the two ways meet.
    if constexpr (kIsHalf<T>) pack = repack<AnyPack, N>(narrow<T>(values));
  }
  if constexpr (kIsHalf<T>) widen_all();
}

}  // namespace cupyloss
