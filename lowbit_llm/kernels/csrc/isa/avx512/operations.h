// 512-bit vectors, shared by AVX-512 with and without VNNI, and AMX.

constexpr int kLanes = 16;
constexpr int kVectorRegisters = 32;

#include "../../generic/vector.h"

LOWBIT_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
LOWBIT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return fused_multiply_add(a, b, c);
}
LOWBIT_INLINE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
LOWBIT_INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }

LOWBIT_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
LOWBIT_INLINE void store_halves(void* to, Floats value) {
  store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

LOWBIT_INLINE Floats load_int8s(const int8_t* from) {
  return to_floats((Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)));
}
LOWBIT_INLINE Bytes to_int8s(const Ints* four) {
  // Packing works within 128-bit quarters, which leaves the quads out of order.
  const __m512i packed = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)four[0], (__m512i)four[1]),
                                            _mm512_packs_epi32((__m512i)four[2], (__m512i)four[3]));
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Bytes)_mm512_permutexvar_epi32((__m512i)order, packed);
}

LOWBIT_INLINE Bytes look_up(Bytes table, Bytes index) {
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}
LOWBIT_INLINE void pin([[maybe_unused]] Ints& value) { LOWBIT_PIN(value); }
