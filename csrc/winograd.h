// 3 x 3 convolution by a scheme S from schemes.h, applied along both axes. For a block of tiles it
// transforms the inputs, makes one matrix product per pair of points, and transforms the products.
//
// Transformed weights are four times as large. A small layer packs them once. A large one, whose
// own would not stay in cache, transforms a slab at a time, just before it multiplies.

bool packs_weights(const Geometry& g) { return Index(g.in_c) * g.out_c < 128 * 256; }

// Packed weights are [panel][filter][filter][depth][panel width].
template <class S>
Index winograd_size(const Geometry& g) {
  return packs_weights(g) * S::kFilters * S::kFilters * round_up(g.in_c, kLine) * round_up(g.out_c, kLanes);
}

// Writes the rows of a panel for `count` input channels, in matrices `stride` floats apart.
template <class S>
__attribute__((noinline)) void transform_weights(const Weights w, int first_out, int first_in, int count, float* to,
                                                 Index stride) {
  const int panel = panel_width(w.g.out_c);
  for (int in = first_in; in < first_in + count; ++in)
    for (int out = first_out; out < first_out + panel; out += kLanes, to += kLanes) {
      Vec taps[9], columns[3][S::kFilters], u[S::kFilters];
      read_taps(w, out, in, taps);
      if (w.g.transposed) FR_UNROLL for (int tap = 0; tap < 4; ++tap) std::swap(taps[tap], taps[8 - tap]);
      FR_UNROLL for (int s = 0; s < 3; ++s) S::weights(taps[s], taps[3 + s], taps[6 + s], columns[s]);
      float* matrix = to;
      FR_UNROLL for (int i = 0; i < S::kFilters; ++i) {
        S::weights(columns[0][i], columns[1][i], columns[2][i], u);
        FR_UNROLL for (int j = 0; j < S::kFilters; ++j, matrix += stride) store(matrix, u[j]);
      }
    }
}

template <class S>
void pack_winograd(const Weights& weights, float* packed, int threads) {
  const Index panel = panel_width(weights.g.out_c), depth = round_up(weights.g.in_c, kLine);
#pragma omp parallel for num_threads(threads)
  for (int first = 0; first < weights.g.out_c; first += panel)
    transform_weights<S>(weights, first, 0, depth, packed + first * S::kFilters * S::kFilters * depth, depth * panel);
}

// Requests part `part` of `parts` of the weights that `transform_weights` is about to read.
FR_INLINE void prefetch_weights(const Weights& w, int first_out, int outs, int first_in, int ins, int part, int parts) {
  const auto [in_stride, out_stride] = weight_strides(w.g);
  const int rows = w.g.transposed ? ins : outs, run = 9 * (w.g.transposed ? outs : ins);
  const Index corner = first_out * out_stride + first_in * in_stride, pitch = std::max(in_stride, out_stride);
  for (int row = rows * part / parts; row < rows * (part + 1) / parts; ++row)
    for (int i = 0; i < run + kLine; i += kLine) __builtin_prefetch(w.values + corner + row * pitch + i, 0, 2);
}

// Counts through the tiles of a batch.
template <class S>
struct Tile {
  int high, wide;
  Index image;
  int row, column;

  FR_INLINE Tile(const Sides& c, Index number)
      : high(ceil_div(c.out_h, S::kOutputs)), wide(ceil_div(c.out_w, S::kOutputs)), image(number / (high * wide)),
        row(number / wide % high), column(number % wide) {}

  static Index count(const Sides& c) { return c.batch * ceil_div(c.out_h, S::kOutputs) * ceil_div(c.out_w, S::kOutputs); }

  FR_INLINE void operator++() {
    if (++column == wide) column = 0, ++row;
    if (row == high) row = 0, ++image;
  }
};

// A square of pixels in an NHWC tensor. Those outside the image are zero.
struct Patch {
  const float* x;
  Index image, channels;
  int height, width, top, left;
};

