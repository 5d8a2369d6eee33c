// Vectors of kLanes floats, on the compiler's portable vector extension.

#define FR_INLINE inline __attribute__((always_inline))
#define FR_LAMBDA __attribute__((always_inline))
#define FR_UNROLL _Pragma("GCC unroll 25")

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t IVec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t UVec __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

FR_INLINE Vec splat(float value) { return value - Vec{}; }

FR_INLINE IVec lane_numbers() {
  IVec numbers;
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Partial vectors go through memory, out of line, so that whole ones stay in registers.
__attribute__((noinline)) Vec load_part(const float* from, Index n) {
  Vec v{};
  for (int i = 0; i < kLanes; ++i)
    if (i < n) v[i] = from[i];
  return v;
}

__attribute__((noinline)) void store_part(float* to, Vec v, Index n) {
  for (int i = 0; i < kLanes; ++i)
    if (i < n) to[i] = v[i];
}

// The first n floats; the other lanes are zero.
FR_INLINE Vec load(const float* from, Index n = kLanes) {
  if (n < kLanes) return load_part(from, n);
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

FR_INLINE void store(float* to, Vec v, Index n = kLanes) {
  if (n < kLanes) return store_part(to, v, n);
  std::memcpy(to, &v, sizeof v);
}

FR_INLINE Vec to_float(IVec v) { return __builtin_convertvector(v, Vec); }
FR_INLINE IVec to_int(Vec v) { return __builtin_convertvector(v, IVec); }
FR_INLINE Vec abs(Vec v) { return (Vec)((IVec)v & 0x7fffffff); }

#include "elementwise.h"

FR_INLINE Vec gather(const float* from, IVec at) {
#if FR_X86_LANES == 16
  return _mm512_mask_i32gather_ps(Vec{}, 0xffff, (__m512i)at, from, 4);
#elif FR_X86_LANES == 8
  return _mm256_i32gather_ps(from, (__m256i)at, 4);
#else
  return Vec{from[at[0]], from[at[1]], from[at[2]], from[at[3]]};
#endif
}

FR_INLINE unsigned bits(IVec mask) {
#if FR_X86_LANES == 16
  return _mm512_movepi32_mask((__m512i)mask);
#elif FR_X86_LANES == 8
  return _mm256_movemask_ps((__m256)mask);
#else
  mask &= IVec{1, 2, 4, 8};
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

FR_INLINE bool any(IVec mask) { return bits(mask); }

FR_INLINE Vec sqrt(Vec v) {
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

// Calls f(offset, n) over [0, width), with n == kLanes in all calls but possibly the last.
template <class F>
FR_INLINE void sweep(Index width, F f) {
  Index i = 0;
  for (; i + kLanes <= width; i += kLanes) f(i, kLanes);
  if (i < width) f(i, width - i);
}

// Adds up f over a sweep. Short float sums feed a double one, so wide rows lose no accuracy.
template <class F>
FR_INLINE double sum(Index width, F f) {
  constexpr Index kRun = 32 * kLanes;
  double totals[kLanes] = {};
  for (Index first = 0; first < width; first += kRun) {
    Vec run{};
    sweep(std::min(kRun, width - first), [&](Index i, Index n) FR_LAMBDA { run += f(first + i, n); });
    for (int lane = 0; lane < kLanes; ++lane) totals[lane] += run[lane];
  }
  double total = 0;
  for (double part : totals) total += part;
  return total;
}

// The largest value of a non-negative f over a sweep.
template <class F>
FR_INLINE float largest(Index width, F f) {
  Vec best{};
  sweep(width, [&](Index i, Index n) FR_LAMBDA { best = max(best, f(i, n)); });
  float result = 0;
  for (int lane = 0; lane < kLanes; ++lane) result = best[lane] > result ? best[lane] : result;
  return result;
}

// Working memory for the calling thread, aligned to a cache line and kept between calls.
float* scratch(Index floats) {
  static thread_local std::vector<float> memory;
  if (Index(memory.size()) < floats + 16) memory = std::vector<float>(floats + 16);
  return reinterpret_cast<float*>(round_up(reinterpret_cast<std::intptr_t>(memory.data()), 64));
}

// Below this many elements, waking the other threads costs more than it saves.
constexpr Index kParallelElements = 1 << 14;

// Calls an operation of sites.h on every site, in runs that are shared among the threads.
template <class Operation>
void each(const Operation& given, Index rows, int sites, Index threads) {
  constexpr int kRun = 1024;
  const Index runs = ceil_div(sites, kRun);
#pragma omp parallel for num_threads(threads) if (rows * sites > 2 * kRun)
  for (Index run = 0; run < rows * runs; ++run) {
    const Operation operation = given;  // A copy that no store can alias.
    const int first = run % runs * kRun;
    sweep(std::min(kRun, sites - first), [&](Index i, Index n) FR_LAMBDA { operation(run / runs, first + i, n); });
  }
}
