// What a flow and a colour lattice share: the smoothness penalty's gradient, and the update rule.

// The pull on a site from one neighbour: the gradient of 2 sqrt(|own - other|^2 + 1e-10).
template <int kPlanes, class Mask>
FR_INLINE void add_roughness(const float* field, int sites, int neighbour, Mask exists, const Vec* own, Vec* total) {
  Vec gap[kPlanes], square = splat(1e-10f);
  FR_UNROLL for (int p = 0; p < kPlanes; ++p) {
    gap[p] = exists ? own[p] - nearby(field + p * Index(sites), neighbour, sites) : Vec{};
    square += gap[p] * gap[p];
  }
  const Vec scale = 2.f / sqrt(square);
  FR_UNROLL for (int p = 0; p < kPlanes; ++p) total[p] += gap[p] * scale;
}

// A sign step, or Adam's if there are moments. `size` and `unbias` hold Adam's bias corrections.
struct Update {
  const float *mean, *square;
  float *new_mean, *new_square;
  double size, unbias, tau;

  FR_INLINE Vec operator()(Vec slope, Vec roughness, Index at, int n) const {
    const Vec g = finite_or_zero(slope) - float(tau) * roughness;
    if (!new_mean) return float(size) * sign(g);
    const Vec m = 0.9f * load(mean + at, n) + 0.1f * g, v = 0.999f * load(square + at, n) + 0.001f * g * g;
    store(new_mean + at, m, n);
    store(new_square + at, v, n);
    return float(size) * m / (sqrt(v) * float(unbias) + 1e-8f);
  }
};
