// The matrix product under every convolution: C (rows x panel) = A (rows x depth) B (depth x panel).
//
// A is stored as [row / kGroup][depth / kLine][kGroup][kLine], so the inner loop reaches all its
// rows from one pointer. B and C are row-major, one panel of output channels wide.

constexpr int kLine = 16;  // Floats in a cache line.
constexpr int kGroup = 12;
constexpr int kWidestPanel = kRegisters / 8;  // In vectors; six rows of them fill the registers.

FR_INLINE Index a_row(std::size_t row, Index depth) { return row / kGroup * kGroup * depth + row % kGroup * kLine; }
FR_INLINE Index a_column(std::size_t k) { return k / kLine * kGroup * kLine + k % kLine; }

// The widest panel, in floats, that divides the output channels once they are padded to vectors.
constexpr int panel_width(int channels) {
  int vectors = kWidestPanel;
  while (ceil_div(channels, kLanes) % vectors) vectors /= 2;
  return vectors * kLanes;
}

// Memory that will be needed soon, requested a few lines at a time between multiplications, so
// that waiting for it overlaps with arithmetic.
class Lookahead {
 public:
  FR_INLINE void add(const float* base, Index first, Index end) {
    if (!base || end <= first) return;
    ranges_[count_++] = {base + first, base + end};
    floats_ += end - first;
  }

  // Spreads the requests over the products that are about to be made.
  FR_INLINE void pace(Index products) { pace_ = ceil_div(floats_, std::max<Index>(products / kProductsPerTurn, 1) * kLine); }

  FR_INLINE void advance() {
    if (!count_) return;
    Range& range = ranges_[count_ - 1];
    const float *next = range.next, *const stop = std::min(next + pace_ * kLine, range.end);
    for (; next < stop; next += kLine) __builtin_prefetch(next, 0, 2);
    range.next = next;
    count_ -= next >= range.end;
  }

 private:
  static constexpr Index kProductsPerTurn = 6 * kLine * kWidestPanel * kLanes;
  struct Range {
    const float *next, *end;
  } ranges_[4];
  Index count_ = 0, floats_ = 0, pace_ = 0;
};

template <int kVectors>
constexpr int kTileRows = kRegisters == 32 && kVectors <= 2 || kVectors == 1 ? 12 : 6;

// A part of C that stays in registers.
template <int kRows, int kVectors>
struct Block {
  static constexpr int kWidth = kVectors * kLanes;
  Vec sums[kRows][kVectors];

  template <class F>
  FR_INLINE void each(F f) {
    FR_UNROLL for (int r = 0; r < kRows; ++r)
      FR_UNROLL for (int v = 0; v < kVectors; ++v) f(sums[r][v], r, v * kLanes);
  }

  FR_INLINE explicit Block(const float* c = nullptr, bool accumulate = false) {
    each([&](Vec& sum, int r, int v) FR_LAMBDA { sum = accumulate ? load(c + r * kWidth + v) : Vec{}; });
  }

  // Adds the product of a column of A, whose floats are `stride` apart, and a row of B.
  FR_INLINE void add(const float* a, Index stride, const float* b) {
    Vec row[kVectors];
    FR_UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * kLanes);
    FR_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec value = splat(a[r * stride]);
      FR_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += value * row[v];
    }
  }

  FR_INLINE void save(float* c, Index stride = kWidth) {
    each([&](Vec& sum, int r, int v) FR_LAMBDA { store(c + r * stride + v, sum); });
  }
};

// Calls f with a panel's number of vectors, as a type.
template <class F>
FR_INLINE void with_vectors(int panel, F f) {
  if (panel == kWidestPanel * kLanes) return f(std::integral_constant<int, kWidestPanel>{});
  if (panel == 2 * kLanes) return f(std::integral_constant<int, 2>{});
  f(std::integral_constant<int, 1>{});
}

// One slab of a product, `slab` of A's `depth` columns. It requests the slab of B that follows.
template <int kVectors, bool kAccumulate>
__attribute__((noinline)) void multiply_slab(const float* a, const float* b, float* c, Index rows, Index depth,
                                             Index slab, Lookahead& images) {
  constexpr int kRows = kTileRows<kVectors>, kWidth = kVectors * kLanes;
  const float *const end = b + slab * kWidth, *next = end;
  const int pace = slab > 2 * kLine ? unsigned(kWidth * kRows) / unsigned(rows) + 1 : 0;  // In lines, for each line of A.
  for (Index row = 0; row < rows; row += kRows, c += kRows * kWidth) {
    Block<kRows, kVectors> block(c, kAccumulate);
    const float *column = a + a_row(row, depth), *weights = b;
    do {
      for (Index i = 0; i < pace; ++i, next += kLine) __builtin_prefetch(next, 0, 2);
      images.advance();
      FR_UNROLL for (int r = 0; r < kRows; ++r) __builtin_prefetch(column + (2 * kGroup + r) * kLine);
      _Pragma("GCC unroll 4") for (int k = 0; k < kLine; ++k, weights += kWidth) block.add(column + k, kLine, weights);
      column += kGroup * kLine;
    } while (weights < end);
    block.save(c);
  }
}

// `depth` is a multiple of kLine, and A and C have room for `rows` rounded up to kGroup.
// B is taken in slabs that stay in the first-level cache.
FR_INLINE void multiply(const float* a, const float* b, float* c, Index rows, Index depth, int panel,
                        bool accumulate, Lookahead& images) {
  if (!depth) std::fill(c, c + rows * panel, 0.f);
  with_vectors(panel, [&](auto vectors) FR_LAMBDA {
    constexpr Index kWidth = vectors * kLanes, kSlab = 4096 / kWidth;
    for (Index k = 0; k < depth; k += kSlab)
      (accumulate || k ? multiply_slab<vectors, true> : multiply_slab<vectors, false>)(
          a + a_column(k), b + k * kWidth, c, rows, depth, std::min(kSlab, depth - k), images);
  });
}

// Divides `rows` rows and `panels` panels into tasks of at most `limit` rows. Panels are shared
// out too when there are too few rows to occupy every thread.
struct Partition {
  Index rows, panels, block, blocks, shares;

  Partition(Index rows, Index panels, Index limit, int threads) : rows(rows), panels(panels) {
    blocks = std::max<Index>(ceil_div(rows, limit), 1);
    shares = std::min(panels, std::max<Index>(threads / blocks, 1));
    blocks = round_up(blocks, std::max<Index>(threads / shares, 1));
    block = round_up(std::max<Index>(ceil_div(rows, blocks), 1), kGroup / 2);
    blocks = ceil_div(rows, block);
  }

  struct Task {
    Index first_row, rows, first_panel, end_panel;
  };

  Index tasks() const { return blocks * shares; }

  Task operator[](Index task) const {
    const Index first = task / shares * block, share = task % shares;
    return {first, std::min(block, rows - first), panels * share / shares, panels * (share + 1) / shares};
  }
};
