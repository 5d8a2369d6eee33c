// Functions of a Vec that read the same for a vector and for a single float.

// A NaN in the first argument is kept.
FR_INLINE Vec min(Vec a, Vec b) { return b < a ? b : a; }
FR_INLINE Vec max(Vec a, Vec b) { return b > a ? b : a; }
FR_INLINE Vec clip(Vec v, Vec low, Vec high) { return min(max(v, low), high); }
FR_INLINE Vec box(Vec v) { return clip(v, Vec{}, splat(1)); }
FR_INLINE Vec sign(Vec v) { return v > 0 ? splat(1) : v < 0 ? splat(-1) : Vec{}; }
FR_INLINE Vec finite_or_zero(Vec v) { return abs(v) < kInfinity ? v : Vec{}; }

// For magnitudes below 2^31.
FR_INLINE Vec floor(Vec v) {
  const Vec truncated = to_float(to_int(v));
  return truncated > v ? truncated - 1.f : truncated;
}
