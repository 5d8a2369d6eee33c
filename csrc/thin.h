// Layers with very few input channels, such as a network's first. Gathering their short patches
// would cost more than multiplying them, so both directions read the tensors where they lie.

constexpr int kThinChannels = 4, kThinRows = 6;

bool is_thin(const Conv& c) { return !c.g.transposed && !c.g.tile && c.g.in_c <= kThinChannels && c.out_w > 1; }

// Output rows `first` to `end` of an image, from a padded copy of the rows that they read.
// The weights are those of `direct`.
template <int kVectors>
void thin_band(const Conv c, Index image, int first, int end) {
  constexpr int kPanel = kVectors * kLanes;
  const Geometry& g = c.g;
  const Index width = Index(c.in_w) * g.in_c, step = g.stride * g.in_c, run = g.kernel_w * g.in_c;
  const Index pitch = width + 2 * g.pad_w * g.in_c + kThinRows * step, depth = round_up(g.kernel_h * run, kLine);
  const int top = first * g.stride - g.pad_h, height = (end - first - 1) * g.stride + g.kernel_h;
  float* const band = scratch(height * pitch);
  std::fill(band, band + height * pitch, 0.f);
  for (int y = std::max(top, 0); y < std::min(top + height, c.in_h); ++y)
    std::copy_n(c.x + (image * c.in_h + y) * width, width, band + (y - top) * pitch + g.pad_w * g.in_c);

  for (int i = first; i < end; ++i)
    for (int j = 0; j < c.out_w; j += kThinRows)
      for (int channel = 0; channel < g.out_c; channel += kPanel) {
        Block<kThinRows, kVectors> block;
        const float *a = band + (i - first) * g.stride * pitch + j * step, *b = c.packed + channel * depth;
        for (int r = 0; r < g.kernel_h; ++r, a += pitch)
          for (Index k = 0; k < run; ++k, b += kPanel) block.add(a + k, step, b);
        float sums[kThinRows * kPanel];
        block.save(sums);
        const Index at = ((image * c.out_h + i) * c.out_w + j) * g.out_c + channel;
        sweep(std::min(kPanel, g.out_c - channel), [&](Index v, Index n) FR_LAMBDA {
          const Vec bias = c.bias ? load(c.bias + channel + v, n) : Vec{};
          for (int t = 0; t < std::min(kThinRows, c.out_w - j); ++t)
            finish(c.to, load(sums + t * kPanel + v) + bias, at + t * g.out_c + v, n);
        });
      }
}

void thin(const Conv& c, int threads) {
  constexpr int kBand = 16;
  const Index bands = ceil_div(c.out_h, kBand);
#pragma omp parallel for num_threads(threads)
  for (Index task = 0; task < c.batch * bands; ++task) {
    const int first = task % bands * kBand;
    with_vectors(panel_width(c.g.out_c), [&](auto vectors) FR_LAMBDA {
      thin_band<vectors>(c, task / bands, first, std::min(first + kBand, c.out_h));
    });
  }
}

// In the input gradient the few channels would fill a fraction of a vector. So the product has a
// column for every tap of every channel, and each pixel's row is added into the patch it came from.

bool scatters(const Geometry& g) { return g.transposed && g.out_c <= kThinChannels; }

int scatter_columns(const Geometry& g) { return g.kernel_h * g.kernel_w * g.out_c; }

constexpr int kScatterPanel = 2 * kLanes;

// Weights are [panel][channel][panel width].
Index scatter_size(const Geometry& g) { return g.in_c * round_up(scatter_columns(g), kScatterPanel); }

void pack_scatter(const Weights& weights, float* packed, int) {
  const Geometry& g = weights.g;
  std::fill(packed, packed + scatter_size(g), 0.f);
  for (Index column = 0; column < scatter_columns(g); ++column)
    for (int in = 0; in < g.in_c; ++in)
      packed[(column / kScatterPanel * g.in_c + in) * kScatterPanel + column % kScatterPanel] =
          read_tap(weights, 0, in, column / g.out_c)[column % g.out_c];
}

// The products of an image row's pixels, `stride` floats apart.
FR_INLINE void scatter_products(const Conv& c, const float* row, float* products, Index stride) {
  const Index depth = c.g.in_c;
  const auto pixels = [&](auto rows, int j) FR_LAMBDA {
    for (Index column = 0; column < stride; column += kScatterPanel) {
      Block<rows, 2> block;
      const float *const a = row + j * depth, *const b = c.packed + column * depth;
      for (Index k = 0; k < depth; ++k) block.add(a + k, depth, b + k * kScatterPanel);
      block.save(products + j * stride + column, stride);
    }
  };
  for (int j = 0; j < c.in_w; j += c.in_w < kThinRows ? 1 : kThinRows)
    if (c.in_w < kThinRows) pixels(std::integral_constant<int, 1>{}, j);
    else pixels(std::integral_constant<int, kThinRows>{}, std::min(j, c.in_w - kThinRows));
}

void scatter_image(const Conv c, Index image) {
  typedef float Pixel __attribute__((vector_size(4 * kThinChannels)));  // Spare lanes hold rubbish.
  const Geometry& g = c.g;
  // Sums are gathered in a padded image, so that no tap needs a bounds check.
  const Index stride = round_up(scatter_columns(g), kScatterPanel), width = Index(c.out_w) * g.out_c;
  const Index pitch = c.out_w + 2 * g.pad_w, area = (c.out_h + 2 * g.pad_h) * pitch;
  float* const memory = scratch(area * kThinChannels + c.in_w * stride + width + kThinChannels);
  float *const products = memory + area * kThinChannels, *const line = products + c.in_w * stride;
  Pixel* const sums = reinterpret_cast<Pixel*>(memory);
  std::fill(memory, products, 0.f);

  for (int i = 0; i < c.in_h; ++i) {
    scatter_products(c, c.x + (image * c.in_h + i) * c.in_w * g.in_c, products, stride);
    for (int r = 0; r < g.kernel_h; ++r)
      for (int s = 0; s < g.kernel_w; ++s) {
        const float* from = products + (r * g.kernel_w + s) * g.out_c;
        Pixel *to = sums + (i * g.stride + r) * pitch + s, part;
        _Pragma("GCC unroll 4") for (int j = 0; j < c.in_w; ++j, from += stride, to += g.stride) {
          std::memcpy(&part, from, sizeof part);
          *to += part;
        }
      }
  }

  Pixel bias{};
  for (int k = 0; c.bias && k < g.out_c; ++k) bias[k] = c.bias[k];
  for (int y = 0; y < c.out_h; ++y) {
    for (int x = 0; x < c.out_w; ++x) {
      const Pixel total = sums[(y + g.pad_h) * pitch + g.pad_w + x] + bias;
      std::memcpy(line + x * g.out_c, &total, sizeof total);
    }
    sweep(width, [&](Index i, Index n) FR_LAMBDA { finish(c.to, load(line + i, n), (image * c.out_h + y) * width + i, n); });
  }
}

void scatter(const Conv& c, int threads) {
#pragma omp parallel for num_threads(threads)
  for (Index image = 0; image < c.batch; ++image) scatter_image(c, image);
}
