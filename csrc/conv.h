// Chooses among the convolutions. Python decides on Winograd, which depends on the batch.

struct Method {
  Index (*size)(const Geometry&);
  void (*pack)(const Weights&, float*, int);
  void (*run)(const Conv&, int);
  void (*weight_gradient)(const Conv&, const float*, float*, int);
};

template <class S>
constexpr Method kWinograd = {winograd_size<S>, pack_winograd<S>, winograd<S>, winograd_weight_gradient<S>};

Method method(const Geometry& g) {
  if (scatters(g)) return {scatter_size, pack_scatter, scatter};
  if (!g.tile) return {direct_size, pack_direct, direct};
  if (g.stride == 1) return g.tile == 2 ? kWinograd<Small> : kWinograd<Unstrided>;
  if (!g.transposed) return kWinograd<Strided<false>>;
  return {winograd_size<Strided<true>>, pack_winograd<Strided<true>>, winograd<Strided<true>>};
}

Index packed_size(Geometry g) { return method(g).size(g); }

void pack(Weights weights, float* packed, int threads) { method(weights.g).pack(weights, packed, threads); }

void conv(Conv c, int threads) { (is_thin(c) ? thin : method(c.g).run)(c, threads); }

void weight_gradient(Conv c, const float* grad, float* out, int threads) {
  method(c.g).weight_gradient(c, grad, out, threads);
}
