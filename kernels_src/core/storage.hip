// How elements lie in memory, and how they become numbers and back.
#pragma once

#include "core/meta.hip"

namespace cupyloss {

constexpr int kVectorBytes = 16;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
// Any byte but 0 is true, whatever a view or another library put there.
struct Bool {
  u8 bits;
};

template <class T>
constexpr bool kIsHalf = kIsSame<T, f16> || kIsSame<T, bf16>;

template <class Number, class T>
DEVICE Number widen(T x) {
  if constexpr (kIsSame<T, f16>) {
    return Number(widen_float16(x.bits));
  } else if constexpr (kIsSame<T, bf16>) {
    return Number(bit_cast<float>(u32(x.bits) << 16));
  } else if constexpr (kIsSame<T, Bool>) {
    return Number(x.bits != 0);
  } else {
    return Number(x);
  }
}

// N neighbouring elements, held as whole registers so that small types do not take one each.
template <class T, int N>
struct alignas(sizeof(T) * N < kVectorBytes ? sizeof(T) * N : kVectorBytes) Pack {
  using Bits = Unsigned<sizeof(T)>;
  using Word = Unsigned<sizeof(T) >= 4 ? sizeof(T) : (sizeof(T) * N < 4 ? sizeof(T) * N : 4)>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(Bits);

  Word word[N / kPerWord];

  DEVICE T get(int i) const { return bit_cast<T>(Bits(word[i / kPerWord] >> shift(i))); }

  // Elements must be set in order.
  DEVICE void set(int i, T x) {
    const Word bits = Word(bit_cast<Bits>(x)) << shift(i);
    word[i / kPerWord] = i % kPerWord ? word[i / kPerWord] | bits : bits;
  }

  DEVICE static int shift(int i) { return i % kPerWord * 8 * int(sizeof(T)); }
};

using Vector = Pack<u32, kVectorBytes / 4>;

// 16-bit elements of which the first has a register to itself, and so has the last. This is how
// their loads leave them. Packing them would wait for those loads, and end their overlap with work.
template <class T, int N>
struct ShiftedPack {
  u32 word[N / 2 + 1];

  DEVICE T get(int i) const { return {u16(word[(i + 1) / 2] >> shift(i))}; }

  DEVICE void set(int i, T x) {
    word[(i + 1) / 2] = (shift(i) ? word[(i + 1) / 2] : 0) | u32(x.bits) << shift(i);
  }

  DEVICE static int shift(int i) { return i > 0 && i % 2 == 0 ? 16 : 0; }
};

// The same elements in another kind of pack.
template <class To, int N, class From>
DEVICE To repack(const From& from) {
  if constexpr (kIsSame<To, From>) {
    return from;
  } else {
    To to;
    UNROLL for (int i = 0; i < N; ++i) to.set(i, from.get(i));
    return to;
  }
}

// Rounds once. 16-bit types go in pairs, which is a single instruction on recent cards.
template <class T, int N, class Real>
DEVICE Pack<T, N> narrow(const Real (&x)[N]) {
  Pack<T, N> pack;
  UNROLL for (int i = 0; i < N; i += kIsHalf<T> ? 2 : 1) {
    if constexpr (kIsHalf<T>) {
      const float low = float(x[i]), high = N > 1 ? float(x[(i + 1) % N]) : 0.0f;
      pack.word[i / 2] = typename Pack<T, N>::Word(
          kIsSame<T, f16> ? narrow_to_float16_pair(low, high) : narrow_to_bfloat16_pair(low, high));
    } else {
      pack.set(i, T(x[i]));
    }
  }
  return pack;
}

// What the planner has proved about the elements of a pack.
enum Access {
  kAbsent,     // There is no such operand. It reads as 1, and writes to it are dropped.
  kVector,     // Adjacent, and aligned as a whole.
  kPaired,     // Adjacent 16-bit floats, of which the first begins a 32-bit word.
  kShifted,    // Adjacent 16-bit floats, of which the first ends one.
  kAdjacent,   // Adjacent, but each aligned only to its own size.
  kBroadcast,  // All the same element.
  kStrided,    // Any distance apart.
  kBytewise,   // Any distance apart, and not even aligned to their own size.
  kCounter,    // There is no array: each element is its own offset.
};

// One array of a call. Addresses and steps are in bytes.
template <class T, Access kHow>
struct Operand {
  using Type = T;
  static constexpr Access kAccess = kHow;
  static constexpr bool kPresent = kHow != kAbsent;
  static constexpr int kBytes = sizeof(T);

