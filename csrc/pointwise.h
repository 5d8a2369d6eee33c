// What follows a convolution: gate, bias, residual and ReLU, applied while the result is in a register.

struct Epilogue {
  const float *addend, *gate;
  float* out;
  bool relu;

  // The gate acts on the sum, so that it also masks a gradient that arrives by the residual.
  FR_INLINE void operator()(Vec v, Index at, Index n) const {
    if (addend) v += load(addend + at, n);
    if (gate) v = load(gate + at, n) > 0 ? v : Vec{};
    store(out + at, relu ? max(v, Vec{}) : v, n);
  }
};

void pointwise(Pointwise p, int threads) {
  const Epilogue finish{p.addend, p.gate, p.out, p.relu};
#pragma omp parallel for num_threads(threads) if (p.pixels * p.channels > kParallelElements)
  for (Index pixel = 0; pixel < p.pixels; ++pixel) {
    sweep(p.channels, [&](Index c, Index n) FR_LAMBDA {
      const Index at = pixel * p.channels + c;
      Vec v = load(p.x + at, n);
      if (p.scale) v *= load(p.scale + c, n);
      if (p.bias) v += load(p.bias + c, n);
      finish(v, at, n);
    });
  }
}
