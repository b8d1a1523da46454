// Two products for one multiply, by Winograd's identity (1968). For levels w and inputs x,
//
//   w0 x0 + w1 x1 = (x0 + w1 + 128) (x1 + w0) - (x0 + 128) x1 - (w1 + 128) w0
//
// where the second term belongs to the token and the third to the row, so that each is computed
// once. The sums are the same integers as ever. It trades a multiply for two byte additions, which
// pays on CPUs with vector pipes that add but cannot multiply, as Zen 4 and 5 have. Leaving a
// quarter of the quads unpaired loads both kinds of pipe evenly.

// A format that can pair has at most two parts, which leaves the rest of `dot_start` free.
constexpr int kPairedStartsAt = kMostParts / 2;

inline bool can_pair(const Format& format) { return format.headroom > 1; }

LOWBIT_INLINE void prepare_for_many_tokens(const Format& format, InputGroup& rounded) {
  if (!can_pair(format)) return;
  const Ints quads = load<Ints>(rounded.values), paired = is_paired(lane_numbers());
  const Ints firsts = (lane_numbers() & 1) == 0 ? (Ints)((Bytes)quads + 128) : Ints{};
  const Ints biases = (Ints)(Bytes{} + kNarrowBound);
  const Ints terms = add_quad_products(Ints{}, (Bytes)(paired ? firsts : biases),
                                       paired ? swap_lanes<1>(quads) : quads);
  Ints runs = terms + swap_lanes<4>(terms);
  runs += swap_lanes<2>(runs);
  runs += swap_lanes<1>(runs);
  int32_t* starts = rounded.dot_start + kPairedStartsAt;
  starts[0] = -runs[0] - (format.parts == 1 ? runs[kRunQuads] : 0);
  starts[1] = -runs[kRunQuads];
}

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
  ManyTokens(const Format& format, bool will_run)
      : paired_(will_run && can_pair(format) && kTunedForAmd) {}

  LOWBIT_INLINE void prepare_block([[maybe_unused]] uint8_t* block) const {
    if constexpr (kMayPair) {
      if (paired_) pair_block<L::kParts>(block);
    }
  }

  LOWBIT_INLINE void multiply(int tokens, const TileWeights& weights, typename L::Places places,
                              const InputGroup* inputs, int64_t groups, const TileOutput& output,
                              Upcoming upcoming) const {
    if (!paired_ && tokens < kTileTokens) {
      return multiply_tile_of<L, kTileTokens - 1>(tokens, weights, places, Bytes{}, inputs, groups,
                                                  output, upcoming);
    }
    if constexpr (L::kParts <= kMostPartsWithMinimum) {
      if (places.has_minimum())
        return multiply_ordered<true>(tokens, weights.start(0), inputs, groups, output, upcoming);
    }
    multiply_ordered<false>(tokens, weights.start(0), inputs, groups, output, upcoming);
  }

 private:
  template <bool HasMinimum, class... Arguments>
  LOWBIT_INLINE void multiply_ordered(const Arguments&... arguments) const {
    if constexpr (kMayPair) {
      if (paired_) return multiply_paired<L::kParts, HasMinimum>(arguments...);
    }
    multiply_ordered_tile<PlainGroup<L::kParts, kTileTokens>, HasMinimum>(arguments...);
  }

  static constexpr bool kMayPair = L::kNarrow && L::kParts <= 2;
  const bool paired_;
};
