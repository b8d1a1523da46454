// The step of a tile for instruction sets whose Dot takes one quad, repeated across a vector.

constexpr int kQuadsAtOnce = 1;

template <bool Narrow, int Tokens, int Vectors, class Input>
LOWBIT_INLINE void add_products(Ints (&sums)[Tokens][Vectors],
                                const Bytes (&levels)[kQuadsAtOnce][Vectors], const Input* inputs,
                                int quad) {
  LOWBIT_UNROLL
  for (int token = 0; token < Tokens; ++token) {
    const Ints repeated = splat_int(load<int32_t>(inputs[token].values + 4 * quad));
    LOWBIT_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      sums[token][vector] = Dot<Narrow>::add(sums[token][vector], levels[0][vector], repeated);
      pin(sums[token][vector]);
    }
  }
}

template <class Sums>
LOWBIT_INLINE void rearrange(Sums&) {}
