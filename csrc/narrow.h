// Vectors to and from narrower storage: bits, bytes and bfloat16.

// Bit `at` and those after it, the lowest of a byte first. `at` is a multiple of kLanes.
using Bits = std::conditional_t<kLanes == 16, std::uint16_t, std::uint8_t>;

FR_INLINE void store_bits(std::uint8_t* to, std::size_t at, IVec mask) {
  Bits word = bits(mask);
  if constexpr (kLanes == 4) word = at % 8 ? (to[at / 8] & 15) | word << 4 : word;
  std::memcpy(to + at / 8, &word, sizeof word);
}

FR_INLINE Vec keep_bits(Vec v, const std::uint8_t* from, std::size_t at) {
  Bits word;
  std::memcpy(&word, from + at / 8, sizeof word);
#if FR_X86_LANES == 16
  return _mm512_maskz_mov_ps(word, v);
#else
  const IVec own = 1 << lane_numbers();
  return (Vec)(((own & (kLanes == 4 ? word >> at % 8 : word)) == own) & (IVec)v);
#endif
}

FR_INLINE IVec load_bytes(const std::uint8_t* from) {
#if FR_X86_LANES == 16
  return (IVec)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)from));
#elif FR_X86_LANES == 8
  return (IVec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  return IVec{from[0], from[1], from[2], from[3]};
#endif
}

FR_INLINE void store_bytes(std::uint8_t* to, IVec v) {
#if FR_X86_LANES == 16
  _mm512_mask_cvtepi32_storeu_epi8(to, 0xffff, (__m512i)v);
#elif FR_X86_LANES == 8
  const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packus_epi16(words, words));
#else
  for (int i = 0; i < kLanes; ++i) to[i] = v[i];
#endif
}

typedef Half HalfVec __attribute__((vector_size(2 * kLanes)));

FR_INLINE Vec load(const Half* from, Index n = kLanes) {
  HalfVec v{};
  std::memcpy(&v, from, n * sizeof(Half));
  return (Vec)(__builtin_convertvector(v, UVec) << 16);
}

// Rounds to the nearest, and to even on a tie.
FR_INLINE void store(Half* to, Vec v, Index n) {
  const UVec word = (UVec)v, rounded = (word + 0x7fff + (word >> 16 & 1)) >> 16;
  const HalfVec narrow = __builtin_convertvector(v != v ? UVec{} + 0x7fc0 : rounded, HalfVec);
  std::memcpy(to, &narrow, n * sizeof(Half));
}
