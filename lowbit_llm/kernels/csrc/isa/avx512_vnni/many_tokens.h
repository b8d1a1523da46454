// Unpacked weights times a tile of tokens, plainly or with the pairs of paired_inputs.h.

// Makes the pairs of an unpacked block hold w0 and w1 + 128, and puts each row's term by its scale.
template <int Parts>
LOWBIT_INLINE void pair_block(uint8_t* block) {
  using Places = UnpackedGeometry<Parts>;
  constexpr int kRuns = kQuads / Parts / kRunQuads;
  for (int part = 0; part < Parts; ++part) {
    Ints terms = {};
    LOWBIT_UNROLL
    for (int pair = 0; pair < kRuns * kRunPairs; ++pair) {
      const int quad = (part * kRuns + pair / kRunPairs) * kRunQuads + pair % kRunPairs * 2;
      uint8_t* lines = block + Places::codes_at() + quad * kLineBytes;
      const Bytes first = load<Bytes>(lines) - kNarrowBound;
      const Bytes second = load<Bytes>(lines + kLineBytes) + uint8_t{128 - kNarrowBound};
      store(lines, first);
      store(lines + kLineBytes, second);
      terms = add_quad_products(terms, second, (Ints)first);
    }
    store(block + Places::kStartsAt + Places::scales_at(part, 0), -terms);
  }
}

#include "ordered_tile.h"

template <class L>
class ManyTokens {
 public:
  static constexpr bool kSignedLevels = false;

  explicit ManyTokens(const Format& format) : paired_(can_pair(format) && kTunedForAmd) {}

  LOWBIT_INLINE void prepare_block([[maybe_unused]] uint8_t* block) const {
    if constexpr (kMayPair) {
      if (paired_) pair_block<L::kParts>(block);
    }
  }

  LOWBIT_INLINE void multiply(int tokens, const TileWeights& weights, typename L::Places places,
                              const InputGroup* inputs, int64_t groups, const TileOutput& output,
                              Upcoming& upcoming) const {
    if (!paired_ && tokens < kTileTokens) {
      return multiply_tile_of<L, kTileTokens - 1>(tokens, weights, places, Bytes{}, inputs, groups,
                                                  output, upcoming);
    }
    if (places.has_minimum())
      return multiply_ordered<true>(tokens, weights.start(0), inputs, groups, output, upcoming);
    multiply_ordered<false>(tokens, weights.start(0), inputs, groups, output, upcoming);
  }

 private:
  template <bool HasMinimum, class... Arguments>
  LOWBIT_INLINE void multiply_ordered(Arguments&&... arguments) const {
    if constexpr (kMayPair) {
      if (paired_) return multiply_paired<L::kParts, HasMinimum>(arguments...);
    }
    multiply_ordered_tile<PlainGroup<L::kParts, kTileTokens>, HasMinimum>(arguments...);
  }

  static constexpr bool kMayPair = L::kNarrow && L::kParts <= 2;
  const bool paired_;
};
