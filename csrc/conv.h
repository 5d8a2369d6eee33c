// Chooses among the convolutions. Python decides on Winograd, which depends on the batch.

struct Method {
  Index (*size)(const Geometry&);
  void (*pack)(const Weights&, float*, int);
  void (*run)(const Conv&, int);
};

Method method(const Geometry& g) {
  if (scatters(g)) return {scatter_size, pack_scatter, scatter};
  if (!g.winograd) return {direct_size, pack_direct, direct};
  if (g.stride == 1) return {winograd_size, pack_winograd<Unstrided>, winograd<Unstrided>};
  if (g.transposed) return {winograd_size, pack_winograd<Strided<true>>, winograd<Strided<true>>};
  return {winograd_size, pack_winograd<Strided<false>>, winograd<Strided<false>>};
}

Index packed_size(Geometry g) { return method(g).size(g); }

void pack(Geometry g, const float* weight, const float* scale, float* packed, int threads) {
  method(g).pack({g, weight, scale}, packed, threads);
}

void conv(Conv c, int threads) { method(c.g).run(c, threads); }
