// Unpacked weights times a tile of tokens. An instruction set with a matrix unit has its own.

template <class L>
struct ManyTokens {
  explicit ManyTokens(bool /* will_run */) {}

  LOWBIT_INLINE void multiply(int tokens, const TileWeights& weights, typename L::Places places,
                              const InputGroup* inputs, int64_t groups, const TileOutput& output,
                              Upcoming upcoming) const {
    multiply_tile_of<L, kTileTokens>(tokens, weights, places, Bytes{}, inputs, groups, output,
                                     upcoming);
  }
};
