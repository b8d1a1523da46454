// Graviton 3 and later. smmla multiplies two tokens by two rows, over eight inputs.
#include <arm_neon.h>

#if defined(__clang__)
LOWBIT_BEGIN_TARGET("dotprod,i8mm")
#else
LOWBIT_BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")
#endif
namespace {

#include "../neon/operations.h"
#include "../neon_dotprod/products.h"

constexpr int kTileTokens = 8;
constexpr int kDirectTokens = 8;

// Swaps the upper half of `first` with the lower half of `second`.
template <class Vector>
LOWBIT_INLINE void transpose_halves(Vector& first, Vector& second) {
  const int64x2_t a = (int64x2_t)first, b = (int64x2_t)second;
  first = (Vector)vzip1q_s64(a, b);
  second = (Vector)vzip2q_s64(a, b);
}

// A pair of tokens' sums become rows 0 and 1 of both tokens, and rows 2 and 3 of both.
template <int Tokens, int Vectors>
LOWBIT_INLINE void rearrange(Ints (&sums)[Tokens][Vectors]) {
  LOWBIT_UNROLL
  for (int token = 0; token + 1 < Tokens; token += 2) {
    LOWBIT_UNROLL
    for (int vector = 0; vector < Vectors; ++vector)
      transpose_halves(sums[token][vector], sums[token + 1][vector]);
  }
}

LOWBIT_INLINE void add_matrix_products(Ints& sums, int8x16_t tokens, int32x4_t rows) {
  asm volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(tokens), "w"(rows));
}

template <bool Narrow, int Tokens, int Vectors, class Input>
LOWBIT_INLINE void add_products(Ints (&sums)[Tokens][Vectors],
                                const Bytes (&levels)[kQuadsAtOnce][Vectors], const Input* inputs,
                                int quad) {
  constexpr int kLast = Tokens - 1;
  if constexpr (Tokens % 2 == 1)
    add_token_products<Narrow>(sums[kLast], levels, inputs[kLast].values + 4 * quad);
  int32x4x2_t rows[2][Vectors];  // [eight inputs][vector]: rows 0 and 1, then rows 2 and 3
  LOWBIT_UNROLL
  for (int index = 0; index < 2 * Vectors; ++index) {
    const int half = index / Vectors, vector = index % Vectors;
    rows[half][vector] = vzipq_s32((int32x4_t)signed_levels<Narrow>(levels[2 * half][vector]),
                                   (int32x4_t)signed_levels<Narrow>(levels[2 * half + 1][vector]));
  }
  LOWBIT_UNROLL
  for (int token = 0; token < kLast; token += 2) {
    int8x16_t pair[2] = {vld1q_s8(inputs[token].values + 4 * quad),
                         vld1q_s8(inputs[token + 1].values + 4 * quad)};
    transpose_halves(pair[0], pair[1]);
    LOWBIT_UNROLL
    for (int index = 0; index < 2 * Vectors; ++index) {
      const int half = index / Vectors, vector = index % Vectors;
      add_matrix_products(sums[token][vector], pair[half], rows[half][vector].val[0]);
      add_matrix_products(sums[token + 1][vector], pair[half], rows[half][vector].val[1]);
    }
  }
}

}  // namespace
