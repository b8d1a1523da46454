// VNNI's dot products, shared with AMX.

#include "../avx512/operations.h"

LOWBIT_INLINE Ints add_quad_products(Ints sums, Bytes unsigned_bytes, Ints signed_bytes) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

#include "../../generic/dot_quads.h"
