// The input gradient of a layer with very few input channels, such as a network's first.
//
// Those channels would fill a fraction of a vector. So the product has a column for every tap of
// every channel instead, and each pixel's row is then added into the patch that it came from.

bool scatters(const Geometry& g) { return g.transposed && g.out_c <= 4; }

int scatter_columns(const Geometry& g) { return g.kernel_h * g.kernel_w * g.out_c; }

// Weights are [panel][depth][panel width].
Index scatter_size(const Geometry& g) { return round_up(g.in_c, kLine) * round_up(scatter_columns(g), kLanes); }

void pack_scatter(const Weights& weights, float* packed, int) {
  const Geometry& g = weights.g;
  const Index columns = scatter_columns(g), panel = panel_width(columns), depth = round_up(g.in_c, kLine);
  std::fill(packed, packed + scatter_size(g), 0.f);
  for (Index column = 0; column < columns; ++column)
    for (int in = 0; in < g.in_c; ++in)
      packed[(column / panel * depth + in) * panel + column % panel] =
          weights(0, in, column / g.out_c)[column % g.out_c];
}

void scatter_image(const Conv& c, Index image) {
  const Geometry& g = c.g;
  const int columns = scatter_columns(g), panel = panel_width(columns), run = g.kernel_w * g.out_c;
  const Index depth = round_up(g.in_c, kLine), pixels = Index(c.in_h) * c.in_w, padded = round_up(columns, kLanes);
  // Sums are gathered in a padded image, so that no tap needs a bounds check.
  const Index pitch = Index(c.out_w + 2 * g.pad_w) * g.out_c, area = (c.out_h + 2 * g.pad_h) * pitch;
  float* const a = scratch(kDirectRows * (depth + padded) + area);
  float *const products = a + kDirectRows * depth, *const sums = products + kDirectRows * padded;
  std::fill(sums, sums + area, 0.f);
  std::vector<std::pair<Index, Index>> routes;  // From a column of the product to its place in a patch.
  for (int column = 0; column < columns; ++column)
    routes.emplace_back(column / panel * panel * kDirectRows + column % panel, column / run * pitch + column % run);

  for (Index first = 0; first < pixels; first += kDirectRows) {
    const Index rows = std::min(kDirectRows, pixels - first), at = (image * pixels + first) * g.in_c;
    Index corners[kDirectRows];
    for (int t = 0; t < rows; ++t) {
      for (Index k = 0; k < depth; k += kLanes)
        store(a + a_row(t, depth) + a_column(k), load(c.x + at + t * g.in_c + k, g.in_c - k));
      const int pixel = first + t;
      corners[t] = (pixel / c.in_w * pitch + pixel % c.in_w * g.out_c) * g.stride;
    }
    Lookahead next;
    next.add(c.x, at + rows * g.in_c, std::min(at + 2 * rows * g.in_c, c.batch * pixels * g.in_c));
    next.pace(rows * depth * padded);
    for (int column = 0; column < columns; column += panel)
      multiply(a, c.packed + column * depth, products + column * kDirectRows, rows, depth, panel, next);
    for (const auto& [from, to] : routes)
      for (Index t = 0; t < rows; ++t) sums[corners[t] + to] += products[t * panel + from];
  }

  const Epilogue finish{c.addend, c.gate, c.out, c.relu};
  const Index width = Index(c.out_w) * g.out_c;
  for (int y = 0; y < c.out_h; ++y) {
    float* const row = sums + (y + g.pad_h) * pitch + g.pad_w * g.out_c;
    for (Index i = 0; c.bias && i < width; ++i) row[i] += c.bias[i % g.out_c];
    sweep(width, [&](Index i, Index n) FR_LAMBDA { finish(load(row + i, n), (image * c.out_h + y) * width + i, n); });
  }
}

void scatter(const Conv& c, int threads) {
#pragma omp parallel for num_threads(threads)
  for (Index image = 0; image < c.batch; ++image) scatter_image(c, image);
}
