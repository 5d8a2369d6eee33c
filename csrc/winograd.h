// 3 x 3 convolution by a scheme S from schemes.h, applied along both axes. For a block of tiles it
// transforms the inputs, makes one matrix product per pair of points, and transforms the products.

// Weights are [panel][filter][filter][depth][panel width].
Index winograd_size(const Geometry& g) {
  return kFilters * kFilters * round_up(g.in_c, kLine) * round_up(g.out_c, kLanes);
}

template <class S>
void pack_winograd(const Weights& weights, float* packed, int threads) {
  const Geometry& g = weights.g;
  const Index panel = panel_width(g.out_c), depth = round_up(g.in_c, kLine);
#pragma omp parallel for num_threads(threads) collapse(2)
  for (int first = 0; first < g.out_c; first += panel)
    for (int in = 0; in < depth; ++in)
      for (int v = 0; v < panel; v += kLanes) {
        Vec taps[9], columns[3][kFilters], u[kFilters];
        for (int tap = 0; tap < 9; ++tap) taps[tap] = weights(first + v, in, g.transposed ? 8 - tap : tap);
        for (int s = 0; s < 3; ++s) S::weights(taps[s], taps[3 + s], taps[6 + s], columns[s]);
        float* to = packed + first * kFilters * kFilters * depth + in * panel + v;
        for (int i = 0; i < kFilters; ++i) {
          S::weights(columns[0][i], columns[1][i], columns[2][i], u);
          for (int j = 0; j < kFilters; ++j, to += depth * panel) store(to, u[j]);
        }
      }
}

struct Tile {
  Index image;
  int row, column;
};

template <class S>
FR_INLINE Tile tile_at(const Conv& c, Index number) {
  const Index high = ceil_div(c.out_h, S::kOutputs), wide = ceil_div(c.out_w, S::kOutputs);
  return {number / (high * wide), int(number / wide % high), int(number % wide)};
}

// Writes a tile's transformed inputs as one row of each point's A, `stride` floats apart.
template <class S>
FR_INLINE void read_tile(const Conv& c, Tile t, float* row, Index stride) {
  const int top = t.row * S::kStep + S::origin(c.g.pad_h, c.g.transposed);
  const int left = t.column * S::kStep + S::origin(c.g.pad_w, c.g.transposed);
  const Index channels = c.g.in_c, pitch = c.in_w * channels;
  const Index corner = (t.image * c.in_h + top) * pitch + left * channels;
  sweep(channels, [&](Index k, Index n) FR_LAMBDA {
    Vec d[S::kInputs], columns[S::kInputs][S::kPoints], v[S::kPoints];
    for (int j = 0; j < S::kInputs; ++j) {
      FR_UNROLL for (int i = 0; i < S::kInputs; ++i) {
        const bool inside = unsigned(left + j) < unsigned(c.in_w) && unsigned(top + i) < unsigned(c.in_h);
        d[i] = inside ? load(c.x + corner + i * pitch + j * channels + k, n) : Vec{};
      }
      S::inputs(d, columns[j]);
    }
    float* to = row + a_column(k);
    for (int i = 0; i < S::kPoints; ++i) {
      FR_UNROLL for (int j = 0; j < S::kInputs; ++j) d[j] = columns[j][i];
      S::inputs(d, v);
      FR_UNROLL for (int j = 0; j < S::kPoints; ++j, to += stride) store(to, v[j]);
    }
  });
  for (Index k = round_up(channels, kLanes); k % kLine; k += kLanes)
    for (int point = 0; point < S::kPoints * S::kPoints; ++point) store(row + a_column(k) + point * stride, Vec{});
}

