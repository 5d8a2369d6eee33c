// The weights' gradient of a convolution in winograd.h: the same steps, run backwards.
//
// For a block of tiles, the output's gradient is taken to the points, multiplied with the
// transformed inputs and summed over the tiles. Those sums are then taken back to nine taps.

// The transpose of a linear map from kIn vectors to kOut. Its matrix folds into constants.
template <int kIn, int kOut, class Map>
FR_INLINE void transposed(Map map, const Vec* y, Vec* x) {
  FR_UNROLL for (int i = 0; i < kIn; ++i) {
    Vec unit[kIn], column[kOut], total = splat(-0.f);
    FR_UNROLL for (int j = 0; j < kIn; ++j) unit[j] = splat(i == j);
    map(unit, column);
    FR_UNROLL for (int j = 0; j < kOut; ++j)
      if (column[j][0] != 0) total += column[j] * y[j];
    x[i] = total;
  }
}

// C (kLine x panel) from A (depth x kLine), transposed, and B (depth x panel), for rows from kFirst.
template <int kVectors, int kFirst = 0>
FR_INLINE void multiply_line(const float* a, const float* b, float* c, Index depth, bool accumulate) {
  constexpr int kWidth = kVectors * kLanes, kRows = kTileRows<kVectors> == 12 ? 8 : kFirst ? 5 : 6;
  Block<kRows, kVectors> block(c + kFirst * kWidth, accumulate);
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k) {
    if (kFirst + kRows == kLine) __builtin_prefetch(a + (depth + k) * kLine);  // The next pair's.
    if (kFirst && kFirst + kRows < kLine)
      FR_UNROLL for (int v = 0; v < kWidth; v += kLine) __builtin_prefetch(b + (depth + k) * kWidth + v);
    block.add(a + k * kLine + kFirst, 1, b + k * kWidth);
  }
  block.save(c + kFirst * kWidth);
  if constexpr (kFirst + kRows < kLine) multiply_line<kVectors, kFirst + kRows>(a, b, c, depth, accumulate);
}

// Adds to nine taps, `size` floats apart, from the filters' sums, `stride` floats apart.
template <class S>
FR_INLINE void add_taps(const float* sums, Index stride, float* taps, Index size) {
  const auto back = [](const Vec* u, Vec* w) FR_LAMBDA {
    transposed<3, S::kFilters>([](const Vec* t, Vec* f) FR_LAMBDA { S::weights(t[0], t[1], t[2], f); }, u, w);
  };
  for (Index at = 0; at < size; at += kLanes) {
    Vec u[S::kFilters], rows[S::kFilters][3], w[3];
    const float* from = sums + at;
    FR_UNROLL for (int i = 0; i < S::kFilters; ++i) {
      FR_UNROLL for (int j = 0; j < S::kFilters; ++j, from += stride) u[j] = load(from);
      back(u, rows[i]);
    }
    FR_UNROLL for (int s = 0; s < 3; ++s) {
      FR_UNROLL for (int i = 0; i < S::kFilters; ++i) u[i] = rows[i][s];
      back(u, w);
      FR_UNROLL for (int r = 0; r < 3; ++r) {
        float* const to = taps + (r * 3 + s) * size + at;
        store(to, load(to) + w[r]);
      }
    }
  }
}

