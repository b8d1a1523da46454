// AVX2's dot products.

LOWBIT_INLINE HalfWords pair_products(Bytes unsigned_bytes, Bytes signed_bytes) {
  return (HalfWords)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
}
// Moving the left side's signs to the right keeps a pair's sum below the instruction's saturation.
LOWBIT_INLINE HalfWords signed_pair_products(Bytes left, Bytes right) {
  return pair_products((Bytes)_mm256_abs_epi8((__m256i)left),
                       (Bytes)_mm256_sign_epi8((__m256i)right, (__m256i)left));
}
LOWBIT_INLINE Ints widen_pairs(HalfWords sums) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

#include "../../generic/dot_pairs.h"