  DEVICE static T read(const char* at) {
    if constexpr (kHow == kAbsent) {
      return T(1);
    } else if constexpr (kHow == kCounter) {
      return T(reinterpret_cast<u64>(at));
    } else if constexpr (kHow == kBytewise) {
      return bit_cast<T>(*reinterpret_cast<const Bytes*>(at));
    } else {
      return *reinterpret_cast<const T*>(at);
    }
  }

  DEVICE static void write(char* at, T x) {
    if constexpr (kHow == kBytewise) {
      *reinterpret_cast<Bytes*>(at) = bit_cast<Bytes>(x);
    } else if constexpr (kHow != kAbsent) {
      *reinterpret_cast<T*>(at) = x;
    }
  }

  template <class Number>
  DEVICE static Number get(const char* at) {
    return widen<Number>(read(at));
  }

  template <class Real>
  DEVICE static void put(char* at, Real x) {
    const Real one[1] = {x};
    write(at, narrow<T>(one).get(0));
  }

  // The distance between neighbours, as a constant where it is one.
  DEVICE static i64 distance(i64 step) {
    return kHow >= kVector && kHow <= kAdjacent ? kBytes : kHow == kBroadcast ? 0 : step;
  }

  template <int N>
  using Loaded =
      At<kIsHalf<T> && (kHow == kShifted || N == 1), List<Pack<T, N>, ShiftedPack<T, N>>>;

  template <int N>
  DEVICE static Loaded<N> load(const char* at, i64 step) {
    Loaded<N> pack;
    if constexpr (N > 1 && kHow == kVector) {
      pack = *reinterpret_cast<const Pack<T, N>*>(at);
    } else if constexpr (N > 1 && (kHow == kPaired || kHow == kShifted)) {
      constexpr int kFirst = kHow == kShifted;
      UNROLL for (int i = kFirst; i < N / 2; ++i) {
        pack.word[i] = *reinterpret_cast<const u32*>(at + (2 * i - kFirst) * kBytes);
      }
      if constexpr (kHow == kShifted) {
        pack.set(0, read(at));
        pack.set(N - 1, read(at + (N - 1) * kBytes));
      }
    } else {
      UNROLL for (int i = 0; i < N; ++i) pack.set(i, read(at + i * distance(step)));
    }
    return pack;
  }

  template <int N>
  DEVICE static void store(char* at, i64 step, const Pack<T, N>& pack) {
    if constexpr (kHow == kVector) {
      *reinterpret_cast<Pack<T, N>*>(at) = pack;
    } else if constexpr (N > 1 && kHow == kPaired) {
      UNROLL for (int i = 0; i < N / 2; ++i) reinterpret_cast<u32*>(at)[i] = pack.word[i];
    } else {
      UNROLL for (int i = 0; i < N; ++i) write(at + i * distance(step), pack.get(i));
    }
  }

 private:
  struct Bytes {
    u8 byte[sizeof(T)];
  };
};

using Absent = Operand<float, kAbsent>;

// How far into a vector an address lies.
DEVICE int skew(const char* at) { return int(reinterpret_cast<u64>(at) % kVectorBytes); }

// How many elements lie before the next multiple of `alignment` of them, a power of two.
template <class Array>
DEVICE int elements_to_boundary(const char* at, u32 alignment) {
  return (0u - u32(reinterpret_cast<u64>(at))) / Array::kBytes & (alignment - 1);
}

// Calls `visit(i, address)` for the first `count` of N places, with one addition for each.
template <int N, class Index, class Visit>
DEVICE void for_each_place(char* address, i64 step, Index count, const Visit& visit) {
  UNROLL for (int i = 0; i < N; ++i, address += step) {
    address = keep(address);
    if (i < count) visit(i, address);
  }
}

template <class T>
DEVICE T* as(char* at) {
  return reinterpret_cast<T*>(at);
}

}  // namespace cupyloss
