// What follows a layer: residual, gate and ReLU, applied while the result is in a register.

// The gate acts on the sum, so that it also masks a gradient that arrives by the residual.
template <class T>
FR_INLINE void finish(const Output<T>& to, Vec v, Index at, Index n) {
  if (to.addend) v += load(to.addend + at, n);
  if (to.gate) v = load(to.gate + at, n) > 0 ? v : Vec{};
  if (to.open) v = keep_bits(v, to.open, at);
  if (to.signs) store_bits(to.signs, at, v > 0);
  store(to.out + at, to.relu ? max(v, Vec{}) : v, n);
}

template <class T>
void pointwise(Pointwise<T> given, int threads) {
  constexpr Index kRun = 16;
#pragma omp parallel for num_threads(threads) if (given.pixels * given.channels > kParallelElements)
  for (Index first = 0; first < given.pixels; first += kRun) {
    Pointwise<T> p = given;  // A copy that no store can alias.
    const T* const scaled = p.addend_scale ? std::exchange(p.to.addend, nullptr) : nullptr;
    for (Index pixel = first; pixel < std::min(first + kRun, p.pixels); ++pixel)
      sweep(p.channels, [&](Index c, Index n) FR_LAMBDA {
        const Index at = pixel * p.channels + c;
        Vec v = load(p.x + at, n);
        if (p.scale) v *= load(p.scale + c, n);
        if (p.bias) v += load(p.bias + c, n);
        if (scaled) v += load(scaled + at, n) * load(p.addend_scale + c, n);
        finish(p.to, v, at, n);
      });
  }
}
