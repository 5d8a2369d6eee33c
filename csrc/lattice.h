// A ReColor step on the nodes of a 16 x 32 x 32 lattice in scaled CIELUV.

// For v in [0.008, 1.1]: Halley's method, from a guess that is within a quarter.
FR_INLINE Vec cube_root(Vec v) {
  Vec root = 0.14f + 0.88f * sqrt(v);
  FR_UNROLL for (int i = 0; i < 2; ++i) {
    const Vec cube = root * root * root;
    root *= (cube + 2.f * v) / (2.f * cube + v);
  }
  return root;
}

// To linear RGB, into its box, and back. sRGB's gamma would cancel.
FR_INLINE void into_gamut(Vec* c) {
  const Vec light = 100.f * c[0], scale = 1.f / (13.f * light + 1e-10f), third = (light + 16.f) * (1 / 116.f);
  const Vec u = (200.f * c[1] - 100.f) * scale + 0.1978f, v = (200.f * c[2] - 100.f) * scale + 0.4683f;
  const Vec Y = light <= 8.f ? light * (27 / 24389.f) : third * third * third, per = Y / (4.f * v + 1e-10f);
  const Vec X = clip(9.f * u * per, Vec{}, splat(1.1f));
  const Vec Z = clip((12.f - 3.f * u - 20.f * v) * per, Vec{}, splat(1.1f));
  const Vec r = box(3.2406f * X - 1.5372f * Y - 0.4986f * Z);
  const Vec g = box(-0.9689f * X + 1.8758f * Y + 0.0415f * Z);
  const Vec b = box(0.0557f * X - 0.2040f * Y + 1.0570f * Z);
  const Vec x = 0.4124f * r + 0.3576f * g + 0.1805f * b, y = 0.2126f * r + 0.7152f * g + 0.0722f * b;
  const Vec over = 1.f / (x + 15.f * y + 3.f * (0.0193f * r + 0.1192f * g + 0.9504f * b) + 1e-10f);
  const Vec L = y < 216 / 24389.f ? y * (24389 / 27.f) : 116.f * cube_root(y) - 16.f;
  c[0] = L * 0.01f;
  c[1] = L * 0.065f * (4.f * x * over - 0.1978f) + 0.5f;
  c[2] = L * 0.065f * (9.f * y * over - 0.4683f) + 0.5f;
}

// The smoothness gradient, the update and the projection, on each node's offset from the identity.
struct LatticeStep {
  const float *offsets, *slope;
  Update update;
  double eps;
  float* out;

  FR_INLINE void operator()(Index row, int at, int n) const {
    constexpr int kSites = 16 * 32 * 32;
    const float* const field = offsets + 3 * row * kSites;
    const IVec node = at + lane_numbers(), place[3] = {node >> 10, (node >> 5) & 31, node & 31};
    Vec old[3], roughness[3] = {}, identity[3], colour[3];
    FR_UNROLL for (int p = 0; p < 3; ++p) old[p] = load(field + p * kSites + at, n);
    FR_UNROLL for (int p = 0; p < 3; ++p) {
      const int stride = 1 << 5 * (2 - p), last = p ? 31 : 15;
      identity[p] = to_float(place[p]) / float(last);
      if (update.tau == 0) continue;
      add_roughness<3>(field, kSites, at - stride, place[p] > 0, old, roughness);
      add_roughness<3>(field, kSites, at + stride, place[p] < last, old, roughness);
    }
    FR_UNROLL for (int p = 0; p < 3; ++p) {
      const Index own = (3 * row + p) * kSites + at;
      colour[p] = box(identity[p] + (old[p] + update(load(slope + own, n), roughness[p], own, n)));
    }
    into_gamut(colour);
    FR_UNROLL for (int p = 0; p < 3; ++p) {
      const Vec offset = clip(colour[p] - identity[p], splat(-float(eps)), splat(float(eps)));
      store(out + (3 * row + p) * kSites + at, offset, n);
    }
  }
};
