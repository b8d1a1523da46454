// 128-bit vectors, shared by all Arm targets.

constexpr int kLanes = 4;
constexpr int kVectorRegisters = 32;

#include "../../generic/vector.h"

LOWBIT_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
LOWBIT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return fused_multiply_add(a, b, c);
}
// Not fmax and fmin, which treat NaN otherwise than x86 does.
LOWBIT_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }
LOWBIT_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }

LOWBIT_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
LOWBIT_INLINE void store_halves(void* to, Floats value) { store(to, vcvt_f16_f32(value)); }

LOWBIT_INLINE Floats load_int8s(const int8_t* from) {
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from)));
  return to_floats(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
LOWBIT_INLINE Bytes to_int8s(const Ints* four) {
  return (Bytes)vuzp1q_s8((int8x16_t)vuzp1q_s16((int16x8_t)four[0], (int16x8_t)four[1]),
                          (int8x16_t)vuzp1q_s16((int16x8_t)four[2], (int16x8_t)four[3]));
}

LOWBIT_INLINE Bytes look_up(Bytes table, Bytes index) { return vqtbl1q_u8(table, index); }
LOWBIT_INLINE void pin(Ints& value) { asm volatile("" : "+w"(value)); }

// Arm multiplies signed by signed. Narrow levels are that even with their bias; wide ones drop it.
template <bool Narrow>
LOWBIT_INLINE int8x16_t signed_levels(Bytes levels) {
  return (int8x16_t)(Narrow ? levels : levels ^ 128);
}

LOWBIT_INLINE Ints add_quad_products(Ints sums, int8x16_t left, int8x16_t right);

template <bool Narrow>
struct Dot {
  static LOWBIT_INLINE int32_t start(int32_t first_pairs_sum, int32_t second_pairs_sum) {
    return Narrow ? -32 * (first_pairs_sum + second_pairs_sum) : 0;
  }
  static LOWBIT_INLINE Ints add(Ints sums, Bytes levels, Ints quad) {
    return add_quad_products(sums, signed_levels<Narrow>(levels), (int8x16_t)quad);
  }
  static LOWBIT_INLINE Ints finish(Ints sums) { return sums; }
};