// Applies `transform`, from kIn values to kOut, along both axes of channels `first` to `end` of a
// patch. The results for channel k start at `place(k)`, `stride` floats apart.
template <int kIn, int kOut, class Transform, class Place>
FR_INLINE void transform_patch(Patch p, Index first, Index end, Transform transform, Place place, Index stride) {
  const Index pitch = p.width * p.channels, corner = (p.image * p.height + p.top) * pitch + p.left * p.channels;
  const auto run = [&](Index k, Index n, bool whole) FR_LAMBDA {
    Vec d[kIn], columns[kIn][kOut], v[kOut];
    _Pragma("GCC unroll 1") for (int j = 0; j < kIn; ++j) {
      const bool across = unsigned(p.left + j) < unsigned(p.width);
      FR_UNROLL for (int i = 0; i < kIn; ++i) {
        const bool inside = whole || (across && unsigned(p.top + i) < unsigned(p.height));
        d[i] = inside ? load(p.x + corner + j * p.channels + k + i * pitch, n) : Vec{};
      }
      transform(d, columns[j]);
    }
    float* to = place(k);
    _Pragma("GCC unroll 1") for (int i = 0; i < kOut; ++i) {
      FR_UNROLL for (int j = 0; j < kIn; ++j) d[j] = columns[j][i];
      transform(d, v);
      FR_UNROLL for (int j = 0; j < kOut; ++j, to += stride) store(to, v[j]);
    }
  };
  const Index full = std::min(end, p.channels / kLanes * kLanes);
  Index k = first;
  if (p.top >= 0 && p.left >= 0 && p.top + kIn <= p.height && p.left + kIn <= p.width)
    for (; k < full; k += kLanes) run(k, kLanes, true);
  for (; k < full; k += kLanes) run(k, kLanes, false);
  for (; k < end; k += kLanes) run(k, p.channels - k, false);
}

// Transforms a tile's inputs, padded to whole lines of channels.
template <class S, class Place>
FR_INLINE void read_tile(const Conv& c, const Tile<S>& t, Place place, Index stride) {
  const int top = t.row * S::kStep + S::origin(c.g.pad_h, c.g.transposed);
  const int left = t.column * S::kStep + S::origin(c.g.pad_w, c.g.transposed);
  transform_patch<S::kInputs, S::kPoints>({c.x, t.image, c.g.in_c, c.in_h, c.in_w, top, left}, 0,
                                          round_up(c.g.in_c, kLine),
                                          [](const Vec* d, Vec* v) FR_LAMBDA { S::inputs(d, v); }, place, stride);
}

// Turns one row of each point's C into a tile's outputs, for `count` channels from `first`.
template <class S>
FR_INLINE void write_tile(const Conv& c, const Output<float>& to, const Tile<S>& t, const float* row, Index stride,
                          Index first, Index count) {
  const int top = t.row * S::kOutputs, left = t.column * S::kOutputs;
  const Index channels = c.g.out_c, pitch = c.out_w * channels;
  const Index corner = (t.image * c.out_h + top) * pitch + left * channels + first;
  const int high = std::min(S::kOutputs, c.out_h - top), wide = std::min(S::kOutputs, c.out_w - left);
  sweep(count, [&](Index k, Index n) FR_LAMBDA {
    const Vec bias = c.bias ? load(c.bias + first + k, n) : Vec{};
    Vec m[S::kPoints], rows[S::kPoints][S::kOutputs], y[S::kOutputs];
    const float* from = row + k;
    _Pragma("GCC unroll 1") for (int i = 0; i < S::kPoints; ++i) {
      FR_UNROLL for (int j = 0; j < S::kPoints; ++j, from += stride) m[j] = load(from);
      S::outputs(m, rows[i]);
    }
    _Pragma("GCC unroll 1") for (int j = 0; j < wide; ++j) {
      FR_UNROLL for (int i = 0; i < S::kPoints; ++i) m[i] = rows[i][j];
      S::outputs(m, y);
      Index at = corner + j * channels + k;
      FR_UNROLL for (int i = 0; i < S::kOutputs; ++i, at += pitch)
        if (i < high) finish(to, y[i] + bias, at, n);
    }
  });
}

template <class S>
__attribute__((noinline)) void write_tiles(const Conv c, Partition::Task task, const float* products, Index stride,
                                           Index first, Index panel) {
  const auto all = [&](const Output<float> to) FR_LAMBDA {
    Tile<S> tile(c, task.first_row);
    for (Index t = 0; t < task.rows; ++t, ++tile)
      write_tile<S>(c, to, tile, products + t * panel, stride, first, std::min(panel, c.g.out_c - first));
  };
  // A network's two usual cases are compiled without the other's tests.
  const Output<float>& o = c.to;
  if (o.signs && o.relu && !o.gate && !o.open) all({o.addend, nullptr, nullptr, o.out, o.signs, true});
  else if (!o.signs && !o.relu && !o.gate) all({o.addend, nullptr, o.open, o.out, nullptr, false});
  else all(o);
}

