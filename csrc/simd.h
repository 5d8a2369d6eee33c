// Vectors of kLanes floats, on the compiler's portable vector extension.

#define FR_INLINE inline __attribute__((always_inline))
#define FR_LAMBDA __attribute__((always_inline))
#define FR_UNROLL _Pragma("GCC unroll 24")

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

// A NaN in the first argument is kept.
FR_INLINE Vec min(Vec a, Vec b) { return b < a ? b : a; }
FR_INLINE Vec max(Vec a, Vec b) { return b > a ? b : a; }
FR_INLINE Vec clip(Vec v, Vec low, Vec high) { return min(max(v, low), high); }
FR_INLINE Vec box(Vec v) { return clip(v, Vec{}, splat(1)); }
FR_INLINE Vec abs(Vec v) { return (Vec)((IVec)v & 0x7fffffff); }
FR_INLINE Vec sign(Vec v) { return v > 0 ? splat(1) : v < 0 ? splat(-1) : Vec{}; }
FR_INLINE Vec finite_or_zero(Vec v) { return abs(v) < kInfinity ? v : Vec{}; }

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
