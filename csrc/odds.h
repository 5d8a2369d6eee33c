// The gradient of the log-odds against a class, as `log_odds_ascent` in fastrobust/ops/rows.py.

void odds(const float* logits, const Index* anchor, float sign, float* out, Index rows, Index width) {
  constexpr float kFlatSpread = 0.05f, kSharpSpread = 10;
  for (Index r = 0; r < rows; ++r, logits += width, out += width) {
    if (anchor[r] < 0 || anchor[r] >= width)
      throw std::out_of_range("Class " + std::to_string(anchor[r]) + " is not among the model's " + std::to_string(width));
    float low = kInfinity, high = -kInfinity, rival = -kInfinity, total = 0;
    for (Index i = 0; i < width; ++i) {
      low = std::min(low, logits[i]);
      high = logits[i] > high || std::isnan(logits[i]) ? logits[i] : high;
      if (i != anchor[r]) rival = std::max(rival, logits[i]);
    }
    const float spread = std::max(high - low, 1e-30f), gain = spread < kFlatSpread ? kSharpSpread / spread : 1;
    for (Index i = 0; i < width; ++i) total += out[i] = i == anchor[r] ? 0 : std::exp((logits[i] - rival) * gain);
    for (Index i = 0; i < width; ++i) out[i] *= sign / total;
    out[anchor[r]] = -sign;
  }
}
