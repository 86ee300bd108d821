// The harness's own kernels. One small module without headers compiles in a fraction of the time
// that CuPy's generators, casts and indexing would, and needs no bfloat16 support from CuPy.

typedef unsigned long long Bits;

// In the order of FORMATS and VALUES in devices.py.
enum Format { F16, BF16, F32, F64, I64, BOOL };
enum Values { NORMAL, UNIFORM, BINARY, INDEX, BOXES };

// SplitMix64, so that an element depends only on the seed and its position.
__device__ Bits mix(Bits z) {
  z *= 0x9e3779b97f4a7c15ull;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
  return z ^ (z >> 31);
}

// Inverts the distribution function of the density x^-skew on [1, bound + 1).
__device__ long long random_index(Bits bits, long long bound, double skew) {
  const double u = (bits >> 11) / 9007199254740992.0, rise = 1 - skew;
  double x = 1 + u * bound;
  if (skew == 1) {
    x = pow(bound + 1.0, u);
  } else if (skew != 0) {
    x = pow(1 + u * (pow(bound + 1.0, rise) - 1), 1 / rise);
  }
  const long long index = (long long)x - 1;
  return index < 0 ? 0 : index < bound ? index : bound - 1;
}

__device__ float random_real(Bits bits, int values) {
  const float u = ((bits >> 40) + 1) / 16777216.0f, v = (bits & 0xffffff) / 16777216.0f;
  if (values == NORMAL) return sqrtf(-2 * logf(u)) * cosf(6.2831853f * v);
  return values == BINARY ? v < 0.5f : v;
}

// Truncates, and flushes what float16 cannot hold as a normal number. Nothing here overflows.
__device__ unsigned short half_bits(unsigned bits) {
  const unsigned magnitude = bits & 0x7fffffffu;
  return magnitude < 0x38800000u ? 0 : (bits >> 31 << 15) | ((magnitude - 0x38000000u) >> 13);
}

extern "C" __global__ void bench_fill(void* out, long long size, int format, int values,
                                      long long bound, double skew, float scale, float shift, Bits seed) {
  const long long step = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < size; i += step) {
    const Bits bits = mix((seed << 40) + i + 1);
    if (format == I64) {
      ((long long*)out)[i] = random_index(bits, bound, skew) + (long long)shift;
      continue;
    }
    const float x = (random_real(bits, values) + (values == BOXES && i % 4 >= 2)) * scale + shift;
    if (format == F16) ((unsigned short*)out)[i] = half_bits(__float_as_uint(x));
    if (format == BF16) ((unsigned short*)out)[i] = __float_as_uint(x) >> 16;
    if (format == F32) ((float*)out)[i] = x;
    if (format == F64) ((double*)out)[i] = x;
    if (format == BOOL) ((bool*)out)[i] = x != 0;
  }
}

extern "C" __global__ void bench_gather(char* out, const char* source, const long long* offsets,
                                        int count, int itemsize) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  for (int byte = 0; byte < itemsize; ++byte) out[i * itemsize + byte] = source[offsets[i] + byte];
}

// Separates one case from the next in a profile.
extern "C" __global__ void bench_mark(int) {}
