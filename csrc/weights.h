// Reads scaled weights from PyTorch's layout, a vector of a call's output channels at a time.

// The floats between two of the call's input channels, and between two of its output channels.
FR_INLINE std::pair<Index, Index> weight_strides(const Geometry& g) {
  const Index taps = g.kernel_h * g.kernel_w;
  return g.transposed ? std::pair{g.out_c * taps, taps} : std::pair{taps, g.in_c * taps};
}

// Four consecutive floats from each of kLanes rows, as four vectors with a lane for each row.
FR_INLINE void load_columns(const float* from, Index stride, Vec* columns) {
#if FR_X86_LANES
  Vec rows[4];
  FR_UNROLL for (int r = 0; r < 4; ++r) {
    const auto quad = [&](int q) FR_LAMBDA { return _mm_loadu_ps(from + (4 * q + r) * stride); };
#if FR_X86_LANES == 16
    rows[r] = _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_set_m128(quad(1), quad(0))),
                                 _mm256_set_m128(quad(3), quad(2)), 1);
#define FR_SHUFFLE _mm512_shuffle_ps
#else
    rows[r] = _mm256_set_m128(quad(1), quad(0));
#define FR_SHUFFLE _mm256_shuffle_ps
#endif
  }
  const Vec low01 = FR_SHUFFLE(rows[0], rows[1], 0x44), high01 = FR_SHUFFLE(rows[0], rows[1], 0xee);
  const Vec low23 = FR_SHUFFLE(rows[2], rows[3], 0x44), high23 = FR_SHUFFLE(rows[2], rows[3], 0xee);
  columns[0] = FR_SHUFFLE(low01, low23, 0x88);
  columns[1] = FR_SHUFFLE(low01, low23, 0xdd);
  columns[2] = FR_SHUFFLE(high01, high23, 0x88);
  columns[3] = FR_SHUFFLE(high01, high23, 0xdd);
#undef FR_SHUFFLE
#else
  FR_UNROLL for (int i = 0; i < 4; ++i)
    columns[i] = Vec{from[i], from[stride + i], from[2 * stride + i], from[3 * stride + i]};
#endif
}

FR_INLINE Vec weight_scale(const Weights& w, int first_out, int in, Index n) {
  return !w.scale ? splat(1) : w.g.transposed ? splat(w.scale[in]) : load(w.scale + first_out, n);
}

// Channels past the last are zero.
FR_INLINE Vec read_tap(const Weights& w, int first_out, int in, int tap) {
  const auto [in_stride, out_stride] = weight_strides(w.g);
  const int n = in < w.g.in_c ? std::min(kLanes, w.g.out_c - first_out) : 0;
  if (n <= 0) return Vec{};
  const float* const from = w.values + first_out * out_stride + in * in_stride + tap;
  if (out_stride == 1) return load(from, n) * weight_scale(w, first_out, in, n);
  if (n == kLanes) return gather(from, lane_numbers() * int(out_stride)) * weight_scale(w, first_out, in, n);
  Vec v{};
  for (int i = 0; i < n; ++i) v[i] = from[i * out_stride];
  return v * weight_scale(w, first_out, in, n);
}

// All the taps of a 3 x 3 filter.
FR_INLINE void read_taps(const Weights& w, int first_out, int in, Vec* taps) {
  if (in >= w.g.in_c || first_out + kLanes > w.g.out_c) {
    for (int tap = 0; tap < 9; ++tap) taps[tap] = read_tap(w, first_out, in, tap);
    return;
  }
  const auto [in_stride, out_stride] = weight_strides(w.g);
  const float* const from = w.values + first_out * out_stride + in * in_stride;
  load_columns(from + 5, out_stride, taps + 5);
  load_columns(from + 4, out_stride, taps + 4);
  load_columns(from, out_stride, taps);
  const Vec scale = weight_scale(w, first_out, in, kLanes);
  FR_UNROLL for (int tap = 0; tap < 9; ++tap) taps[tap] *= scale;
}
