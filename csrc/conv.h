// The choice between the two convolutions, which Python makes when it packs the weights.

Index packed_size(Geometry g) { return g.winograd ? winograd_size(g) : direct_size(g); }

void pack(Geometry g, const float* weight, const float* scale, float* packed, int threads) {
  (g.winograd ? pack_winograd : pack_direct)({g, weight, scale}, packed, threads);
}

void conv(Conv c, int threads) { (c.g.winograd ? winograd : direct)(c, threads); }
