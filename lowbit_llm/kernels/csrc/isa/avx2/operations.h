// 256-bit vectors, shared by AVX2 and AVX-VNNI.

constexpr int kLanes = 8;
constexpr int kVectorRegisters = 16;

#include "../../generic/vector.h"

LOWBIT_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
LOWBIT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return fused_multiply_add(a, b, c);
}
LOWBIT_INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
LOWBIT_INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }

LOWBIT_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
LOWBIT_INLINE void store_halves(void* to, Floats value) {
  store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

LOWBIT_INLINE Floats load_int8s(const int8_t* from) {
  return to_floats(
      (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
LOWBIT_INLINE Bytes to_int8s(const Ints* four) {
  // Packing works within 128-bit halves, which leaves the quads out of order.
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)four[0], (__m256i)four[1]),
                                            _mm256_packs_epi32((__m256i)four[2], (__m256i)four[3]));
  return (Bytes)_mm256_permutevar8x32_epi32(packed, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7});
}

LOWBIT_INLINE Bytes look_up(Bytes table, Bytes index) {
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}
LOWBIT_INLINE void pin([[maybe_unused]] Ints& value) { LOWBIT_PIN(value); }