// The image rows that a task is about to write, and those that the next task will read.
template <class S>
FR_INLINE Lookahead winograd_lookahead(const Conv& c, Partition::Task task) {
  const auto line = [&](Index tile, int step, int offset, int height) FR_LAMBDA {
    const Tile<S> t(c, tile);
    return std::min(t.image * height + std::min(t.row * step + offset, height), Index(c.batch) * height);
  };
  const Index end = task.first_row + task.rows;
  const Index in_pitch = Index(c.in_w) * c.g.in_c, out_pitch = Index(c.out_w) * c.g.out_c;
  Lookahead images;
  images.add(c.x, line(end, S::kStep, 0, c.in_h) * in_pitch,
             line(end + task.rows - 1, S::kStep, S::kStep + 1, c.in_h) * in_pitch);
  for (const float* tensor : {c.to.addend, c.to.gate, (const float*)c.to.out})
    images.add(tensor, line(task.first_row, S::kOutputs, 0, c.out_h) * out_pitch,
               line(end - 1, S::kOutputs, S::kOutputs, c.out_h) * out_pitch);
  images.pace(S::kPoints * S::kPoints * task.rows * c.g.in_c * c.g.out_c);
  return images;
}

// How many input channels are multiplied at once. It divides `depth`.
Index winograd_slab(const Conv& c, Index depth, Index panel) {
  Index slab = c.packed ? depth : std::min({depth, 4096 / panel, Index(256)});
  while (depth % slab) slab -= kLine;
  return slab;
}

template <class S>
void winograd_task(const Conv c, Partition::Task task) {
  constexpr int kPairs = S::kPoints * S::kPoints, kMatrices = S::kFilters * S::kFilters;
  const Index panel = panel_width(c.g.out_c), depth = round_up(c.g.in_c, kLine), slab = winograd_slab(c, depth, panel);
  // A is [slab][pair]. The extra lines keep the matrices out of each other's cache sets.
  const Index capacity = round_up(task.rows, kGroup), a_stride = capacity * slab + kLine;
  const Index b_stride = slab * panel + !c.packed * kLine, c_stride = capacity * panel + kLine;
  const Index a_size = depth / slab * kPairs * a_stride;
  float* const a = scratch(a_size + kPairs * c_stride + !c.packed * kMatrices * b_stride);
  float *const products = a + a_size, *const transformed = products + kPairs * c_stride;
  std::vector<Index> lines(depth / kLine);
  for (Index k = 0; k < depth; k += kLine) lines[k / kLine] = k / slab * kPairs * a_stride + a_column(k % slab);
  Tile<S> tile(c, task.first_row);
  for (Index t = 0; t < task.rows; ++t, ++tile) {
    float* const row = a + a_row(t, slab);
    read_tile<S>(c, tile, [&](std::size_t k) FR_LAMBDA { return row + lines[k / kLine] + k % kLine; }, a_stride);
  }

  Lookahead images = winograd_lookahead<S>(c, task);
  for (Index first = task.first_panel * panel; first < task.end_panel * panel; first += panel) {
    for (Index k = 0; k < depth; k += slab) {
      const float* const b = c.packed ? c.packed + first * kMatrices * depth : transformed;
      if (!c.packed) transform_weights<S>(c, first, k, slab, transformed, b_stride);
      const float* matrix = a + k / slab * kPairs * a_stride;
      const bool last = k + slab == depth;
      for (int pair = 0; pair < kPairs; ++pair, matrix += a_stride) {
        if (!c.packed) prefetch_weights(c, first + last * panel, panel, last ? 0 : k + slab, slab, pair, kPairs);
        const Index filter = S::filter(pair / S::kPoints) * S::kFilters + S::filter(pair % S::kPoints);
        multiply(matrix, b + filter * b_stride, products + pair * c_stride, task.rows, slab, panel, k, images);
      }
    }
    write_tiles<S>(c, task, products, c_stride, first, panel);
  }
}

template <class S>
void winograd(const Conv& c, int threads) {
  // Small blocks stay in the second-level cache. Large weights need more tiles to repay each read.
  const Index tiles = Index(c.g.in_c) * c.g.out_c <= 128 * 128 ? 24 : 96;
  const Index limit = c.g.stride == 1 ? tiles : tiles / 2;
  const Partition split(Tile<S>::count(c), ceil_div(c.g.out_c, panel_width(c.g.out_c)), limit, threads);
#pragma omp parallel for num_threads(threads)
  for (Index task = 0; task < split.tasks(); ++task) winograd_task<S>(c, split[task]);
}
