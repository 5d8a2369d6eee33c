// Winograd's minimal filtering for three taps, along one axis (Lavin and Gray, 2016).
//
// A tile reads kInputs pixels, starting kStep further on than the tile before, makes kPoints
// products and gives kOutputs pixels. Each point's product uses one of kFilters transformed weights.

// Stride 1: F(4, 3), at the points 0, +-1, +-2 and infinity. 6 products instead of 12.
// The input gradient is the same on flipped taps.
struct Unstrided {
  static constexpr int kInputs = 6, kStep = 4, kPoints = 6, kOutputs = 4, kFilters = 6;

  static constexpr int filter(int point) { return point; }
  static int origin(int pad, bool transposed) { return transposed ? pad - 2 : -pad; }

  static FR_INLINE void weights(Vec a, Vec b, Vec c, Vec* u) {
    const Vec near = (a + c) * (-1.f / 6), far = a * (1.f / 24) + c * (1.f / 6);
    u[0] = a * (1.f / 4);
    u[1] = near - b * (1.f / 6);
    u[2] = near + b * (1.f / 6);
    u[3] = far + b * (1.f / 12);
    u[4] = far - b * (1.f / 12);
    u[5] = c;
  }

  static FR_INLINE void inputs(const Vec* d, Vec* v) {
    const Vec even1 = d[4] - 4 * d[2], odd1 = d[3] - 4 * d[1];
    const Vec even2 = d[4] - d[2], odd2 = d[3] - d[1];
    v[0] = 4 * (d[0] - d[2]) + even2;
    v[1] = even1 + odd1;
    v[2] = even1 - odd1;
    v[3] = even2 + 2 * odd2;
    v[4] = even2 - 2 * odd2;
    v[5] = (d[5] - d[3]) - 4 * odd2;
  }

  static FR_INLINE void outputs(const Vec* m, Vec* y) {
    const Vec even1 = m[1] + m[2], odd1 = m[1] - m[2], even2 = m[3] + m[4], odd2 = m[3] - m[4];
    y[0] = m[0] + even1 + even2;
    y[1] = odd1 + 2 * odd2;
    y[2] = even1 + 4 * even2;
    y[3] = odd1 + 8 * odd2 + m[5];
  }
};

// The same for images too small to fill those tiles: F(2, 3), at 0, +-1 and infinity. 4 instead of 6.
struct Small : Unstrided {
  static constexpr int kInputs = 4, kStep = 2, kPoints = 4, kOutputs = 2, kFilters = 4;

  static FR_INLINE void weights(Vec a, Vec b, Vec c, Vec* u) {
    u[0] = a;
    u[1] = (a + c + b) * 0.5f;
    u[2] = (a + c - b) * 0.5f;
    u[3] = c;
  }

  static FR_INLINE void inputs(const Vec* d, Vec* v) {
    v[0] = d[0] - d[2];
    v[1] = d[2] + d[1];
    v[2] = d[2] - d[1];
    v[3] = d[3] - d[1];
  }

  static FR_INLINE void outputs(const Vec* m, Vec* y) {
    y[0] = m[0] + m[1] + m[2];
    y[1] = m[1] - m[2] + m[3];
  }
};

// Stride 2 with padding 1: the outer taps meet only odd pixels, and make an F(4, 2) at the points
// 0, +-1, 2 and infinity. The middle tap meets the even ones directly. 9 products instead of 12.
template <bool kTransposed>
struct Strided {
  static constexpr int kInputs = kTransposed ? 5 : 9, kStep = kTransposed ? 4 : 8;
  static constexpr int kPoints = 9, kOutputs = kTransposed ? 8 : 4, kFilters = 6;

  static constexpr int filter(int point) { return point < 5 ? point : 5; }
  static int origin(int, bool) { return kTransposed ? 0 : -1; }

  static FR_INLINE void weights(Vec a, Vec b, Vec c, Vec* u) {
    u[0] = a * 0.5f;
    u[1] = (a + c) * -0.5f;
    u[2] = (c - a) * (1.f / 6);
    u[3] = (a + 2 * c) * (1.f / 6);
    u[4] = c;
    u[5] = b;
  }

  static FR_INLINE void inputs(const Vec* d, Vec* v) {
    constexpr int s = kTransposed ? 1 : 2;
    const Vec gap = d[3 * s] - d[s];
    v[0] = 2 * (d[0] - d[2 * s]) + gap;
    v[1] = gap - d[s] - d[2 * s];
    v[2] = gap + 3 * (d[s] - d[2 * s]);
    v[3] = gap;
    v[4] = d[4 * s] - d[2 * s] - 2 * gap;
    FR_UNROLL for (int i = 0; i < 4; ++i) v[5 + i] = d[i * s + s - 1];
  }

  static FR_INLINE void outputs(const Vec* m, Vec* y) {
    const Vec even = m[1] + m[2], odd = m[1] - m[2];
    const Vec outer[4] = {m[0] + even + m[3], odd + 2 * m[3], even + 4 * m[3], odd + 8 * m[3] + m[4]};
    FR_UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (kTransposed) {
        y[2 * i] = m[5 + i];
        y[2 * i + 1] = outer[i];
      } else {
        y[i] = outer[i] + m[5 + i];
      }
    }
  }
};
