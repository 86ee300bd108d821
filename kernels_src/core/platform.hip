// Everything that differs between AMD and NVIDIA. No other file tests for a vendor.
//
// No header is included: the runtime compilers disagree on which standard names exist.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// Checks that a member of a kernel's Geometry lies where the host packs it.
#ifdef __HIP__
#define CUPYLOSS_OFFSET(type, member) __builtin_offsetof(type, member)
#else
#define CUPYLOSS_OFFSET(type, member) __INTADDR__(&static_cast<type*>(0)->member)
#endif
#define CUPYLOSS_PACKED(member, offset) \
  static_assert(CUPYLOSS_OFFSET(Skeleton::Geometry, member) == offset, "the host packs otherwise")

namespace cupyloss {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Set by the host from the device's properties: `warpSize` is no constant expression on ROCm 7.
constexpr int kWave = CUPYLOSS_WAVE;

template <class To, class From>
DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __HIP__
  __builtin_memcpy(&to, &from, sizeof(To));
#else
  memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

// Rounds to nearest even. A NaN is kept apart, since the carry could make it an infinity.
DEVICE u32 round_to_bfloat16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

// Compilers fuse `a * b - c` into one rounding, so it is not 0 where c is the same product,
// rounded. This product is never fused. HIP's own `__fmul_rn` is a plain one, and would be.
#ifdef __HIP__
template <class Real>
DEVICE Real rounded_product(Real a, Real b) {
  Real product = a * b;
  asm("" : "+v"(product));
  return product;
}
#else
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }
#endif

// The wave functions must be reached by every lane of the wave. The fast_ functions are one
// instruction each, good to about 2 ulp, the reciprocal to 1, and flush denormals.
#ifdef __HIP__

using LaneMask = u64;

DEVICE u32 shuffle_xor(u32 x, int mask) { return __shfl_xor(x, mask); }
DEVICE LaneMask ballot(bool vote) { return __ballot(vote); }
DEVICE int count_lanes(LaneMask lanes) { return __popcll(lanes); }

// The lanes whose `x` has the single `bit` as this lane's has it.
DEVICE LaneMask lanes_that_agree(u32 x, u32 bit) {
  const LaneMask set = ballot(x & bit);
  return x & bit ? set : ~set;
}

// Orders the memory accesses of one wave's lanes.
DEVICE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE i32 keep(i32 x) { return x; }
DEVICE i64 keep(i64 x) { return x; }
DEVICE char* keep(char* global) { return global; }

DEVICE void prefetch(const char*) {}

// Ends a branch that writes shared memory, beside one that writes global memory. The compiler would
// merge the two writes into one by a flat address, which waits on the counters of both memories.
DEVICE void end_shared_branch() { asm volatile(""); }

DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// The greater of each pair of unsigned 16-bit halves.
DEVICE u32 max_halves(u32 a, u32 b) {
  using Halves = u16 __attribute__((vector_size(4)));
  const Halves x = bit_cast<Halves>(a), y = bit_cast<Halves>(b);
  return bit_cast<u32>(x > y ? x : y);
}

DEVICE float widen_float16(u16 bits) { return float(bit_cast<_Float16>(bits)); }

DEVICE u32 narrow_to_float16_pair(float low, float high) {
  return bit_cast<u16>(_Float16(low)) | u32(bit_cast<u16>(_Float16(high))) << 16;
}

#else

using LaneMask = u32;

DEVICE u32 shuffle_xor(u32 x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
DEVICE LaneMask ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE int count_lanes(LaneMask lanes) { return __popc(lanes); }
DEVICE void wave_barrier() { __syncwarp(); }

// From C++ the compiler tests the bit twice, and a sort spends most of its time here.
DEVICE LaneMask lanes_that_agree(u32 x, u32 bit) {
  LaneMask lanes;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1; @!p not.b32 %0, %0; }"
      : "=r"(lanes)
      : "r"(x & bit));
  return lanes;
}

