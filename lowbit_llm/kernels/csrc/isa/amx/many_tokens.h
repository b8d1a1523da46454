// 16 tokens times 32 rows on the matrix unit. Unpacked weights are already laid out as it reads
// them. It gives each part's exact sums, and scaling them has the same bits as everywhere.
//
// While the unit works, the CPU runs one 512-bit float instruction per cycle instead of two.
// Scaling takes three per vector, and that is the limit, so all else is arranged to hide behind it:
// the unit multiplies two steps ahead of the scaling, and its sums are stored one step ahead.

template <class L>
class ManyTokens {
 public:
  static constexpr bool kSignedLevels = true;

  // Tiles 0 and 1 hold the sums of the two panels, 2 the inputs, 3 and 4 the panels' levels.
  explicit ManyTokens(const Format&) : registers_{kSums, kSums, kInputs, kLevels, kLevels} {}

  LOWBIT_INLINE void prepare_block(uint8_t*) const {}

  LOWBIT_INLINE void multiply(int tokens, const TileWeights& weights, typename L::Places places,
                              const InputGroup* inputs, int64_t groups, const TileOutput& output,
                              Upcoming& upcoming) const {
    (places.has_minimum() ? run<true> : run<false>)(weights.start(0), inputs, tokens, groups,
                                                    output, upcoming.prefetcher);
  }

 private:
  using Places = typename L::Places;
  using Sums = Ints[kTileTokens][kTileVectors];
  static constexpr TileShape kSums{kTileTokens, kLineBytes}, kLevels{L::kQuadsPerPart, kLineBytes};
  static constexpr TileShape kInputs{kTileTokens, 4 * L::kQuadsPerPart};

  // A step is one part of one group. With fewer than 16 tokens, the tile's other rows hold whatever
  // follows, and their results are dropped.
  struct Steps {
    const uint8_t* panels;
    const InputGroup* inputs;
    int64_t tokens, groups;

    const uint8_t* block(uint64_t step, int vector) const {
      return panels + vector * Places::panel_bytes(groups) + Places::block_at(step / L::kParts);
    }
    // As RoundedInput lays them apart.
    const int8_t* values(uint64_t step) const {
      return reinterpret_cast<const int8_t*>(inputs + step / L::kParts * tokens);
    }
    const InputScales* scales(uint64_t step) const {
      return reinterpret_cast<const InputScales*>(values(step) + tokens * kGroupSize);
    }
  };

  // No struct is passed by value. Reading its copy would wait for the last tile's outputs.
  template <bool HasMinimum>
  static __attribute__((noinline)) void run(const uint8_t* panels, const InputGroup* inputs,
                                            int tokens, int64_t groups, const TileOutput& output,
                                            Prefetcher& prefetcher) {
    constexpr int kTotals = kTileTokens * kTileVectors;
    const Steps steps{panels, inputs, tokens, groups};
    const uint64_t count = groups * L::kParts;
    Sums sums[2];
    Floats totals[kTotals];
    unrolled<kTotals>([&](auto at) LOWBIT_STEP { totals[at] = Floats{}; });
    publish(panels);
    load_operands(steps, 0);
    start_sums();
    if (count > 1) load_operands(steps, 1);
    store_sums(sums[0]);
    if (count > 1) start_sums();
    for (uint64_t step = 0; step < count; ++step) {
      // A load that follows a store of a tile waits for it, so the loads go first.
      if (step + 2 < count) load_operands(steps, step + 2);
      if (step + 1 < count) store_sums(sums[(step + 1) % 2]);
      if (step + 2 < count) start_sums();
      if (step % L::kParts == 0) prefetcher.advance();
      for (int line = 0; step < kTileTokens / 2 && line < 2 * kTileVectors; ++line)
        prefetch(output.values + (2 * step + line / 2) * output.stride, line % 2 * kLineBytes);
      add_scaled<HasMinimum>(totals, sums[step % 2], steps, step);
    }
    // A copy, since a loop over `totals` would put them in memory for the whole tile.
    Floats results[kTotals];
    unrolled<kTotals>([&](auto at) LOWBIT_STEP { results[at] = totals[at]; });
    write_outputs<kTileVectors>(results, tokens, 0, output);
  }

  // They are not read again before the first-level cache has turned over.
  static LOWBIT_INLINE void load_operands(const Steps& steps, uint64_t step) {
    const int quad = step % L::kParts * L::kQuadsPerPart;
    const int64_t codes_at = Places::codes_at() + L::lines_at(quad, 0);
    _tile_stream_loadd(2, steps.values(step) + 4 * quad, kGroupSize);
    _tile_stream_loadd(3, steps.block(step, 0) + codes_at, kLineBytes);
    _tile_stream_loadd(4, steps.block(step, 1) + codes_at, kLineBytes);
  }

  static LOWBIT_INLINE void start_sums() {
    _tile_zero(0);
    _tile_dpbssd(0, 2, 3);
    _tile_zero(1);
    _tile_dpbssd(1, 2, 4);
  }

  static LOWBIT_INLINE void store_sums(Sums& sums) {
    publish(sums);
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][1], sizeof sums[0]);
    publish(sums);
  }

  template <bool HasMinimum>
  static LOWBIT_INLINE void add_scaled(Floats (&totals)[kTileTokens * kTileVectors],
                                       const Sums& sums, const Steps& steps, uint64_t step) {
    const int part = step % L::kParts;
    const InputScales* const inputs = steps.scales(step);
    Floats scales[kTileVectors], minimums[kTileVectors];
    unrolled<kTileVectors>([&](auto vector) LOWBIT_STEP {
      scales[vector] = Places::scales(steps.block(step, vector), 0, part, 0);
      if (HasMinimum)
        minimums[vector] = Places::minimums(steps.block(step, vector), 0, part, 0, Floats{});
    });
    unrolled<kTileTokens>([&](auto token) LOWBIT_STEP {
      // What follows the last token's scale may read as a denormal, which is slow.
      if (__builtin_expect(token >= steps.tokens, false)) return;
      unrolled<kTileVectors>([&](auto vector) LOWBIT_STEP {
        Floats& total = totals[token * kTileVectors + vector];
        total = fused_multiply_add(to_floats(sums[token][vector]),
                                   scales[vector] * inputs[token].scale, total);
        if (!HasMinimum) return;
        total = fused_multiply_add(minimums[vector], input_total<L::kParts>(inputs[token], part),
                                   total);
      });
    });
  }

  const TileRegisters registers_;
};
