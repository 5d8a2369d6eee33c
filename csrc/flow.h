// The flow warp: bilinear, with zeros outside the image. Every read is a gather from the clean image
// and every write is to the thread's own pixel, so there are no atomics and no grid is stored.

// The clean images. Row r of a flow warps image r % images.
struct Source {
  const float* x;
  Index images, channels, height, width;
  double unit_x, unit_y;  // The pixels in one unit of flow.

  FR_INLINE int sites() const { return int(height * width); }
  FR_INLINE const float* plane(Index row, int c) const { return x + ((row < images ? row : row % images) * channels + c) * sites(); }
};

// The two neighbouring positions that a pixel reads along one axis.
struct Span {
  Vec share;
  IVec low, high;
  decltype(Vec{} < 0.f) has_low, has_high, back, distant;

  FR_INLINE Span(Vec own, Vec shift, int length) {
    // Splitting the shift, and not the position, makes a zero flow exactly the identity.
    const float far = length + 1.f;
    const Vec whole = floor(abs(shift) < far ? shift : splat(far)), first = own + whole;
    share = abs(shift) < far ? shift - whole : shift * 0.f;
    back = whole < 0.f;
    distant = (whole < -1.f) | (whole > 0.f);
    has_low = (first >= 0.f) & (first < float(length));
    has_high = (first >= -1.f) & (first < length - 1.f);
    low = has_low ? to_int(first) : IVec{};
    high = has_high ? to_int(first) + 1 : IVec{};
  }
};

struct Cell {
  Span across, down;
  int width, at;
  const float *begin, *end;
  bool near;  // Whether every tap is next to its pixel. A CPU then loads runs, which beats gathering.

  struct Corners {
    Vec top_left, top_right, bottom_left, bottom_right;
  };

  FR_INLINE Cell(const Source& s, Pixels own, Vec flow_x, Vec flow_y)
      : across(own.column, flow_x * float(s.unit_x), int(s.width)),
        down(own.row, flow_y * float(s.unit_y), int(s.height)),
        width(int(s.width)),
        at(own.at),
        begin(s.x + width + 1),
        end(s.x + s.images * s.channels * s.sites() - width - kLanes),
        near(kLanes > 1 && !any(across.distant | down.distant)) {}

  FR_INLINE Corners taps(const float* plane) const {
    if (const float* const own = plane + at; near && own >= begin && own < end) {
      Vec left[3], right[3];
      FR_UNROLL for (int i = 0; i < 3; ++i) {
        const float* const line = own + (i - 1) * width;
        const Vec before = load(line - 1), middle = load(line), after = load(line + 1);
        left[i] = across.back ? before : middle;
        right[i] = across.back ? middle : after;
      }
      return {down.back ? left[0] : left[1], down.back ? right[0] : right[1], down.back ? left[1] : left[2],
              down.back ? right[1] : right[2]};
    }
    const IVec top = down.low * width, bottom = down.high * width;
    return {gather(plane, top + across.low), gather(plane, top + across.high), gather(plane, bottom + across.low),
            gather(plane, bottom + across.high)};
  }

  FR_INLINE Corners corners(const float* plane) const {
    const Corners c = taps(plane);
    return {(down.has_low & across.has_low) ? c.top_left : Vec{}, (down.has_low & across.has_high) ? c.top_right : Vec{},
            (down.has_high & across.has_low) ? c.bottom_left : Vec{},
            (down.has_high & across.has_high) ? c.bottom_right : Vec{}};
  }

  FR_INLINE Vec value(const float* plane) const {
    const Corners c = corners(plane);
    return lerp(lerp(c.top_left, c.top_right, across.share), lerp(c.bottom_left, c.bottom_right, across.share),
                down.share);
  }

  // The flow's gradient, from that of this row's warped image. Returns the latter's magnitude.
  FR_INLINE Vec pull(const Source& s, Index row, const float* grad, int at, int n, Vec* slope) const {
    Vec right{}, below{}, magnitude{};
    for (int channel = 0; channel < s.channels; ++channel) {
      const Vec g = load(grad + (row * s.channels + channel) * s.sites() + at, n);
      const Corners c = corners(s.plane(row, channel));
      right += g * lerp(c.top_right - c.top_left, c.bottom_right - c.bottom_left, down.share);
      below += g * lerp(c.bottom_left - c.top_left, c.bottom_right - c.top_right, across.share);
      magnitude += abs(g);
    }
    slope[0] = right * float(s.unit_x);
    slope[1] = below * float(s.unit_y);
    return magnitude;
  }
};

FR_INLINE Cell cell_at(const Source& s, const float* flow, Index row, int at, int n) {
  const float* const own = flow + 2 * row * s.sites() + at;
  return Cell(s, pixels_at(at, int(s.width)), load(own, n), load(own + s.sites(), n));
}

struct Warp {
  Source s;
  const float* flow;
  float* image;

  FR_INLINE void operator()(Index row, int at, int n) const {
    const Cell cell = cell_at(s, flow, row, at, n);
    for (int c = 0; c < s.channels; ++c)
      store(image + (row * s.channels + c) * s.sites() + at, cell.value(s.plane(row, c)), n);
  }
};

struct WarpGradient {
  Source s;
  const float *flow, *grad;
  float* out;

  FR_INLINE void operator()(Index row, int at, int n) const {
    Vec slope[2];
    cell_at(s, flow, row, at, n).pull(s, row, grad, at, n, slope);
    for (int p = 0; p < 2; ++p) store(out + (2 * row + p) * s.sites() + at, slope[p], n);
  }
};

