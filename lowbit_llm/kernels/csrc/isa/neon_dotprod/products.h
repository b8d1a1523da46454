// sdot takes its quad from a lane, so one load of 16 inputs serves four steps.

constexpr int kQuadsAtOnce = 4;

LOWBIT_INLINE Ints add_quad_products(Ints sums, int8x16_t left, int8x16_t right) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(left), "w"(right));
  return sums;
}

template <int Lane>
LOWBIT_INLINE void add_lane_products(Ints& sums, int8x16_t levels, int8x16_t inputs) {
  asm("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sums) : "w"(levels), "w"(inputs), "i"(Lane));
}

template <bool Narrow, int Vectors>
LOWBIT_INLINE void add_token_products(Ints (&sums)[Vectors],
                                      const Bytes (&levels)[kQuadsAtOnce][Vectors],
                                      const int8_t* inputs) {
  const int8x16_t quads = vld1q_s8(inputs);
  LOWBIT_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    add_lane_products<0>(sums[vector], signed_levels<Narrow>(levels[0][vector]), quads);
    add_lane_products<1>(sums[vector], signed_levels<Narrow>(levels[1][vector]), quads);
    add_lane_products<2>(sums[vector], signed_levels<Narrow>(levels[2][vector]), quads);
    add_lane_products<3>(sums[vector], signed_levels<Narrow>(levels[3][vector]), quads);
    pin(sums[vector]);
  }
}
