// Any convolution, as a product of gathered patches and weights.
//
// The input gradient of a strided convolution is computed phase by phase: the output pixels whose
// coordinates are equal modulo the stride all use the same few taps.

// One axis of a phase. Its i-th output is pixel offset + i * out_step. That pixel's t-th tap is
// weight first_tap + t * out_step, and reads input origin + i * in_step + t * tap_step.
struct Axis {
  int offset, out_step, first_tap, taps, origin, in_step, tap_step;

  Axis(const Geometry& g, int kernel, int pad, int phase) : offset(phase) {
    out_step = g.transposed ? g.stride : 1;
    first_tap = (phase + pad) % out_step;
    taps = ceil_div(kernel - first_tap, out_step);
    origin = g.transposed ? (phase + pad) / g.stride : -pad;
    in_step = g.transposed ? 1 : g.stride;
    tap_step = g.transposed ? -1 : 1;
  }

  int outputs(int size) const { return ceil_div(size - offset, out_step); }
};

// A phase's weights are [panel][depth][panel width], starting at `weights`.
struct Phase {
  Axis y, x;
  Index depth, weights;
};

std::vector<Phase> phases(const Geometry& g) {
  const int count = g.transposed ? g.stride : 1;
  std::vector<Phase> all;
  Index weights = 0;
  for (int i = 0; i < count * count; ++i) {
    const Axis y(g, g.kernel_h, g.pad_h, i / count), x(g, g.kernel_w, g.pad_w, i % count);
    const Index depth = round_up(Index(y.taps) * x.taps * g.in_c, kLine);
    all.push_back({y, x, depth, weights});
    weights += depth * round_up(g.out_c, kLanes);
  }
  return all;
}

Index direct_size(const Geometry& g) {
  const Phase last = phases(g).back();
  return last.weights + last.depth * round_up(g.out_c, kLanes);
}

void pack_direct(const Weights& weights, float* packed, int threads) {
  const Geometry& g = weights.g;
  const int panel = panel_width(g.out_c);
  for (const Phase& p : phases(g)) {
#pragma omp parallel for num_threads(threads)
    for (int first = 0; first < g.out_c; first += panel) {
      float* const to = packed + p.weights + first * p.depth;
      std::fill(to + Index(p.y.taps) * p.x.taps * g.in_c * panel, to + p.depth * panel, 0.f);
      for (int v = 0; v < panel; v += kLanes) {
        int in = 0;
        if (g.kernel_h * g.kernel_w == 1 && !g.transposed && first + v + kLanes <= g.out_c)
          for (Vec columns[4]; in + 4 <= g.in_c; in += 4) {
            load_columns(weights.values + Index(first + v) * g.in_c + in, g.in_c, columns);
            FR_UNROLL for (int i = 0; i < 4; ++i)
              store(to + Index(in + i) * panel + v, columns[i] * weight_scale(weights, first + v, in, kLanes));
          }
        for (; in < g.in_c; ++in)
          for (int r = 0; r < p.y.taps; ++r)
            for (int s = 0; s < p.x.taps; ++s) {
              const int tap = (p.y.first_tap + r * p.y.out_step) * g.kernel_w + p.x.first_tap + s * p.x.out_step;
              store(to + (Index(r * p.x.taps + s) * g.in_c + in) * panel + v, read_tap(weights, first + v, in, tap));
            }
      }
    }
  }
}

// Writes the patch under output (i, j) of a phase as one row of A.
FR_INLINE void gather_patch(const Conv& c, const Phase& p, Index image, int i, int j, float* row) {
  const int channels = c.g.in_c;
  Index k = 0;
  for (int r = 0; r < p.y.taps; ++r)
    for (int s = 0; s < p.x.taps; ++s, k += channels) {
      const int y = p.y.origin + i * p.y.in_step + r * p.y.tap_step;
      const int x = p.x.origin + j * p.x.in_step + s * p.x.tap_step;
      const bool inside = y >= 0 && y < c.in_h && x >= 0 && x < c.in_w;
      const Index from = ((image * c.in_h + y) * c.in_w + x) * channels;
      if (channels % kLanes == 0) {
        for (int n = 0; n < channels; n += kLanes) store(row + a_column(k + n), inside ? load(c.x + from + n) : Vec{});
      } else {
        for (int n = 0; n < channels; ++n) row[a_column(k + n)] = inside ? c.x[from + n] : 0;
      }
    }
  for (; k < p.depth; ++k) row[a_column(k)] = 0;
}

