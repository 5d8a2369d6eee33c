// One trial of the Wasserstein projection. A row is one channel of an image, and its 25 planes are the
// mass that each pixel sends to the places of a 5 x 5 window.

// Projects each pixel's wishes, less `price` times their distances, onto the simplex of its mass.
struct Transport {
  const float *wish, *mass, *price;
  Index height, width;
  float *plan, *cost;  // `plan` may be null.

  FR_INLINE static float distance(int k) {
    const int square = (k / 5 - 2) * (k / 5 - 2) + (k % 5 - 2) * (k % 5 - 2);
    return square == 8 ? 2.8284271f : square == 5 ? 2.236068f : square == 4 ? 2.f : square == 2 ? 1.4142135f : square;
  }

  FR_INLINE void operator()(Index row, int at, int n) const {
    const Index sites = height * width, first = 25 * row * sites + at;
    const Pixels own = pixels_at(at, int(width));
    const Vec total = load(mass + row * sites + at, n), nowhere = splat(-1e30f);
    Vec value[25], top = nowhere;
    FR_UNROLL for (int k = 0; k < 25; ++k) {
      const Vec i = own.row + float(k / 5 - 2), j = own.column + float(k % 5 - 2);
      value[k] = load(wish + first + k * sites, n) - price[row] * distance(k);
      value[k] = ((i >= 0.f) & (i < float(height)) & (j >= 0.f) & (j < float(width))) ? value[k] : nowhere;
      top = max(top, value[k]);
    }
    FR_UNROLL for (int k = 0; k < 25; ++k) value[k] -= top;
    // Newton's method from below. The sum is convex and piecewise linear, so each step drops a place.
    Vec level = -total;
    for (int step = 0; step < 25; ++step) {
      Vec kept{}, count{};
      FR_UNROLL for (int k = 0; k < 25; ++k) {
        kept = value[k] >= level ? kept + value[k] : kept;
        count = value[k] >= level ? count + 1.f : count;
      }
      const Vec next = (kept - total) / count;
      if (!any(next > level)) break;
      level = max(level, next);
    }
    Vec spent{};
    FR_UNROLL for (int k = 0; k < 25; ++k) {
      const Vec sent = max(value[k] - level, Vec{});
      spent += sent * distance(k);
      if (plan) store(plan + first + k * sites, sent, n);
    }
    store(cost + row * sites + at, spent, n);
  }
};
