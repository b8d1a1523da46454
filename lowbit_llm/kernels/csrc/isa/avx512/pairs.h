// AVX-512's dot products without VNNI.

LOWBIT_INLINE HalfWords pair_products(Bytes unsigned_bytes, Bytes signed_bytes) {
  return (HalfWords)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
}
// Moving the left side's signs to the right keeps a pair's sum below the instruction's saturation.
LOWBIT_INLINE HalfWords signed_pair_products(Bytes left, Bytes right) {
  const __mmask64 is_negative = _mm512_movepi8_mask((__m512i)left);
  return pair_products((Bytes)_mm512_abs_epi8((__m512i)left),
                       (Bytes)_mm512_mask_sub_epi8((__m512i)right, is_negative,
                                                   _mm512_setzero_si512(), (__m512i)right));
}
LOWBIT_INLINE Ints widen_pairs(HalfWords sums) {
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}

#include "../../generic/dot_pairs.h"
