// Exact int8 dot products for instruction sets that only multiply bytes into 16-bit pair sums.
// Needs pair_products (unsigned by signed), signed_pair_products and widen_pairs.

// Each 32-bit lane sums one row's biased levels times the activations of a group.
template <bool Narrow>
struct Dot;

// The lane's two 16-bit halves each sum 32 products. They wrap on the way, but start from minus the
// bias's share, and choose_scale keeps the true sums within 16 bits.
template <>
struct Dot<true> {
  static LOWBIT_INLINE int32_t start(int32_t first_pairs_sum, int32_t second_pairs_sum) {
    return static_cast<int32_t>((static_cast<uint32_t>(-32 * first_pairs_sum) & 0xffff) |
                                static_cast<uint32_t>(-32 * second_pairs_sum) << 16);
  }
  static LOWBIT_INLINE Ints add(Ints sums, Bytes levels, Ints quad) {
    return (Ints)((HalfWords)sums + pair_products(levels, (Bytes)quad));
  }
  static LOWBIT_INLINE Ints finish(Ints sums) { return widen_pairs((HalfWords)sums); }
};

template <>
struct Dot<false> {
  static LOWBIT_INLINE int32_t start(int32_t, int32_t) { return 0; }
  static LOWBIT_INLINE Ints add(Ints sums, Bytes levels, Ints quad) {
    return (Ints)((Words)sums +
                  (Words)widen_pairs(signed_pair_products(levels ^ 128, (Bytes)quad)));
  }
  static LOWBIT_INLINE Ints finish(Ints sums) { return sums; }
};

#include "products_by_quad.h"
