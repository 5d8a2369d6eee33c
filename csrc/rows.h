// Steps, projections and selections, one image to a row. A row stays in cache between sweeps.

// The smallest float in [0, high] for which `holds`, given that it holds from there upwards.
// Non-negative floats are ordered like their bits, so 31 halvings find it exactly.
template <class F>
FR_INLINE float smallest(float high, F holds) {
  std::int32_t low = 0, top;
  std::memcpy(&top, &high, 4);
  while (low < top) {
    const std::int32_t middle = low + (top - low) / 2;
    float value;
    std::memcpy(&value, &middle, 4);
    if (holds(value)) {
      top = middle;
      high = value;
    } else {
      low = middle + 1;
    }
  }
  return high;
}

float largest_magnitude(const float* v, Index width) {
  return largest(width, [&](Index i, Index n) FR_LAMBDA { return abs(finite_or_zero(load(v + i, n))); });
}

Index count_above(const float* v, Index width, float threshold) {
  IVec counts{};
  sweep(width, [&](Index i, Index n) FR_LAMBDA {
    counts = abs(load(v + i, n)) > threshold ? counts + 1 : counts;
  });
  Index total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += counts[lane];
  return total;
}

float kth_magnitude(const float* v, Index width, Index k) {
  return smallest(kInfinity, [&](float t) FR_LAMBDA { return count_above(v, width, t) < k; });
}

// A factor that brings magnitudes up to `peak` near 1, so that their squares stay in range.
FR_INLINE float rescaling(float peak) { return 1 / std::max(peak, 0x1p-126f); }

void project_l1(const float* x, float eps, float* z, Index width) {
  float *const want = scratch(2 * width), *const room = want + width;
  sweep(width, [&](Index i, Index n) FR_LAMBDA {
    const Vec centre = load(x + i, n), offset = load(z + i, n) - centre;
    store(want + i, abs(offset), n);
    store(room + i, offset > 0 ? 1 - centre : centre, n);
  });
  const auto kept = [&](Index i, Index n, float shrink) FR_LAMBDA {
    return clip(load(want + i, n) - shrink, Vec{}, load(room + i, n));
  };
  const auto fits = [&](float shrink) FR_LAMBDA {
    return sum(width, [&](Index i, Index n) FR_LAMBDA { return kept(i, n, shrink); }) <= eps;
  };
  const float shrink = fits(0) ? 0 : smallest(largest_magnitude(want, width), fits);
  sweep(width, [&](Index i, Index n) FR_LAMBDA {
    const Vec centre = load(x + i, n), move = kept(i, n, shrink);
    store(z + i, box(load(z + i, n) > centre ? centre + move : centre - move), n);
  });
}

void project_l2(const float* x, float eps, float* z, Index width) {
  const double length = std::sqrt(sum(width, [&](Index i, Index n) FR_LAMBDA {
    const Vec offset = load(z + i, n) - load(x + i, n);
    return offset * offset;
  }));
  const float factor = length > eps ? eps / length : 1;
  sweep(width, [&](Index i, Index n) FR_LAMBDA {
    const Vec centre = load(x + i, n);
    store(z + i, box(centre + factor * (load(z + i, n) - centre)), n);
  });
}

// Returns the largest finite magnitude in the gradient.
float step_row(const float* x, std::int32_t norm, float eps, const float* z, const float* grad,
               float size, Index k, float* out, Index width) {
  const auto slope = [&](Index i, Index n) FR_LAMBDA { return finite_or_zero(load(grad + i, n)); };
  if (norm == kLinf) {
    return largest(width, [&](Index i, Index n) FR_LAMBDA {
      const Vec centre = load(x + i, n), g = slope(i, n);
      store(out + i, box(clip(load(z + i, n) + size * sign(g), centre - eps, centre + eps)), n);
      return abs(g);
    });
  }
  const float peak = largest_magnitude(grad, width);
  if (norm == kL2) {
    const float unit = rescaling(peak);
    const double length = std::sqrt(sum(width, [&](Index i, Index n) FR_LAMBDA {
      const Vec g = slope(i, n) * unit;
      return g * g;
    }));
    const float factor = length > 0 ? size / length : 0;
    sweep(width, [&](Index i, Index n) FR_LAMBDA {
      store(out + i, load(z + i, n) + factor * (slope(i, n) * unit), n);
    });
    project_l2(x, eps, out, width);
    return peak;
  }
  // `out` first holds the gradient of the pixels that are free to follow it.
  sweep(width, [&](Index i, Index n) FR_LAMBDA {
    const Vec g = slope(i, n), at = load(z + i, n);
    store(out + i, (g > 0 ? 1 - at : at) > 0 ? g : Vec{}, n);
  });
  const float threshold = size == 0 ? kInfinity : kth_magnitude(out, width, k);
  const float below = std::nextafter(threshold, 0.f);
  const float share = size / std::max<Index>(count_above(out, width, below), 1);
  sweep(width, [&](Index i, Index n) FR_LAMBDA {
    const Vec g = slope(i, n);
    store(out + i, load(z + i, n) + (abs(g) >= threshold ? share * sign(g) : Vec{}), n);
  });
  project_l1(x, eps, out, width);
  return peak;
}

// Rows are dealt out in turn, because a lane of l1 rows costs far more than its neighbours.
void step(Balls b, const float* z, const float* grad, const float* size, const std::int32_t* k,
          float* out, float* peak, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static, 1) if (b.rows * b.width > kParallelElements)
  for (Index r = 0; r < b.rows; ++r) {
    const Index at = r * b.width;
    peak[r] = step_row(b.x + r % b.images * b.width, b.norm[r], b.eps[r], z + at, grad + at, size[r],
                       k[r], out + at, b.width);
  }
}

void topk(const float* scores, const std::int32_t* k, float* out, Index rows, Index width, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > kParallelElements)
  for (Index r = 0; r < rows; ++r) out[r] = kth_magnitude(scores + r * width, width, k[r]);
}

float pair_row(const float* first, const float* second, float* up, float* down, Index width) {
  const float peak = largest(width, [&](Index i, Index n) FR_LAMBDA {
    const Vec gap = finite_or_zero(load(first + i, n) - load(second + i, n));
    store(up + i, gap, n);
    return abs(gap);
  });
  if (peak == 0) up[0] = 1;
  const float unit = peak == 0 ? 1 : rescaling(peak);
  const float length = std::sqrt(sum(width, [&](Index i, Index n) FR_LAMBDA {
    const Vec gap = load(up + i, n) * unit;
    return gap * gap;
  }));
  sweep(width, [&](Index i, Index n) FR_LAMBDA {
    const Vec direction = load(up + i, n) * unit / length;
    store(up + i, direction, n);
    store(down + i, -direction, n);
  });
  return peak == 0 ? 0 : length / unit;
}

void pair(const float* h, float* distance, float* grad, Index rows, Index width, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > kParallelElements)
  for (Index r = 0; r < rows; ++r) {
    const Index first = r * width, second = (rows + r) * width;
    distance[r] = pair_row(h + first, h + second, grad + first, grad + second, width);
  }
}
