// 16 tokens times 32 rows on the matrix unit. Unpacked weights are already laid out as it reads
// them. It gives each part's exact sums; scaling them is the same vector code as everywhere.
//
// Tiles 0 and 1 hold the sums of the two panels, 2 the inputs, 3 and 4 the panels' levels.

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
    for (const int tile : {0, 1, 2, 3, 4}) {
      tiles.rows[tile] = tile <= 2 ? kTileTokens : L::kQuadsPerPart;
      tiles.row_bytes[tile] = tile == 2 ? 4 * L::kQuadsPerPart : kLineBytes;
    }
    publish(&tiles);
    _tile_loadconfig(&tiles);
  }
  ~ManyTokens() { _tile_release(); }

  LOWBIT_INLINE void prepare_block(uint8_t*) const {}

  // With fewer than 16 tokens, the tile's other rows hold whatever follows, and are not used.
  __attribute__((noinline)) void multiply(int tokens, const TileWeights& weights,
                                          typename L::Places places, const InputGroup* inputs,
                                          int64_t groups, const TileOutput& output,
                                          Upcoming upcoming) const {
    Floats totals[kTileTokens][kTileVectors] = {};
    Ints sums[kTileTokens][kTileVectors];
    const int64_t steps = groups * L::kParts;
    publish(weights.start(0));
    start_step(weights, inputs, tokens, 0);
    for (int64_t step = 0; step < steps; ++step) {
      _tile_stored(0, &sums[0][0], sizeof sums[0]);
      _tile_stored(1, &sums[0][1], sizeof sums[0]);
      publish(sums);
      // The unit works on the next step while the vectors scale this one.
      if (step + 1 < steps) start_step(weights, inputs, tokens, step + 1);
      const int64_t group = step / L::kParts;
      const int part = static_cast<int>(step % L::kParts);
      for (int64_t line = 0; part == 0 && line < upcoming.lines; ++line)
        prefetch(upcoming.start, (group * upcoming.lines + line) * kLineBytes);
      scale_sums(weights, places, inputs + group * tokens, tokens, group, part, sums, totals);
    }
    write_outputs<kTileVectors>(totals[0], tokens, 0, output);
  }

 private:
  static LOWBIT_INLINE void start_step(const TileWeights& weights, const InputGroup* inputs,
                                       int tokens, int64_t step) {
    const int64_t group = step / L::kParts;
    const int quad = static_cast<int>(step % L::kParts) * L::kQuadsPerPart;
    const int64_t at = L::Places::block_at(group) + L::Places::codes_at() + L::lines_at(quad, 0);
    _tile_zero(0);
    _tile_zero(1);
    _tile_loadd(2, inputs[group * tokens].values + 4 * quad, sizeof(InputGroup));
    _tile_loadd(3, weights.start(0) + at, kLineBytes);
    _tile_loadd(4, weights.start(1) + at, kLineBytes);
    _tile_dpbsud(0, 2, 3);
    _tile_dpbsud(1, 2, 4);
  }

  static LOWBIT_INLINE void scale_sums(const TileWeights& weights, typename L::Places places,
                                       const InputGroup* inputs, int tokens, int64_t group,
                                       int part, const Ints (&sums)[kTileTokens][kTileVectors],
                                       Floats (&totals)[kTileTokens][kTileVectors]) {
    const bool has_minimum = places.has_minimum();
    Floats scales[kTileVectors], minimums[kTileVectors] = {};
    LOWBIT_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      const uint8_t* block = weights.start(vector) + places.block_at(group);
      scales[vector] = places.scales(block, group, part, 0);
      if (has_minimum) minimums[vector] = places.minimums(block, group, part, 0, scales[vector]);
    }
    for (int token = 0; token < tokens; ++token) {
      const InputGroup& input = inputs[token];
      LOWBIT_UNROLL
      for (int vector = 0; vector < kTileVectors; ++vector) {
        Floats total = fused_multiply_add(to_floats(sums[token][vector] + input.dot_start[part]),
                                          scales[vector] * input.scale, totals[token][vector]);
        if (has_minimum)
          total = fused_multiply_add(minimums[vector], input_total<L::kParts>(input, part), total);
        totals[token][vector] = total;
      }
    }
  }
};
