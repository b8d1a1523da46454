// Unpacked weights times a tile of tokens. An instruction set may have its own.

template <class L>
struct ManyTokens {
  // Whether levels are unpacked as they are, or biased to unsigned bytes.
  static constexpr bool kSignedLevels = false;

  explicit ManyTokens(const Format&) {}

  // May rewrite a block that has just been unpacked.
  LOWBIT_INLINE void prepare_block(uint8_t*) const {}

  LOWBIT_INLINE void multiply(int tokens, const TileWeights& weights, typename L::Places places,
                              const InputGroup* inputs, int64_t groups, const TileOutput& output,
                              Upcoming& upcoming) const {
    multiply_tile_of<L, kTileTokens>(tokens, weights, places, Bytes{}, inputs, groups, output,
                                     upcoming);
  }
};
