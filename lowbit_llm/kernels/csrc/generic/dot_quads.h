// Exact int8 dot products for instruction sets that sum four products into 32 bits.
// Needs add_quad_products (unsigned by signed).

// Each lane sums one row's biased levels times the activations of a group.
template <bool Narrow>
struct Dot {
  static LOWBIT_INLINE int32_t start(int32_t first_pairs_sum, int32_t second_pairs_sum) {
    return (Narrow ? -32 : -128) * (first_pairs_sum + second_pairs_sum);
  }
  static LOWBIT_INLINE Ints add(Ints sums, Bytes levels, Ints quad) {
    return add_quad_products(sums, levels, quad);
  }
  static LOWBIT_INLINE Ints finish(Ints sums) { return sums; }
};

#include "products_by_quad.h"
