// Two products for one multiply, by Winograd's identity (1968). For levels w and inputs x,
//
//   w0 x0 + w1 x1 = (x0 + w1 + 128) (x1 + w0) - (x0 + 128) x1 - (w1 + 128) w0
//
// where the second term belongs to the token and the third to the row, so that each is computed
// once. The sums are the same integers as ever. It trades a multiply for two byte additions, which
// pays on CPUs with vector pipes that add but cannot multiply, such as Zen 4's. Leaving a quarter
// of the quads unpaired loads both kinds of pipe evenly.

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

// Unpacked weights whose pairs hold w0 and w1 + 128, with each row's term beside the scales.
template <int Parts>
struct Paired : Layout<8, true, Parts, UnpackedGeometry<Parts>> {
  using Places = UnpackedGeometry<Parts>;
  static constexpr int kRuns = kQuads / Parts / kRunQuads;

  static LOWBIT_INLINE void prepare_block(uint8_t* block) {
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
};

template <int Parts>
class PartSums<Paired<Parts>> {
 public:
  template <int Tokens>
  LOWBIT_INLINE void compute(Ints (&sums)[Tokens][kTileVectors], const TileWeights&,
                             const uint8_t* const (&codes)[kTileVectors], Bytes,
                             const InputGroup* inputs, int part, int64_t) {
    using Places = typename Paired<Parts>::Places;
    constexpr int kRuns = Paired<Parts>::kRuns;
    LOWBIT_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      const uint8_t* starts = codes[vector] - Places::codes_at() + Places::kStartsAt;
      const Ints of_rows = load<Ints>(starts + Places::scales_at(part, 0));
      LOWBIT_UNROLL
      for (int token = 0; token < Tokens; ++token)
        sums[token][vector] = of_rows + inputs[token].dot_start[kPairedStartsAt + part];
    }
    LOWBIT_UNROLL
    for (int step = 0; step < kRuns * kRunPairs; ++step) {
      const int run = (part * kRuns + step / kRunPairs) * kRunQuads, pair = step % kRunPairs;
      add_step(sums, codes, inputs, run + 2 * pair, pair > 0, run + 2 * kRunPairs + pair - 1);
    }
  }

 private:
  // One pair and perhaps one single quad, token by token, so that the pipes see an even mix.
  template <int Tokens>
  static LOWBIT_INLINE void add_step(Ints (&sums)[Tokens][kTileVectors],
                                     const uint8_t* const (&codes)[kTileVectors],
                                     const InputGroup* inputs, int pair, bool has_single,
                                     int single) {
    Ints firsts[kTileVectors], seconds[kTileVectors], singles[kTileVectors];
    load_quad(firsts, codes, pair);
    load_quad(seconds, codes, pair + 1);
    if (has_single) load_quad(singles, codes, single);
    LOWBIT_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      const Bytes first = repeated(inputs[token], pair), second = repeated(inputs[token], pair + 1);
      LOWBIT_UNROLL
      for (int vector = 0; vector < kTileVectors; ++vector) {
        add(sums[token][vector], first + (Bytes)seconds[vector], second + (Bytes)firsts[vector]);
      }
      // To a token whose sums are not waiting for the last addition.
      const int other = (token + Tokens / 2) % Tokens;
      LOWBIT_UNROLL
      for (int vector = 0; has_single && vector < kTileVectors; ++vector) {
        add(sums[other][vector], (Bytes)singles[vector], repeated(inputs[other], single));
      }
    }
  }

  static LOWBIT_INLINE void load_quad(Ints (&levels)[kTileVectors],
                                      const uint8_t* const (&codes)[kTileVectors], int quad) {
    LOWBIT_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      levels[vector] = load<Ints>(codes[vector] + quad * kLineBytes);
      pin(levels[vector]);
    }
  }
  static LOWBIT_INLINE Bytes repeated(const InputGroup& input, int quad) {
    return (Bytes)splat_int(load<int32_t>(input.values + 4 * quad));
  }
  static LOWBIT_INLINE void add(Ints& sums, Bytes unsigned_bytes, Bytes signed_bytes) {
    sums = add_quad_products(sums, unsigned_bytes, (Ints)signed_bytes);
    pin(sums);
  }
};

// No CPU reports its pipes, so both tiles are timed, which takes a moment. With the pipes,
// pairs take 0.75 of the time, or just as long while another thread shares the core. Without them
// they issue 1.4 times the instructions.
inline bool is_pairing_quicker() {
  using Plain = Layout<4, true, 1>::Unpacked;
  constexpr int kGroups = 8, kTrials = 32;
  alignas(64) const uint8_t panel[Plain::Places::panel_bytes(kGroups)] = {};
  const InputGroup inputs[kGroups * kTileTokens] = {};
  float values[kTileTokens * kTileRows];
  const auto time = [&](auto tile) {
    const auto start = std::chrono::steady_clock::now();
    tile(TileWeights(panel, 0, 0, kTileRows), {false}, Bytes{}, inputs, kGroups,
         {values, kTileRows, nullptr, kTileRows, false}, {});
    asm volatile("" : : "r"(values) : "memory");
    return std::chrono::steady_clock::now() - start;
  };
  int wins = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const auto plain = time(multiply_tile<Plain, kTileTokens>);
    wins += time(multiply_tile<Paired<1>, kTileTokens>) < plain * 1.15;
  }
  return 2 * wins > kTrials;
}

// LOWBIT_PAIRING=0 or 1 lets tests and benchmarks run either tile on any CPU.
inline bool prefers_pairing() {
  static const char* const forced = std::getenv("LOWBIT_PAIRING");
  static const bool prefers = forced ? std::strcmp(forced, "0") != 0 : is_pairing_quicker();
  return prefers;
}

template <class L>
class ManyTokens {
 public:
  ManyTokens(const Format& format, bool will_run)
      : paired_(will_run && can_pair(format) && prefers_pairing()) {}

  LOWBIT_INLINE void prepare_block([[maybe_unused]] uint8_t* block) const {
    if constexpr (kMayPair) {
      if (paired_) Paired<L::kParts>::prepare_block(block);
    }
  }

  LOWBIT_INLINE void multiply(int tokens, const TileWeights& weights, typename L::Places places,
                              const InputGroup* inputs, int64_t groups, const TileOutput& output,
                              Upcoming upcoming) const {
    if constexpr (kMayPair) {
      if (paired_) {
        return multiply_tile_of<Paired<L::kParts>, kTileTokens>(tokens, weights, places, Bytes{},
                                                                inputs, groups, output, upcoming);
      }
    }
    // Without the loop's test for a minimum, totals stay in registers, and prompts gain 5%.
    if (tokens == kTileTokens && !places.has_minimum()) {
      return multiply_tile<L, kTileTokens, false>(weights, places, Bytes{}, inputs, groups, output,
                                                  upcoming);
    }
    multiply_tile_of<L, kTileTokens>(tokens, weights, places, Bytes{}, inputs, groups, output,
                                     upcoming);
  }

 private:
  static constexpr bool kMayPair = L::kNarrow && L::kParts <= 2;
  const bool paired_;
};
