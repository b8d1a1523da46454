// Graviton 2, Apple silicon, and most Arm CPUs since 2018.
#include <arm_neon.h>

// The new instructions are written as assembly: compilers disagree on when their intrinsics exist.
#if defined(__clang__)
LOWBIT_BEGIN_TARGET("dotprod")
#else
LOWBIT_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace {

#include "../neon/operations.h"
#include "products.h"

constexpr int kTileTokens = 4;
constexpr int kDirectTokens = 4;

template <bool Narrow, int Tokens, int Vectors, class Input>
LOWBIT_INLINE void add_products(Ints (&sums)[Tokens][Vectors],
                                const Bytes (&levels)[kQuadsAtOnce][Vectors], const Input* inputs,
                                int quad) {
  LOWBIT_UNROLL
  for (int token = 0; token < Tokens; ++token)
    add_token_products<Narrow>(sums[token], levels, inputs[token].values + 4 * quad);
}

template <class Sums>
LOWBIT_INLINE void rearrange(Sums&) {}

}  // namespace
