// Each channel's sum of `first` and of its product with `second`, both centred: BatchNorm's
// statistics, and those of its gradient. The parts are fixed, so that threads do not change the sums.

void moments(Moments m, double* out, int threads) {
  constexpr Index kRun = 32;
  const Index parts = std::clamp<Index>(m.pixels / (4 * kRun), 1, 64), width = 2 * m.channels;
  std::vector<double> totals(parts * width);
#pragma omp parallel for num_threads(threads) if (m.pixels * m.channels > kParallelElements)
  for (Index part = 0; part < parts; ++part) {
    float* const run = scratch(width);
    const Index end = m.pixels * (part + 1) / parts;
    for (Index pixel = m.pixels * part / parts; pixel < end;) {
      std::fill(run, run + width, 0.f);
      for (const Index stop = std::min(pixel + kRun, end); pixel < stop; ++pixel)
        sweep(m.channels, [&](Index c, Index n) FR_LAMBDA {
          const Vec u = load(m.first + pixel * m.channels + c, n) - load(m.first_centre + c, n);
          const Vec v = load(m.second + pixel * m.channels + c, n) - load(m.second_centre + c, n);
          store(run + c, load(run + c, n) + u, n);
          store(run + m.channels + c, load(run + m.channels + c, n) + u * v, n);
        });
      for (Index i = 0; i < width; ++i) totals[part * width + i] += run[i];
    }
  }
  std::fill(out, out + width, 0.0);
  for (Index part = 0; part < parts; ++part)
    for (Index i = 0; i < width; ++i) out[i] += totals[part * width + i];
}
