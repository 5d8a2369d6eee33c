// 3 x 3, stride-1 convolution by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016): 36 products
// for a tile of 16 outputs instead of 144. The interpolation points are 0, +-1, +-2 and infinity.
// The input gradient is the same routine on flipped weights.

constexpr int kTile = 4, kSpan = 6, kPoints = kSpan * kSpan;

FR_INLINE void transform_weights(const Vec* g, int stride, Vec* u) {
  const Vec a = g[0], b = g[stride], c = g[2 * stride];
  const Vec near = (a + c) * (-1.f / 6), far = a * (1.f / 24) + c * (1.f / 6);
  u[0] = a * (1.f / 4);
  u[1] = near - b * (1.f / 6);
  u[2] = near + b * (1.f / 6);
  u[3] = far + b * (1.f / 12);
  u[4] = far - b * (1.f / 12);
  u[5] = c;
}

FR_INLINE void transform_inputs(const Vec* d, Vec* v) {
  const Vec even1 = d[4] - 4 * d[2], odd1 = d[3] - 4 * d[1], even2 = d[4] - d[2], odd2 = d[3] - d[1];
  v[0] = 4 * (d[0] - d[2]) + even2;
  v[1] = even1 + odd1;
  v[2] = even1 - odd1;
  v[3] = even2 + 2 * odd2;
  v[4] = even2 - 2 * odd2;
  v[5] = (d[5] - d[3]) - 4 * odd2;
}

FR_INLINE void transform_outputs(const Vec* m, Vec* y) {
  const Vec even1 = m[1] + m[2], odd1 = m[1] - m[2], even2 = m[3] + m[4], odd2 = m[3] - m[4];
  y[0] = m[0] + even1 + even2;
  y[1] = odd1 + 2 * odd2;
  y[2] = even1 + 4 * even2;
  y[3] = odd1 + 8 * odd2 + m[5];
}

// Weights are [panel][point][depth][panel width].
Index winograd_size(const Geometry& g) { return kPoints * round_up(g.in_c, kLine) * round_up(g.out_c, kLanes); }

void pack_winograd(const Weights& weights, float* packed, int threads) {
  const Geometry& g = weights.g;
  const Index panel = panel_width(g.out_c), depth = round_up(g.in_c, kLine);
#pragma omp parallel for num_threads(threads) collapse(2)
  for (int first = 0; first < g.out_c; first += panel)
    for (int in = 0; in < depth; ++in)
      for (int v = 0; v < panel; v += kLanes) {
        Vec taps[9], columns[3][kSpan], u[kSpan];
        for (int tap = 0; tap < 9; ++tap) taps[tap] = weights(first + v, in, g.transposed ? 8 - tap : tap);
        for (int s = 0; s < 3; ++s) transform_weights(taps + s, 3, columns[s]);
        for (int i = 0; i < kSpan; ++i) {
          transform_weights(&columns[0][i], kSpan, u);
          for (int j = 0; j < kSpan; ++j)
            store(packed + first * kPoints * depth + ((i * kSpan + j) * depth + in) * panel + v, u[j]);
        }
      }
}

struct Tile {
  Index image;
  int y, x;  // Of its first output pixel.

  Tile(const Conv& c, Index number) {
    const Index high = ceil_div(c.out_h, kTile), wide = ceil_div(c.out_w, kTile);
    image = number / (high * wide), y = number / wide % high * kTile, x = number % wide * kTile;
  }
};

// Writes a tile's transformed inputs as one row of each point's A, `stride` floats apart.
FR_INLINE void read_tile(const Conv& c, Tile t, float* row, Index stride) {
  const int top = t.y - (c.g.transposed ? 2 - c.g.pad_h : c.g.pad_h);
  const int left = t.x - (c.g.transposed ? 2 - c.g.pad_w : c.g.pad_w);
  const Index channels = c.g.in_c, pitch = c.in_w * channels;
  const Index corner = (t.image * c.in_h + top) * pitch + left * channels;
  const auto transform = [&](Index k, Index n) FR_LAMBDA {
    Vec d[kSpan], columns[kSpan][kSpan], v[kSpan];
    for (int j = 0; j < kSpan; ++j) {
      const bool inside = unsigned(left + j) < unsigned(c.in_w);
      FR_UNROLL for (int i = 0; i < kSpan; ++i)
        d[i] = inside && unsigned(top + i) < unsigned(c.in_h) ? load(c.x + corner + i * pitch + j * channels + k, n) : Vec{};
      transform_inputs(d, columns[j]);
    }
    float* to = row + a_column(k);
    for (int i = 0; i < kSpan; ++i) {
      FR_UNROLL for (int j = 0; j < kSpan; ++j) d[j] = columns[j][i];
      transform_inputs(d, v);
      FR_UNROLL for (int j = 0; j < kSpan; ++j, to += stride) store(to, v[j]);
    }
  };
  sweep(channels, transform);
  for (Index k = round_up(channels, kLanes); k % kLine; k += kLanes)
    for (int point = 0; point < kPoints; ++point) store(row + a_column(k) + point * stride, Vec{});
}

