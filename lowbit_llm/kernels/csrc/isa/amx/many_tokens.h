// 16 tokens times 32 rows on the matrix unit. Unpacked weights are already laid out as it reads
// them. It gives each part's exact sums; scaling them is the same vector code as everywhere.
//
// Tiles are not renamed, and a stored one takes long to arrive. So steps take turns with two sets of
// them, and the vectors scale the last run of steps while the unit works on the next.
// Tiles 0 to 3 hold two steps' sums of the two panels, 4 and 5 their inputs, 6 and 7 the levels.

#ifndef LOWBIT_RUN
#define LOWBIT_RUN 4
#endif

struct alignas(64) TileConfiguration {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// GCC's tile intrinsics do not tell the compiler which memory they touch.
LOWBIT_INLINE void publish(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

template <class L>
class ManyTokens {
 public:
  explicit ManyTokens(const Format&) {
    TileConfiguration tiles;
    for (int tile = 0; tile < 8; ++tile) {
      tiles.rows[tile] = tile < 6 ? kTileTokens : L::kQuadsPerPart;
      tiles.row_bytes[tile] = tile == 4 || tile == 5 ? 4 * L::kQuadsPerPart : kLineBytes;
    }
    publish(&tiles);
    _tile_loadconfig(&tiles);
  }
  ~ManyTokens() { _tile_release(); }

  // The unit takes signed levels, which spares the vectors from cancelling the bias.
  LOWBIT_INLINE void prepare_block(uint8_t* block) const {
    LOWBIT_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      uint8_t* line = block + L::Places::codes_at() + quad * kLineBytes;
      store(line, load<Bytes>(line) - static_cast<uint8_t>(level_bias(L::kNarrow)));
    }
  }

  // With fewer than 16 tokens, the tile's other rows hold whatever follows, and are not used.
  LOWBIT_INLINE void multiply(int tokens, const TileWeights& weights, typename L::Places places,
                              const InputGroup* inputs, int64_t groups, const TileOutput& output,
                              Upcoming upcoming) const {
    const Pass pass{tokens, weights.start(0), weights.start(1), inputs, groups * L::kParts};
    places.has_minimum() ? run<true>(pass, output, upcoming) : run<false>(pass, output, upcoming);
  }

 private:
  static constexpr int kRun = LOWBIT_RUN;
  using Sums = Ints[kTileVectors][kTileTokens];
  using Totals = Floats[kTileTokens][kTileVectors];

  // A step is one part of one group.
  struct Pass {
    int tokens;
    const uint8_t* panels[kTileVectors];
    const InputGroup* inputs;
    int64_t steps;

    LOWBIT_INLINE const uint8_t* block(int vector, uint64_t step) const {
      return panels[vector] + L::Places::block_at(step / L::kParts);
    }
    LOWBIT_INLINE const InputGroup* group(uint64_t step) const {
      return inputs + step / L::kParts * tokens;
    }
  };

  template <bool HasMinimum>
  static __attribute__((noinline)) void run(const Pass pass, const TileOutput& output,
                                            const Upcoming upcoming) {
    Totals totals = {};
    Sums sums[2][kRun];
    publish(pass.panels[0]);
    start_step(pass, 0, false);
    int64_t scaled = 0, line = 0;
    for (int64_t first = 0; first < pass.steps; first += kRun) {
      const int set = first / kRun % 2;
      LOWBIT_UNROLL
      for (int within = 0; within < kRun; ++within) {
        const int64_t step = first + within;
        if (step + 1 < pass.steps) start_step(pass, step + 1, within % 2 == 0);
        if (step < pass.steps) store_sums(sums[set][within], within % 2 == 1);
        for (int64_t i = 0; step % L::kParts == 0 && i < upcoming.lines; ++i)
          prefetch(upcoming.start, line++ * kLineBytes);
        if (first == 0) continue;
        constexpr int kShare = kTileTokens / kRun;
        scale_sums<HasMinimum, kRun>(pass, scaled, within * kShare,
                                     std::min(pass.tokens, (within + 1) * kShare), sums[1 - set],
                                     totals);
      }
      scaled = first;
    }
    const Sums* last = sums[scaled / kRun % 2];
    if (pass.steps - scaled == kRun) {
      scale_sums<HasMinimum, kRun>(pass, scaled, 0, pass.tokens, last, totals);
    } else {
      for (; scaled < pass.steps; ++scaled)
        scale_sums<HasMinimum, 1>(pass, scaled, 0, pass.tokens, last++, totals);
    }
    write_outputs<kTileVectors>(totals[0], pass.tokens, 0, output);
  }

// The intrinsics need their tiles' numbers as literals.
#define LOWBIT_START_STEP(left, right, inputs)                        \
  _tile_zero(left);                                                   \
  _tile_zero(right);                                                  \
  _tile_loadd(inputs, pass.group(step)->values + 4 * quad, sizeof(InputGroup)); \
  _tile_loadd(6, pass.block(0, step) + at, kLineBytes);               \
  _tile_dpbssd(left, inputs, 6);                                      \
  _tile_loadd(7, pass.block(1, step) + at, kLineBytes);               \
  _tile_dpbssd(right, inputs, 7)

  static LOWBIT_INLINE void start_step(const Pass& pass, uint64_t step, bool is_odd) {
    const int quad = static_cast<int>(step % L::kParts) * L::kQuadsPerPart;
    const int64_t at = L::Places::codes_at() + L::lines_at(quad, 0);
    if (is_odd) {
      LOWBIT_START_STEP(2, 3, 5);
    } else {
      LOWBIT_START_STEP(0, 1, 4);
    }
  }
#undef LOWBIT_START_STEP

  static LOWBIT_INLINE void store_sums(Sums& sums, bool is_odd) {
    publish(sums);
    if (is_odd) {
      _tile_stored(2, sums[0], sizeof(Ints));
      _tile_stored(3, sums[1], sizeof(Ints));
    } else {
      _tile_stored(0, sums[0], sizeof(Ints));
      _tile_stored(1, sums[1], sizeof(Ints));
    }
    publish(sums);
  }

  // Adds so many steps from `first` on to the totals of tokens [begin, end).
  template <bool HasMinimum, int Steps>
  static LOWBIT_INLINE void scale_sums(const Pass& pass, uint64_t first, int begin, int end,
                                       const Sums* sums, Totals& totals) {
    using Places = typename L::Places;
    Floats scales[Steps][kTileVectors];
    LOWBIT_UNROLL
    for (int at = 0; at < Steps * kTileVectors; ++at) {
      const uint64_t step = first + at / kTileVectors;
      scales[at / kTileVectors][at % kTileVectors] =
          Places::scales(pass.block(at % kTileVectors, step), 0, step % L::kParts, 0);
    }
    for (int token = begin; token < end; ++token) {
      Floats own[kTileVectors] = {totals[token][0], totals[token][1]};
      LOWBIT_UNROLL
      for (int at = 0; at < Steps * kTileVectors; ++at) {
        const int within = at / kTileVectors, vector = at % kTileVectors;
        const int part = (first + within) % L::kParts;
        const InputGroup& input = pass.group(first + within)[token];
        own[vector] = fused_multiply_add(to_floats(sums[within][vector][token]),
                                         scales[within][vector] * input.scale, own[vector]);
        if (!HasMinimum) continue;
        const Floats minimums = Places::minimums(pass.block(vector, first + within), 0, part, 0, {});
        own[vector] = fused_multiply_add(minimums, input_total<L::kParts>(input, part), own[vector]);
      }
      totals[token][0] = own[0], totals[token][1] = own[1];
    }
  }
};
