// The matrix product under every convolution: C (rows x panel) = A (rows x depth) B (depth x panel).
//
// A is stored as [row / kGroup][depth / kLine][kGroup][kLine], so the inner loop reaches all its
// rows from one pointer. B and C are row-major, one panel of output channels wide.

constexpr int kLine = 16;  // Floats in a cache line.
constexpr int kGroup = 12;
constexpr int kWidestPanel = kRegisters / 8;  // In vectors; six rows of them fill the registers.

FR_INLINE Index a_row(Index row, Index depth) { return row / kGroup * kGroup * depth + row % kGroup * kLine; }
FR_INLINE Index a_column(Index k) { return k / kLine * kGroup * kLine + k % kLine; }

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

template <int kVectors>
FR_INLINE void multiply_tile(const float* a, const float* b, float* c, Index depth, bool accumulate,
                             Lookahead& weights, Lookahead& images) {
  constexpr int kRows = kTileRows<kVectors>, kWidth = kVectors * kLanes;
  Vec tile[kRows][kVectors];
  FR_UNROLL for (int r = 0; r < kRows; ++r)
    FR_UNROLL for (int v = 0; v < kVectors; ++v)
      tile[r][v] = accumulate ? load(c + r * kWidth + v * kLanes) : Vec{};
  for (Index line = 0; line < depth; line += kLine, a += kGroup * kLine) {
    weights.advance();
    images.advance();
    FR_UNROLL for (int r = 0; r < kRows; ++r) __builtin_prefetch(a + (2 * kGroup + r) * kLine);
    _Pragma("GCC unroll 2") for (int k = 0; k < kLine; ++k, b += kWidth) {
      Vec column[kVectors];
      FR_UNROLL for (int v = 0; v < kVectors; ++v) column[v] = load(b + v * kLanes);
      FR_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec value = splat(a[r * kLine + k]);
        FR_UNROLL for (int v = 0; v < kVectors; ++v) tile[r][v] += value * column[v];
      }
    }
  }
  FR_UNROLL for (int r = 0; r < kRows; ++r)
    FR_UNROLL for (int v = 0; v < kVectors; ++v) store(c + r * kWidth + v * kLanes, tile[r][v]);
}

// B is taken in slabs that stay in the first-level cache while the next one is fetched.
template <int kVectors>
__attribute__((noinline)) void multiply_panel(const float* a, const float* b, float* c, Index rows, Index depth,
                                              Lookahead& images) {
  constexpr int kRows = kTileRows<kVectors>, kWidth = kVectors * kLanes;
  constexpr Index kSlab = 4096 / kWidth;
  for (Index k = 0; k < std::max<Index>(depth, 1); k += kSlab) {
    const Index slab = std::min(kSlab, depth - k);
    Lookahead weights;
    weights.add(b, (k + slab) * kWidth, (k + 2 * slab) * kWidth);
    weights.pace(rows * slab * kWidth);
    for (Index row = 0; row < rows; row += kRows)
      multiply_tile<kVectors>(a + a_row(row, depth) + a_column(k), b + k * kWidth, c + row * kWidth,
                              slab, k > 0, weights, images);
  }
}

// `depth` is a multiple of kLine, and A and C have room for `rows` rounded up to kGroup.
void multiply(const float* a, const float* b, float* c, Index rows, Index depth, int panel, Lookahead& images) {
  if (panel == kWidestPanel * kLanes) return multiply_panel<kWidestPanel>(a, b, c, rows, depth, images);
  if (panel == 2 * kLanes) return multiply_panel<2>(a, b, c, rows, depth, images);
  multiply_panel<1>(a, b, c, rows, depth, images);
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
