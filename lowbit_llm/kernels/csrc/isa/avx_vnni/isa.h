// Alder Lake and later: 256-bit vectors with int8 dot products.
#include "../x86.h"

LOWBIT_BEGIN_TARGET("avx2,fma,f16c,avxvnni")
namespace {

#include "../avx2/operations.h"

constexpr int kTileTokens = 6;
constexpr int kDirectTokens = 6;

LOWBIT_INLINE Ints add_quad_products(Ints sums, Bytes unsigned_bytes, Ints signed_bytes) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)unsigned_bytes,
                                       (__m256i)signed_bytes);
}

#include "../../generic/dot_quads.h"

}  // namespace