// Turns one row of each point's C into a tile's outputs, for `count` channels from `first`.
FR_INLINE void write_tile(const Conv& c, Tile t, const float* row, Index stride, Index first, Index count) {
  const Epilogue finish{c.addend, c.gate, c.out, c.relu};
  const Index channels = c.g.out_c, pitch = c.out_w * channels;
  const Index corner = (t.image * c.out_h + t.y) * pitch + t.x * channels + first;
  const int high = std::min(kTile, c.out_h - t.y), wide = std::min(kTile, c.out_w - t.x);
  sweep(count, [&](Index k, Index n) FR_LAMBDA {
    const Vec bias = c.bias ? load(c.bias + first + k, n) : Vec{};
    Vec m[kSpan], columns[kSpan][kTile], y[kTile];
    for (int j = 0; j < kSpan; ++j) {
      FR_UNROLL for (int i = 0; i < kSpan; ++i) m[i] = load(row + (i * kSpan + j) * stride + k);
      transform_outputs(m, columns[j]);
    }
    for (int i = 0; i < high; ++i) {
      FR_UNROLL for (int j = 0; j < kSpan; ++j) m[j] = columns[j][i];
      transform_outputs(m, y);
      FR_UNROLL for (int j = 0; j < kTile; ++j)
        if (j < wide) finish(y[j] + bias, corner + i * pitch + j * channels + k, n);
    }
  });
}

void winograd_task(const Conv& c, Partition::Task task) {
  const Index panel = panel_width(c.g.out_c), depth = round_up(c.g.in_c, kLine);
  // The extra line keeps the 36 matrices out of each other's cache sets.
  const Index capacity = round_up(task.rows, kGroup);
  const Index a_stride = capacity * depth + kLine, c_stride = capacity * panel + kLine;
  float *const a = scratch(kPoints * (a_stride + c_stride)), *const products = a + kPoints * a_stride;
  for (Index t = 0; t < task.rows; ++t) read_tile(c, Tile(c, task.first_row + t), a + a_row(t, depth), a_stride);

  // While multiplying, fetch this task's outputs and the next task's inputs.
  const auto line = [&](Index tile, int offset, int height, Index pitch) {
    const Tile t(c, tile);
    return std::min(t.image * height + std::min(t.y + offset, height), Index(c.batch) * height) * pitch;
  };
  const Index end = task.first_row + task.rows, in_pitch = Index(c.in_w) * c.g.in_c, out_pitch = Index(c.out_w) * c.g.out_c;
  Lookahead images;
  images.add(c.x, line(end, 0, c.in_h, in_pitch), line(end + task.rows - 1, kSpan - 1, c.in_h, in_pitch));
  for (const float* tensor : {c.addend, c.gate, (const float*)c.out})
    images.add(tensor, line(task.first_row, 0, c.out_h, out_pitch), line(end - 1, kTile, c.out_h, out_pitch));
  images.pace(kPoints * task.rows * depth * c.g.out_c);

  for (Index first = task.first_panel * panel; first < task.end_panel * panel; first += panel) {
    for (int point = 0; point < kPoints; ++point)
      multiply(a + point * a_stride, c.packed + (first * kPoints + point * panel) * depth,
               products + point * c_stride, task.rows, depth, panel, images);
    for (Index t = 0; t < task.rows; ++t)
      write_tile(c, Tile(c, task.first_row + t), products + t * panel, c_stride, first,
                 std::min(panel, c.g.out_c - first));
  }
}

void winograd(const Conv& c, int threads) {
  const Index tiles = c.batch * ceil_div(c.out_h, kTile) * ceil_div(c.out_w, kTile);
  // Small blocks stay in the second-level cache. Large weights cannot, so they get more tiles per read.
  const Index limit = Index(c.g.in_c) * c.g.out_c <= 128 * 128 ? 36 : 96;
  const Partition split(tiles, ceil_div(c.g.out_c, panel_width(c.g.out_c)), limit, threads);
#pragma omp parallel for num_threads(threads)
  for (Index task = 0; task < split.tasks(); ++task) winograd_task(c, split[task]);
}