// Turns one row of each point's C into a tile's outputs, for `count` channels from `first`.
template <class S>
FR_INLINE void write_tile(const Conv& c, Tile t, const float* row, Index stride, Index first, Index count) {
  const Epilogue finish{c.addend, c.gate, c.out, c.relu};
  const int top = t.row * S::kOutputs, left = t.column * S::kOutputs;
  const Index channels = c.g.out_c, pitch = c.out_w * channels;
  const Index corner = (t.image * c.out_h + top) * pitch + left * channels + first;
  const int high = std::min(S::kOutputs, c.out_h - top), wide = std::min(S::kOutputs, c.out_w - left);
  sweep(count, [&](Index k, Index n) FR_LAMBDA {
    const Vec bias = c.bias ? load(c.bias + first + k, n) : Vec{};
    Vec m[S::kPoints], columns[S::kPoints][S::kOutputs], y[S::kOutputs];
    for (int j = 0; j < S::kPoints; ++j) {
      FR_UNROLL for (int i = 0; i < S::kPoints; ++i) m[i] = load(row + (i * S::kPoints + j) * stride + k);
      S::outputs(m, columns[j]);
    }
    for (int i = 0; i < high; ++i) {
      FR_UNROLL for (int j = 0; j < S::kPoints; ++j) m[j] = columns[j][i];
      S::outputs(m, y);
      FR_UNROLL for (int j = 0; j < S::kOutputs; ++j)
        if (j < wide) finish(y[j] + bias, corner + i * pitch + j * channels + k, n);
    }
  });
}

// The image rows that a task is about to write, and those that the next task will read.
template <class S>
FR_INLINE Lookahead winograd_lookahead(const Conv& c, Partition::Task task) {
  const auto line = [&](Index tile, int step, int offset, int height) FR_LAMBDA {
    const Tile t = tile_at<S>(c, tile);
    return std::min(t.image * height + std::min(t.row * step + offset, height), Index(c.batch) * height);
  };
  const Index end = task.first_row + task.rows;
  const Index in_pitch = Index(c.in_w) * c.g.in_c, out_pitch = Index(c.out_w) * c.g.out_c;
  Lookahead images;
  images.add(c.x, line(end, S::kStep, 0, c.in_h) * in_pitch,
             line(end + task.rows - 1, S::kStep, S::kStep + 1, c.in_h) * in_pitch);
  for (const float* tensor : {c.addend, c.gate, (const float*)c.out})
    images.add(tensor, line(task.first_row, S::kOutputs, 0, c.out_h) * out_pitch,
               line(end - 1, S::kOutputs, S::kOutputs, c.out_h) * out_pitch);
  images.pace(S::kPoints * S::kPoints * task.rows * c.g.in_c * c.g.out_c);
  return images;
}

template <class S>
void winograd_task(const Conv& c, Partition::Task task) {
  constexpr int kPairs = S::kPoints * S::kPoints;
  const Index panel = panel_width(c.g.out_c), depth = round_up(c.g.in_c, kLine);
  // The extra line keeps the matrices out of each other's cache sets.
  const Index capacity = round_up(task.rows, kGroup);
  const Index a_stride = capacity * depth + kLine, c_stride = capacity * panel + kLine;
  float *const a = scratch(kPairs * (a_stride + c_stride)), *const products = a + kPairs * a_stride;
  for (Index t = 0; t < task.rows; ++t)
    read_tile<S>(c, tile_at<S>(c, task.first_row + t), a + a_row(t, depth), a_stride);

  Lookahead images = winograd_lookahead<S>(c, task);
  for (Index first = task.first_panel * panel; first < task.end_panel * panel; first += panel) {
    for (int pair = 0; pair < kPairs; ++pair) {
      const Index filter = S::filter(pair / S::kPoints) * kFilters + S::filter(pair % S::kPoints);
      multiply(a + pair * a_stride, c.packed + (first * kFilters * kFilters + filter * panel) * depth,
               products + pair * c_stride, task.rows, depth, panel, images);
    }
    for (Index t = 0; t < task.rows; ++t)
      write_tile<S>(c, tile_at<S>(c, task.first_row + t), products + t * panel, c_stride, first,
                    std::min(panel, c.g.out_c - first));
  }
}

template <class S>
void winograd(const Conv& c, int threads) {
  const Index tiles = c.batch * ceil_div(c.out_h, S::kOutputs) * ceil_div(c.out_w, S::kOutputs);
  // Small blocks stay in the second-level cache. Large weights cannot, and need more tiles per read.
  const Index limit = (Index(c.g.in_c) * c.g.out_c <= 128 * 128 ? 36 : 96) / (c.g.stride == 1 ? 1 : 3);
  const Partition split(tiles, ceil_div(c.g.out_c, panel_width(c.g.out_c)), limit, threads);
#pragma omp parallel for num_threads(threads)
  for (Index task = 0; task < split.tasks(); ++task) winograd_task<S>(c, split[task]);
}
