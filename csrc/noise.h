// The counter-based generator of fastrobust/ops/noise.py.

FR_INLINE UVec mix(UVec v) {
  v = (v ^ (v >> 16)) * 0x7feb352du;
  v = (v ^ (v >> 15)) * 0x846ca68bu;
  return v ^ (v >> 16);
}

// Draw 0 or 1 of the elements from `first` on, in (0, 1).
FR_INLINE Vec uniform(const std::uint32_t* key, Index first, std::uint32_t draw) {
  const UVec counter = ((UVec)lane_numbers() + std::uint32_t(first)) * 2 + draw;
  const UVec bits = mix(mix(counter + key[0]) ^ key[1]);
  return (to_float((IVec)(bits >> 9)) + 0.5f) * 0x1p-23f;
}

// For positive normal floats. With v = m 2^e and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
FR_INLINE Vec log(Vec v) {
  const IVec e = ((IVec)v - 0x3f3504f3) >> 23;  // The constant is sqrt(1/2).
  const Vec m = (Vec)((IVec)v - e * (1 << 23));
  const Vec t = (m - 1) / (m + 1), s = t * t;
  const Vec series = 2 + s * (2.f / 3 + s * (2.f / 5 + s * (2.f / 7 + s * (2.f / 9))));
  return to_float(e) * 0.69314718f + t * series;
}

// For |v| <= pi / 2, by Taylor's series.
FR_INLINE Vec sin(Vec v) {
  Vec series = splat(1);
  FR_UNROLL for (int n = 12; n > 0; n -= 2) series = 1 - series * (v * v) * (1.f / (n * (n + 1)));
  return v * series;
}

// Gaussian (Box and Muller) or Laplace noise.
FR_INLINE Vec direction_noise(const std::uint32_t* key, Index first, bool gaussian) {
  const Vec exponential = -log(uniform(key, first, 0)), side = uniform(key, first, 1) - 0.5f;
  return gaussian ? sqrt(2 * exponential) * sin(3.14159265f * side) : exponential * sign(side);
}

void start_row(const float* x, std::int32_t norm, float eps, const std::uint32_t* key, float* out,
               Index width) {
  const bool gaussian = norm == kL2;
  if (norm == kLinf) {
    sweep(width, [&](Index i, Index n) FR_LAMBDA { store(out + i, 2 * uniform(key, i, 0) - 1, n); });
  } else {
    sweep(width, [&](Index i, Index n) FR_LAMBDA { store(out + i, direction_noise(key, i, gaussian), n); });
    const double total = sum(width, [&](Index i, Index n) FR_LAMBDA {
      const Vec v = load(out + i, n);
      return gaussian ? v * v : abs(v);
    });
    eps /= gaussian ? std::sqrt(total) : total;
  }
  sweep(width, [&](Index i, Index n) FR_LAMBDA {
    store(out + i, box(load(x + i, n) + eps * load(out + i, n)), n);
  });
}

void start(Balls b, const std::uint32_t* keys, float* out, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static, 1) if (b.rows * b.width > kParallelElements)
  for (Index r = 0; r < b.rows; ++r)
    start_row(b.x + r % b.images * b.width, b.norm[r], b.eps[r], keys + 2 * r, out + r * b.width, b.width);
}
