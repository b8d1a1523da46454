// Any 64-bit Arm CPU.
#include <arm_neon.h>

LOWBIT_BEGIN_BASELINE
namespace {

#include "operations.h"

constexpr int kTileTokens = 4;
constexpr int kDirectTokens = 4;

// Inputs stay within +-127, so a pair of products fits 16 bits.
LOWBIT_INLINE Ints add_quad_products(Ints sums, int8x16_t left, int8x16_t right) {
  return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)),
                                      vmull_high_s8(left, right)));
}

#include "../../generic/products_by_quad.h"

}  // namespace