// The same for channels that do not fill vectors, if the patch is clear of the edges. Each row of
// its taps is then one run of floats. `line` has room for the patch and for one more vector.
FR_INLINE bool gather_runs(const Conv& c, const Phase& p, Index image, int i, int j, float* row, float* line) {
  const int y = p.y.origin + i * p.y.in_step, x = p.x.origin + j * p.x.in_step;
  if (c.g.transposed || y < 0 || x < 0 || y + p.y.taps > c.in_h || x + p.x.taps > c.in_w) return false;
  const Index run = p.x.taps * c.g.in_c, pitch = Index(c.in_w) * c.g.in_c;
  const Index corner = (image * c.in_h + y) * pitch + x * c.g.in_c;
  if (corner + (p.y.taps - 1) * pitch + run + kLanes > Index(c.batch) * c.in_h * pitch) return false;
  for (int r = 0; r < p.y.taps; ++r)
    for (Index n = 0; n < run; n += kLanes) store(line + r * run + n, load(c.x + corner + r * pitch + n));
  for (Index k = 0; k < p.depth; k += kLanes)
    store(row + a_column(k), lane_numbers() < int(p.y.taps * run - k) ? load(line + k) : Vec{});
  return true;
}

constexpr Index kDirectRows = 96;

void direct_task(const Conv c, const Phase& p, Partition::Task task) {
  const int panel = panel_width(c.g.out_c), height = p.y.outputs(c.out_h), width = p.x.outputs(c.out_w);
  float *const a = scratch(kDirectRows * (p.depth + panel) + p.depth + kLanes);
  float *const products = a + kDirectRows * p.depth, *const spare = products + kDirectRows * panel;
  Index pixels[kDirectRows], image = task.first_row / (height * width);
  int i = task.first_row / width % height, j = task.first_row % width;
  for (Index t = 0; t < task.rows; ++t) {
    float* const row = a + a_row(t, p.depth);
    if (c.g.in_c % kLanes == 0 || !gather_runs(c, p, image, i, j, row, spare)) gather_patch(c, p, image, i, j, row);
    pixels[t] = (image * c.out_h + p.y.offset + i * p.y.out_step) * c.out_w + p.x.offset + j * p.x.out_step;
    if (++j == width) j = 0, ++i;
    if (i == height) i = 0, ++image;
  }

  // While multiplying, fetch this task's outputs and the next task's inputs.
  const auto line = [&](Index row) {
    const Index y = std::clamp<Index>(row / width % height * p.y.in_step, 0, c.in_h);
    return std::min(row / (height * width) * c.in_h + y, Index(c.batch) * c.in_h) * c.in_w * c.g.in_c;
  };
  Lookahead images;
  if (p.depth) images.add(c.x, line(task.first_row + task.rows), line(task.first_row + 2 * task.rows));
  for (const float* tensor : {c.to.addend, c.to.gate, (const float*)c.to.out})
    if (p.x.out_step == 1) images.add(tensor, pixels[0] * c.g.out_c, (pixels[task.rows - 1] + 1) * c.g.out_c);
  images.pace(task.rows * p.depth * c.g.out_c);

  for (Index first = task.first_panel * panel; first < task.end_panel * panel; first += panel) {
    multiply(a, c.packed + p.weights + first * p.depth, products, task.rows, p.depth, panel, false, images);
    for (Index t = 0; t < task.rows; ++t)
      sweep(std::min<Index>(panel, c.g.out_c - first), [&](Index v, Index n) FR_LAMBDA {
        const Vec bias = c.bias ? load(c.bias + first + v, n) : Vec{};
        finish(c.to, load(products + t * panel + v) + bias, pixels[t] * c.g.out_c + first + v, n);
      });
  }
}

void direct(const Conv& c, int threads) {
  for (const Phase& p : phases(c.g)) {
    const Index rows = Index(c.batch) * p.y.outputs(c.out_h) * p.x.outputs(c.out_w);
    const Partition split(rows, ceil_div(c.g.out_c, panel_width(c.g.out_c)), kDirectRows, threads);
#pragma omp parallel for num_threads(threads)
    for (Index task = 0; task < split.tasks(); ++task) direct_task(c, p, split[task]);
  }
}