// Adds a block's share to `totals`, which is [panel][line of input channels][tap][kLine][panel width].
template <class S, int kVectors>
void weight_gradient_task(const Conv c, const float* grad, Partition::Task task, float* totals) {
  constexpr Index kPairs = S::kPoints * S::kPoints, kPanel = kVectors * kLanes, kSums = kLine * kPanel + kLine;
  const Index lines = ceil_div(c.g.in_c, kLine), a_stride = (task.rows + 1) * kLine, b_stride = task.rows * kPanel + kLine;
  float* const a = scratch(kPairs * (lines * a_stride + b_stride + kSums));
  float *const b = a + kPairs * lines * a_stride, *const sums = b + kPairs * b_stride;
  Tile<S> tile(c, task.first_row);
  for (Index t = 0; t < task.rows; ++t, ++tile) {
    const auto place = [&](std::size_t k) FR_LAMBDA { return a + k / kLine * kPairs * a_stride + t * kLine + k % kLine; };
    read_tile<S>(c, tile, place, a_stride);
  }
  const auto spread = [](const Vec* y, Vec* m) FR_LAMBDA {
    transposed<S::kPoints, S::kOutputs>([](const Vec* p, Vec* o) FR_LAMBDA { S::outputs(p, o); }, y, m);
  };

  for (Index number = task.first_panel; number < task.end_panel; ++number) {
    const Index first = number * kPanel;
    tile = Tile<S>(c, task.first_row);
    for (Index t = 0; t < task.rows; ++t, ++tile) {
      const Patch patch{grad, tile.image, c.g.out_c, c.out_h, c.out_w, tile.row * S::kOutputs, tile.column * S::kOutputs};
      const auto place = [&](Index k) FR_LAMBDA { return b + t * kPanel + k - first; };
      transform_patch<S::kOutputs, S::kPoints>(patch, first, first + kPanel, spread, place, b_stride);
    }
    for (Index line = 0; line < lines; ++line) {
      for (int pair = 0; pair < kPairs; ++pair) {
        const int i = pair / S::kPoints, j = pair % S::kPoints;
        float* const to = sums + (S::filter(i) * S::kFilters + S::filter(j)) * kSums;
        multiply_line<kVectors>(a + (line * kPairs + pair) * a_stride, b + pair * b_stride, to, task.rows,
                                i > S::filter(i) || j > S::filter(j));
      }
      add_taps<S>(sums, kSums, totals + (number * lines + line) * 9 * kLine * kPanel, kLine * kPanel);
    }
  }
}

// Groups of threads divide the tiles, each with totals of its own. Large layers have few groups,
// whose threads divide the panels.
template <class S>
void winograd_weight_gradient(const Conv& c, const float* grad, float* out, int threads) {
  const Index panel = panel_width(c.g.out_c), panels = ceil_div(c.g.out_c, panel), depth = round_up(c.g.in_c, kLine);
  const Index tiles = Tile<S>::count(c), size = 9 * depth * panels * panel;
  const Index blocks = ceil_div(tiles, (c.g.in_c < 128 ? 48 : 96) / c.g.stride);
  const Index groups = std::clamp<Index>(std::min((1 << 21) / size, blocks), 1, threads);
  const Index shares = std::min(threads / groups, panels);
  const std::unique_ptr<float[]> totals(new float[groups * size]);
#pragma omp parallel for num_threads(threads)
  for (Index job = 0; job < groups * shares; ++job) {
    const Index group = job / shares, first = panels * (job % shares) / shares, end = panels * (job % shares + 1) / shares;
    float* const own = totals.get() + group * size;
    std::fill(own + size / panels * first, own + size / panels * end, 0.f);
    for (Index block = blocks * group / groups; block < blocks * (group + 1) / groups; ++block) {
      const Index row = tiles * block / blocks, rows = tiles * (block + 1) / blocks - row;
      with_vectors(panel, [&](auto vectors) FR_LAMBDA { weight_gradient_task<S, vectors>(c, grad, {row, rows, first, end}, own); });
    }
  }
#pragma omp parallel for num_threads(threads)
  for (Index number = 0; number < panels; ++number) {
    float* const sum = totals.get() + number * (size / panels);
    for (Index group = 1; group < groups; ++group)
      for (Index i = 0; i < size / panels; ++i) sum[i] += sum[group * size + i];
    for (Index line = 0; line < c.g.in_c; line += kLine)
      for (Index k = number * panel; k < std::min<Index>((number + 1) * panel, c.g.out_c); ++k)
        for (Index in = line; in < std::min<Index>(line + kLine, c.g.in_c); ++in)
          FR_UNROLL for (int tap = 0; tap < 9; ++tap)
            out[(k * c.g.in_c + in) * 9 + tap] = sum[(line * 9 + tap * kLine + in - line) * panel + k - number * panel];
  }
}