// Hides where `x` came from, or the compiler would work it out again at each use.
DEVICE i32 keep(i32 x) {
  asm("" : "+r"(x));
  return x;
}

DEVICE i64 keep(i64 x) {
  asm("" : "+l"(x));
  return x;
}

DEVICE char* keep(char* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

DEVICE void end_shared_branch() {}

// Starts to bring memory into the L2 cache, and takes no register for it.
DEVICE void prefetch(const char* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE u32 max_halves(u32 a, u32 b) { return __vmaxu2(a, b); }

DEVICE float widen_float16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

DEVICE u32 narrow_to_float16_pair(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

#endif

DEVICE u32 narrow_to_bfloat16_pair(float low, float high) {
#if !defined(__HIP__) && __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#elif defined(__gfx950__)
  // Earlier cards have no such instruction, and there the compiler's own routine is the longer.
  using Floats = float __attribute__((ext_vector_type(2)));
  using Halves = __bf16 __attribute__((ext_vector_type(2)));
  return bit_cast<u32>(__builtin_convertvector(Floats{low, high}, Halves));
#else
  return round_to_bfloat16(low) | round_to_bfloat16(high) << 16;
#endif
}

// Adds to N neighbouring cells, which are aligned as a whole. From sm_90 on, floats go at once.
template <int N, class Real>
DEVICE void add_atomically(Real* cells, const Real (&x)[N]) {
#if !defined(__HIP__) && __CUDA_ARCH__ >= 900 && \
    __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
  if constexpr (sizeof(Real) == 4 && N == 2) {
    atomicAdd(reinterpret_cast<float2*>(cells), float2{x[0], x[1]});
  } else if constexpr (sizeof(Real) == 4 && N == 4) {
    atomicAdd(reinterpret_cast<float4*>(cells), float4{x[0], x[1], x[2], x[3]});
  } else
#endif
  {
    UNROLL for (int i = 0; i < N; ++i) atomicAdd(cells + i, x[i]);
  }
}

// From sm_90 on, the blocks of a cluster run at the same time and can read each other's shared
// memory. No plan for another GPU has clusters.
template <int kBlocks>
struct Cluster;

#if !defined(__HIP__) && __CUDA_ARCH__ >= 900

template <int kBlocks>
struct Cluster {
  DEVICE static void barrier() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  // The same variable in the block of number `rank`, modulo kBlocks.
  template <class T>
  DEVICE static const T& in_block(u32 rank, const T& shared) {
    const T* other;
    asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(&shared), "r"(rank % kBlocks));
    return *other;
  }
};

#endif

// The launch's dynamic shared memory, aligned for 16-byte access.
DEVICE char* dynamic_shared() {
  extern __shared__ __attribute__((aligned(16))) char shared_bytes[];
  return shared_bytes;
}

// A 16-byte copy from global to shared memory. Begin kDepth of them, then end them, so that their
// loads overlap. From sm_80 on the data bypasses the registers, and lands by `await_shared_copies`.
#if !defined(__HIP__) && __CUDA_ARCH__ >= 800

struct SharedCopy {
  static constexpr int kDepth = 1;

  DEVICE void begin(char* to, const char* from) {
    const u32 shared = u32(__cvta_generic_to_shared(to));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(from) : "memory");
  }
  DEVICE void end() {}
};

DEVICE void await_shared_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else

struct SharedCopy {
  static constexpr int kDepth = 4;
#ifdef __HIP__
  // AMD's compiler would keep a struct in scratch memory.
  using Words = u32 __attribute__((vector_size(16)));
#else
  using Words = uint4;
#endif

  int target = -1;  // Not a pointer, whose address space the compiler would lose track of.
  Words value;

  DEVICE void begin(char* to, const char* from) {
    target = int(to - dynamic_shared());
    value = *reinterpret_cast<const Words*>(from);
  }
  DEVICE void end() {
    if (target >= 0) *reinterpret_cast<Words*>(dynamic_shared() + target) = value;
  }
};

DEVICE void await_shared_copies() {}

#endif

}  // namespace cupyloss