// The flows that a pixel may have along axis p: within eps, and within the image's outer edge.
FR_INLINE Vec confine(const Source& s, Pixels own, int p, Vec flow, float eps) {
  const Vec position = p ? own.row : own.column;
  const float length = float(p ? s.height : s.width), step = 1 / float(p ? s.unit_y : s.unit_x);
  return clip(clip(flow, (-0.5f - position) * step, (length - 0.5f - position) * step), splat(-eps), splat(eps));
}

// What a step writes.
struct Stepped {
  float *flow, *image, *moved;

  FR_INLINE void operator()(const Source& s, Index row, int at, int n, Pixels own, const Vec* next, Vec magnitude) const {
    // Any number of threads may write here, since all write the same.
    if (any(finite_or_zero(magnitude) > 0.f)) moved[row] = 1;
    for (int p = 0; p < 2; ++p) store(flow + (2 * row + p) * s.sites() + at, next[p], n);
    const Cell cell(s, own, next[0], next[1]);
    for (int c = 0; c < s.channels; ++c)
      store(image + (row * s.channels + c) * s.sites() + at, box(cell.value(s.plane(row, c))), n);
  }
};

// A whole StAdv step: both gradients, the update, the projection and the next image.
struct FlowStep {
  Source s;
  const float *flow, *grad;
  Update update;
  double eps;
  Stepped finish;

  FR_INLINE void operator()(Index row, int at, int n) const {
    const int sites = s.sites(), width = int(s.width);
    const float* const field = flow + 2 * row * sites;
    const Pixels own = pixels_at(at, width);
    const Vec old[2] = {load(field + at, n), load(field + sites + at, n)};
    Vec slope[2], roughness[2] = {}, next[2];
    const Vec magnitude = Cell(s, own, old[0], old[1]).pull(s, row, grad, at, n, slope);
    if (update.tau != 0) {
      add_roughness<2>(field, sites, at - 1, own.column > 0.f, old, roughness);
      add_roughness<2>(field, sites, at + 1, own.column < width - 1.f, old, roughness);
      add_roughness<2>(field, sites, at - width, own.row > 0.f, old, roughness);
      add_roughness<2>(field, sites, at + width, own.row < s.height - 1.f, old, roughness);
    }
    FR_UNROLL for (int p = 0; p < 2; ++p) {
      const Vec move = update(slope[p], roughness[p], (2 * row + p) * sites + at, n);
      next[p] = confine(s, own, p, old[p] + move, float(eps));
    }
    finish(s, row, at, n, own, next, magnitude);
  }
};

// A step towards the best of the nine nearest corners of the bilinear pieces.
struct CornerStep {
  Source s;
  const float *flow, *grad;
  double size, eps;
  Stepped finish;

  FR_INLINE void operator()(Index row, int at, int n) const {
    const int sites = s.sites(), width = int(s.width);
    const Pixels own = pixels_at(at, width);
    Vec old[2], centre[2], corner[2][3], share[2][3], worth[3][3] = {}, magnitude{};
    FR_UNROLL for (int p = 0; p < 2; ++p) {
      const float unit = float(p ? s.unit_y : s.unit_x);
      const Vec most = max(-floor(-min(splat(float(eps * (p ? s.unit_y : s.unit_x))), splat(1e6f))) - 1.f, Vec{});
      old[p] = load(flow + (2 * row + p) * sites + at, n);
      const Vec position = p ? own.row : own.column, last = float(p ? s.height : s.width) - 1.f - position;
      centre[p] = clip(clip(floor(old[p] * unit + 0.5f), -most, most), -position, last);
      FR_UNROLL for (int k = 0; k < 3; ++k) {
        corner[p][k] = confine(s, own, p, (centre[p] + float(k - 1)) / unit, float(eps));
        share[p][k] = abs(corner[p][k] * unit - centre[p]);
      }
    }
    for (int c = 0; c < s.channels; ++c) {
      const Vec g = load(grad + (row * s.channels + c) * sites + at, n);
      magnitude += abs(g);
      FR_UNROLL for (int k = 0; k < 9; ++k) {
        const Vec i = own.row + centre[1] + float(k / 3 - 1), j = own.column + centre[0] + float(k % 3 - 1);
        const auto inside = (i >= 0.f) & (i < float(s.height)) & (j >= 0.f) & (j < float(width));
        const Vec value = gather(s.plane(row, c), inside ? to_int(i) * width + to_int(j) : IVec{});
        worth[k / 3][k % 3] += inside ? g * value : Vec{};
      }
    }
    Vec best = worth[1][1], next[2] = {corner[0][1], corner[1][1]};
    FR_UNROLL for (int k = 0; k < 9; ++k) {
      const int i = k / 3, j = k % 3;
      const Vec level = lerp(worth[1][1], worth[1][j], share[0][j]);
      const Vec value = lerp(level, lerp(worth[i][1], worth[i][j], share[0][j]), share[1][i]);
      next[0] = value > best ? corner[0][j] : next[0];
      next[1] = value > best ? corner[1][i] : next[1];
      best = max(best, value);
    }
    FR_UNROLL for (int p = 0; p < 2; ++p) next[p] = clip(next[p], old[p] - float(size), old[p] + float(size));
    finish(s, row, at, n, own, next, magnitude);
  }
};
