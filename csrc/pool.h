// Max-pooling and its input gradient, for channels that fill vectors. As in PyTorch, a window
// chooses the first of equal values, and a NaN over any number.

template <class T>
void pool_row(const Pool<T> p, Index image, int i) {
  const Geometry& g = p.g;
  const int top = i * g.stride - g.pad_h, first_r = std::max(-top, 0), end_r = std::min(g.kernel_h, p.in_h - top);
  for (int j = 0; j < p.out_w; ++j) {
    const int left = j * g.stride - g.pad_w, first_s = std::max(-left, 0), end_s = std::min(g.kernel_w, p.in_w - left);
    const Index corner = ((image * p.in_h + top) * p.in_w + left) * g.in_c;
    const Index at = ((image * p.out_h + i) * p.out_w + j) * g.in_c;
    for (int c = 0; c < g.in_c; c += kLanes) {
      Vec best = splat(-kInfinity);
      IVec choice = IVec{} + (first_r * g.kernel_w + first_s);
      for (int r = first_r; r < end_r; ++r)
        for (int s = first_s; s < end_s; ++s) {
          const Vec v = load(p.x + corner + (Index(r) * p.in_w + s) * g.in_c + c);
          const IVec takes = (v > best) | (v != v);
          best = takes ? v : best;
          choice = takes ? IVec{} + (r * g.kernel_w + s) : choice;
        }
      store_bytes(p.choices + at + c, choice);
      finish(p.to, best, at + c, kLanes);
    }
  }
}

// Each pixel collects from the windows that cover it, so that nothing is written twice.
template <class T>
void unpool_row(const Pool<T> p, Index image, int y) {
  const Geometry& g = p.g;
  const int down = y + g.pad_h, end_i = std::min(down / g.stride + 1, p.in_h);
  const int first_i = std::max(down - g.kernel_h + g.stride, 0) / g.stride;
  for (int x = 0; x < p.out_w; ++x) {
    const int across = x + g.pad_w, end_j = std::min(across / g.stride + 1, p.in_w);
    const int first_j = std::max(across - g.kernel_w + g.stride, 0) / g.stride;
    for (int c = 0; c < g.in_c; c += kLanes) {
      Vec total{};
      for (int i = first_i; i < end_i; ++i)
        for (int j = first_j; j < end_j; ++j) {
          const Index from = ((image * p.in_h + i) * p.in_w + j) * g.in_c + c;
          const int tap = (down - i * g.stride) * g.kernel_w + across - j * g.stride;
          total += (Vec)((load_bytes(p.choices + from) == tap) & (IVec)load(p.x + from));
        }
      finish(p.to, total, ((image * p.out_h + y) * p.out_w + x) * g.in_c + c, kLanes);
    }
  }
}

template <class T>
void pool(Pool<T> p, int threads) {
  const Index rows = Index(p.batch) * p.out_h;
#pragma omp parallel for num_threads(threads) if (rows * p.out_w * p.g.in_c > kParallelElements)
  for (Index row = 0; row < rows; ++row) (p.g.transposed ? unpool_row<T> : pool_row<T>)(p, row / p.out_h, row % p.out_h);
}
