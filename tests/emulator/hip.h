// The part of HIP that the kernels use, for g++. It is read before every kernel, so it includes
// nothing: a standard header would cost more than the kernel does.
#pragma once

#define __HIP__ 1
#define __device__
#define __global__
#ifdef EMULATOR_FUSES
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __forceinline__ inline
#endif
#define __launch_bounds__(threads)
// All fibres run on one thread, so its storage is the block's. Unlike `static`, this may follow
// `extern`, and it lies in a segment of its own that the server can fill with garbage.
#define __shared__ thread_local

struct dim3 {
  unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum class Wait { kNothing, kBlock, kWave, kShuffle, kBallot, kFinished };

// Suspends the calling thread until its wave or block has met. `detail` is the lane to read for a
// shuffle, and the source line for a block's barrier.
unsigned long long meet(Wait wait, unsigned value, int detail);
int lane();

// What a compiled kernel exports. Every kernel takes two structs by value.
struct Entry {
  void (*call)(const void* geometry, const void* arguments);
  unsigned long geometry_bytes, argument_bytes;
};

template <auto kernel, class Geometry, class Arguments>
constexpr Entry make_entry(void (*)(Geometry, Arguments)) {
  return {[](const void* geometry, const void* arguments) {
            kernel(*static_cast<const Geometry*>(geometry),
                   *static_cast<const Arguments*>(arguments));
          },
          sizeof(Geometry), sizeof(Arguments)};
}

}  // namespace emulator

#define EMULATOR_EXPORT(kernel)                                           \
  extern "C" [[gnu::visibility("default")]] const emulator::Entry entry = \
      emulator::make_entry<kernel>(kernel);

inline void __syncthreads(int line = __builtin_LINE()) {
  emulator::meet(emulator::Wait::kBlock, 0, line);
}
inline void __builtin_amdgcn_wave_barrier() { emulator::meet(emulator::Wait::kWave, 0, 0); }
inline void __builtin_amdgcn_fence(int, const char*) {}
inline void __threadfence() {}

inline unsigned __shfl(unsigned value, int lane) {
  return emulator::meet(emulator::Wait::kShuffle, value, lane);
}
inline unsigned __shfl_xor(unsigned value, int mask) {
  return __shfl(value, emulator::lane() ^ mask);
}
inline unsigned long long __ballot(int vote) {
  return emulator::meet(emulator::Wait::kBallot, vote != 0, 0);
}

// Threads change only in `meet`, so a plain update is atomic.
template <class T>
T atomicCAS(T* address, T expected, T value) {
  const T old = *address;
  if (old == expected) *address = value;
  return old;
}
template <class T, class Value>
T atomicAdd(T* address, Value value) {
  const T old = *address;
  *address = old + T(value);
  return old;
}
inline void atomicMax(unsigned* address, unsigned value) {
  if (*address < value) *address = value;
}
inline void atomicOr(unsigned* address, unsigned value) { *address |= value; }

template <class T>
void __builtin_nontemporal_store(T value, T* address) {
  *address = value;
}

template <class T>
T __builtin_nontemporal_load(const T* address) {
  return *address;
}

inline unsigned __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

namespace emulator {

// A GPU's fast functions may be one ulp off. So the build that fuses also rounds them the wrong
// way: to the farther of the two floats beside the exact result.
inline float round_roughly(double exact) {
  const float nearest = float(exact);
#ifdef EMULATOR_FUSES
  if (nearest != exact && __builtin_isnormal(nearest)) {
    return __builtin_nextafterf(nearest, exact > nearest ? __FLT_MAX__ : -__FLT_MAX__);
  }
#endif
  return nearest;
}

}  // namespace emulator

inline float __builtin_amdgcn_exp2f(float x) { return emulator::round_roughly(__builtin_exp2(x)); }
inline float __builtin_amdgcn_logf(float x) { return emulator::round_roughly(__builtin_log2(x)); }
inline float __builtin_amdgcn_rcpf(float x) { return emulator::round_roughly(1.0 / x); }

// As in HIP, the plain name takes either type and the one with an f takes float.
#define EMULATOR_UNARY(name)                \
  extern "C" double name(double) noexcept;  \
  extern "C" float name##f(float) noexcept; \
  inline float name(float x) { return name##f(x); }
#define EMULATOR_BINARY(name)                      \
  extern "C" double name(double, double) noexcept; \
  extern "C" float name##f(float, float) noexcept; \
  inline float name(float x, float y) { return name##f(x, y); }

EMULATOR_UNARY(fabs)
EMULATOR_UNARY(sqrt)
EMULATOR_UNARY(cbrt)
EMULATOR_UNARY(atan)
EMULATOR_UNARY(exp)
EMULATOR_UNARY(exp2)
EMULATOR_UNARY(expm1)
EMULATOR_UNARY(log)
EMULATOR_UNARY(log2)
EMULATOR_UNARY(log1p)
EMULATOR_UNARY(rint)
EMULATOR_UNARY(floor)
EMULATOR_UNARY(log10)
EMULATOR_UNARY(sin)
EMULATOR_UNARY(cos)
EMULATOR_UNARY(tan)
EMULATOR_UNARY(asin)
EMULATOR_UNARY(acos)
EMULATOR_UNARY(sinh)
EMULATOR_UNARY(cosh)
EMULATOR_UNARY(asinh)
EMULATOR_UNARY(acosh)
EMULATOR_UNARY(atanh)
EMULATOR_UNARY(erf)
EMULATOR_UNARY(erfc)
EMULATOR_UNARY(lgamma)
EMULATOR_BINARY(atan2)
EMULATOR_BINARY(hypot)
EMULATOR_BINARY(fmod)
EMULATOR_BINARY(fmax)
EMULATOR_BINARY(fmin)
EMULATOR_BINARY(pow)
EMULATOR_BINARY(copysign)

// The C library has no exp(x^2) erfc(x). Before a long double's range ends, a series takes over.
extern "C" long double expl(long double) noexcept;
extern "C" long double erfcl(long double) noexcept;
template <class Real>
Real erfcx(Real at) {
  const long double x = at, y = 1 / (2 * x * x);
  if (x < 100) return expl(x * x) * erfcl(x);
  return (1 - y * (1 - 3 * y * (1 - 5 * y * (1 - 7 * y)))) / (x * 1.77245385090551602730L);
}

template <class Real>
Real sinpi(Real x) {
  return sin(3.141592653589793 * (x - rint(x))) * (fmod(rint(x), Real(2)) == 0 ? 1 : -1);
}
template <class Real>
Real cospi(Real x) {
  return sinpi(0.5 - x);
}

extern "C" double fma(double, double, double) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
