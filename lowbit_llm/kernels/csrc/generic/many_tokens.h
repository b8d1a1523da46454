// Unpacked weights times a tile of tokens. An instruction set may have its own.

LOWBIT_INLINE void prepare_for_many_tokens(const Format&, InputGroup&) {}

template <class L>
struct ManyTokens {
  ManyTokens(const Format&, bool /* will_run */) {}

  // May rewrite a block that has just been unpacked.
  LOWBIT_INLINE void prepare_block(uint8_t*) const {}

  LOWBIT_INLINE void multiply(int tokens, const TileWeights& weights, typename L::Places places,
                              const InputGroup* inputs, int64_t groups, const TileOutput& output,
                              Upcoming upcoming) const {
    multiply_tile_of<L, kTileTokens>(tokens, weights, places, Bytes{}, inputs, groups, output,
                                     upcoming);
  }
};
