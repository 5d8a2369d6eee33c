// The shortest move onto a hyperplane within the box, one image to a row.

// Returns the move's length. `move` first holds each pixel's room along its way.
float plane_row(const float* z, const float* normal, float gap, std::int32_t norm, float* move, Index width) {
  float* const gain = scratch(width);
  const float unit = rescaling(largest_magnitude(normal, width)), way = gap < 0 ? -1 : 1;
  const double need = std::abs(double(gap)) * unit;
  const auto slope = [&](Index i, Index n) FR_LAMBDA { return finite_or_zero(load(normal + i, n)) * way; };
  sweep(width, [&](Index i, Index n) FR_LAMBDA {
    const Vec g = slope(i, n), at = load(z + i, n);
    store(gain + i, abs(g) * unit, n);
    store(move + i, g > 0 ? 1 - at : g < 0 ? at : Vec{}, n);
  });
  const auto worth = [&](auto amount) FR_LAMBDA {
    return sum(width, [&](Index i, Index n) FR_LAMBDA {
      const Vec g = load(gain + i, n);
      return g * amount(g, load(move + i, n));
    });
  };
  const auto finish = [&](auto amount) FR_LAMBDA {
    sweep(width, [&](Index i, Index n) FR_LAMBDA {
      store(move + i, amount(load(gain + i, n), load(move + i, n)) * sign(slope(i, n)), n);
    });
  };
  if (norm == kL1) {  // Pixels steeper than a level go all the way, and those at it share the rest.
    const auto filled = [](float level, float share) FR_LAMBDA {
      return [=](Vec g, Vec room) FR_LAMBDA { return g > level ? room : g == level ? room * share : Vec{}; };
    };
    const float level = smallest(2, [&](float t) FR_LAMBDA { return worth(filled(t, 0)) <= need; });
    const double tied = worth([=](Vec g, Vec room) FR_LAMBDA { return g == level ? room : Vec{}; });
    finish(filled(level, tied > 0 ? std::min((need - worth(filled(level, 0))) / tied, 1.) : 0));
    return sum(width, [&](Index i, Index n) FR_LAMBDA { return abs(load(move + i, n)); });
  }
  const auto spread = [=](float level) FR_LAMBDA {
    return [=](Vec g, Vec room) FR_LAMBDA { return min(norm == kL2 ? g * level : splat(level), room); };
  };
  finish(spread(smallest(0x1p100f, [&](float t) FR_LAMBDA { return worth(spread(t)) >= need; })));
  if (norm == kLinf) return largest_magnitude(move, width);
  return std::sqrt(sum(width, [&](Index i, Index n) FR_LAMBDA { return load(move + i, n) * load(move + i, n); }));
}

void plane(const float* z, const float* normal, const float* gap, std::int32_t norm, float* move, float* length,
           Index rows, Index normals, Index width, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > kParallelElements)
  for (Index r = 0; r < rows; ++r)
    length[r] = plane_row(z + r * width, normal + r % normals * width, gap[r], norm, move + r * width, width);
}
