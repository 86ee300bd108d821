// Small kernels that are right, unless `Config::kBug` plants a fault for the emulator to find.
#include "core/platform.hip"

namespace cupyloss {

struct Planted {
  struct Geometry {
    i64 count;
  };
  struct Arguments {
    const float* input;
    float* output;
  };
};

// Copies the input. The bug reads one element past its end.
template <class Config>
struct Copy : Planted {
  static DEVICE void run(const Geometry& geometry, const Arguments& arguments) {
    const i64 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= geometry.count + Config::kBug) return;
    const float x = arguments.input[i];
    if (i < geometry.count) arguments.output[i] = x;
  }
};

// Copies the input by fours. The bug takes its alignment for granted.
template <class Config>
struct VectorCopy : Planted {
  struct alignas(16) Vector {
    float x[4];
  };
  static DEVICE void run(const Geometry&, const Arguments& arguments) {
    const float* from = arguments.input + 4 * threadIdx.x;
    const bool is_aligned = Config::kBug || u64(from) % 16 == 0;
    reinterpret_cast<Vector*>(arguments.output)[threadIdx.x] =
        is_aligned ? *reinterpret_cast<const Vector*>(from)
                   : Vector{{from[0], from[1], from[2], from[3]}};
  }
};

// Gives every thread its block's first element. The bug omits the barrier.
template <class Config>
struct Broadcast : Planted {
  static DEVICE void run(const Geometry&, const Arguments& arguments) {
    __shared__ float first;
    const u32 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (threadIdx.x == 0) first = arguments.input[i];
    if (!Config::kBug) __syncthreads();
    arguments.output[i] = first;
  }
};

// Gives every thread the number of positive elements. The bug takes a wave for 32 lanes.
template <class Config>
struct CountPositive : Planted {
  static DEVICE void run(const Geometry&, const Arguments& arguments) {
    constexpr int kLanes = Config::kBug ? 32 : kWave;
    __shared__ int counts[32];
    counts[threadIdx.x / kLanes] = count_lanes(ballot(arguments.input[threadIdx.x] > 0));
    __syncthreads();
    int total = 0;
    for (u32 wave = 0; wave < blockDim.x / kLanes; ++wave) total += counts[wave];
    arguments.output[threadIdx.x] = total;
  }
};

// Gives every thread its wave's sum. The bug lets one lane leave before the shuffles.
template <class Config>
struct WaveSum : Planted {
  static DEVICE void run(const Geometry&, const Arguments& arguments) {
    if (Config::kBug && threadIdx.x == 5) return;
    float sum = arguments.input[threadIdx.x];
    for (int mask = 1; mask < kWave; mask *= 2) {
      sum += bit_cast<float>(shuffle_xor(bit_cast<u32>(sum), mask));
    }
    arguments.output[threadIdx.x] = sum;
  }
};

// Reverses the input in dynamic shared memory. The bug stages it one element too far on.
template <class Config>
struct Reverse : Planted {
  static DEVICE void run(const Geometry&, const Arguments& arguments) {
    float* stage = reinterpret_cast<float*>(dynamic_shared()) + Config::kBug;
    stage[threadIdx.x] = arguments.input[threadIdx.x];
    __syncthreads();
    arguments.output[threadIdx.x] = stage[blockDim.x - 1 - threadIdx.x];
  }
};

// Halves the input. It has no bug.
template <class Config>
struct Halve : Planted {
  static DEVICE void run(const Geometry&, const Arguments& arguments) {
    const float half = widen_float16(narrow_to_float16_pair(fast_exp2(-1), 0));
    arguments.output[threadIdx.x] = half * arguments.input[threadIdx.x];
  }
};

}  // namespace cupyloss
