// The inner loop: a few rows of weights times a few tokens. Every output is the same chain:
//   total = fma(exact integer sum of the part, weight scale * input scale, total), part by part.

// A tile is two vectors of rows by a few tokens.
constexpr int kTileRows = LOWBIT_TILE_ROWS;
constexpr int kTileVectors = kTileRows / kLanes;
constexpr int kTilePanels = divide_up(kTileRows, kPanelRows);
// Narrower vectors take longer over a line, and decode up to 4% faster with the shorter distance.
constexpr int kPrefetchBytes = kLanes >= 16 ? 8192 : 4096;

// Up to this many tokens wait for memory. AMD's CPUs read one long stream a tenth faster than two
// short ones, so they take a tile's panels one after the other.
constexpr int kStreamingTokens = 4;

// Where each of a tile's vectors starts: its panel, and its first row within that panel.
struct TileWeights {
  const uint8_t* panel[kTileVectors];
  int first_row;

  TileWeights(const uint8_t* panels, int64_t panel_bytes, int64_t row, int64_t rows)
      : first_row(static_cast<int>(row % kPanelRows)) {
    for (int vector = 0; vector < kTileVectors; ++vector) {
      // Past the last panel a vector rereads it, and its results are dropped.
      panel[vector] = panels + std::min(row + vector * kLanes, rows - 1) / kPanelRows * panel_bytes;
    }
  }
  // When a tile's rows fill whole panels the offsets are constants, which frees registers.
  LOWBIT_INLINE int row(int vector) const {
    return kTileRows >= kPanelRows ? vector * kLanes % kPanelRows : first_row + vector * kLanes;
  }
  LOWBIT_INLINE const uint8_t* start(int vector) const {
    return panel[kTilePanels > 1 ? vector : 0];
  }
};

struct TileOutput {
  float* values;      // at the tile's first token and row
  int64_t stride;     // floats from one token to the next
  const float* bias;  // at the tile's first row, or null
  int64_t rows;       // that exist, from the tile's first on
  bool accumulate;    // add to `values`, as a residual connection does
};

// What a pass over a tile fetches for later. It advances `prefetcher` once for each group, and
// fetches `distance` bytes ahead of what it reads.
struct Upcoming {
  Prefetcher prefetcher;
  int64_t distance;
};

// totals: [tokens][Vectors], of the tile's vectors from `first` on. Not inlined: a copy in each of
// the hundred tiles would take a third of the time that they need to compile.
template <int Vectors>
__attribute__((noinline)) void write_outputs(const Floats* totals, int tokens, int first,
                                             const TileOutput output) {
  LOWBIT_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    const int64_t row = (first + vector) * kLanes, count = output.rows - row;
    for (int token = 0; count > 0 && token < tokens; ++token) {
      Floats total = totals[token * Vectors + vector];
      float* to = output.values + token * output.stride + row;
      if (output.bias) total += load_first(output.bias + row, count);
      if (output.accumulate) total += load_first(to, count);
      store_first(to, total, count);
    }
  }
}

// The exact sums of a group's parts, which must be asked for in order.
template <class L>
class PartSums {
 public:
  // `ahead` is how far in advance packed codes are fetched.
  template <int Tokens, int Vectors>
  LOWBIT_INLINE void compute(Ints (&sums)[Tokens][Vectors], const TileWeights& weights,
                             const uint8_t* const (&codes)[Vectors], Bytes table,
                             const InputGroup* inputs, int part, int64_t ahead) {
    constexpr bool kTwoStreams = Tokens <= kStreamingTokens && Vectors * kLanes > kPanelRows;
    LOWBIT_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      LOWBIT_UNROLL
      for (int vector = 0; vector < Vectors; ++vector)
        sums[token][vector] = splat_int(inputs[token].dot_start[part]);
    }
    rearrange(sums);
    LOWBIT_UNROLL
    for (int within = 0; within < L::kQuadsPerPart; within += kQuadsAtOnce) {
      const int first_quad = part * L::kQuadsPerPart + within;
      Bytes levels[kQuadsAtOnce][Vectors];
      LOWBIT_UNROLL
      for (int index = 0; index < kQuadsAtOnce * Vectors; ++index) {
        const int step = index / Vectors, vector = index % Vectors;
        const int quad = first_quad + step, line = quad % L::kQuadsPerStep;
        if (L::kPacked && vector < kTilePanels && line < L::kLines) {
          prefetch<kTwoStreams>(codes[vector], L::lines_at(quad, 0) + line * kLineBytes + ahead);
        }
        levels[step][vector] =
            readers_[vector].levels(codes[vector], quad, weights.row(vector), table);
      }
      add_products<L::kNarrow>(sums, levels, inputs, first_quad);
    }
    rearrange(sums);
  }

 private:
  typename L::Reader readers_[kTileVectors];
};

template <class L, bool HasMinimum, int Tokens, int Vectors>
LOWBIT_INLINE void add_scaled(Floats (&totals)[Tokens][Vectors],
                              const Ints (&sums)[Tokens][Vectors], const TileWeights& weights,
                              const typename L::Places& places,
                              const uint8_t* const (&blocks)[Vectors], const InputGroup* inputs,
                              int64_t group, int part) {
  LOWBIT_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    const int row = weights.row(vector);
    const Floats scales = places.scales(blocks[vector], group, part, row);
    const Floats minimums =
        HasMinimum ? places.minimums(blocks[vector], group, part, row, scales) : Floats{};
    LOWBIT_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      Floats& total = totals[token][vector];
      total = fused_multiply_add(to_floats(Dot<L::kNarrow>::finish(sums[token][vector])),
                                 scales * inputs[token].scale, total);
      if (!HasMinimum) continue;
      total = fused_multiply_add(minimums, input_total<L::kParts>(inputs[token], part), total);
    }
  }
}

// `Vectors` of a tile's vectors, from `first` on, with which `weights` starts.
template <class L, int Tokens, int Vectors>
LOWBIT_INLINE void multiply_vectors(const TileWeights& weights, int first,
                                    const typename L::Places places, Bytes table,
                                    const InputGroup* inputs, int64_t groups,
                                    const TileOutput& output, Upcoming& upcoming) {
  constexpr int kPanels = divide_up(Vectors * kLanes, kPanelRows);
  const int64_t panel_bytes = places.panel_bytes(groups);
  const int64_t distance =
      kPanels == 1 ? upcoming.distance : std::min(upcoming.distance / kPanels, panel_bytes);
  Floats totals[Tokens][Vectors] = {};
  // Many tokens' outputs do not stay in cache, and waiting for them would stall the next tile.
  for (int line = 0; !L::kPacked && line < Tokens * kPanels; ++line) {
    prefetch(output.values + line / kPanels * output.stride, line % kPanels * kLineBytes);
  }
  for (int64_t group = 0; group < groups; ++group, inputs += Tokens) {
    const uint8_t *blocks[Vectors], *codes[Vectors];
    PartSums<L> part_sums;
    LOWBIT_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      blocks[vector] = weights.start(vector) + places.block_at(group);
      codes[vector] = blocks[vector] + places.codes_at();
    }
    upcoming.prefetcher.advance();
    // Past its end, a panel is followed by its counterpart in the next tile.
    const bool wraps = places.block_at(group + 1) + distance > panel_bytes;
    const int64_t ahead = distance + (wraps ? (kPanels - 1) * panel_bytes : 0);
    for (int vector = 0; L::kPacked && vector < kPanels; ++vector) {
      prefetch(blocks[vector], ahead);
      if (L::kParts == 1) continue;
      // More scales may follow the first line, and the factors of byte scales precede it.
      prefetch(blocks[vector], ahead + kLineBytes);
      prefetch(blocks[vector], ahead - kLineBytes);
    }

    LOWBIT_UNROLL
    for (int part = 0; part < L::kParts; ++part) {
      Ints sums[Tokens][Vectors];
      part_sums.compute(sums, weights, codes, table, inputs, part, ahead);

      // Totals do not all fit in registers, so each is visited once, with or without a minimum.
      if (L::kMayHaveMinimum && places.has_minimum()) {
        add_scaled<L, true>(totals, sums, weights, places, blocks, inputs, group, part);
      } else {
        add_scaled<L, false>(totals, sums, weights, places, blocks, inputs, group, part);
      }
    }
  }
  // A copy, since passing `totals` on would keep them in memory for the whole tile.
  Floats results[Tokens * Vectors];
  LOWBIT_UNROLL
  for (int at = 0; at < Tokens * Vectors; ++at) results[at] = totals[at / Vectors][at % Vectors];
  write_outputs<Vectors>(results, Tokens, first, output);
}

template <class L, int Tokens>
__attribute__((noinline)) void multiply_tile(const TileWeights& weights,
                                             const typename L::Places places, Bytes table,
                                             const InputGroup* inputs, int64_t groups,
                                             const TileOutput& output, Upcoming& upcoming) {
  if constexpr (!LOWBIT_ONLY_INTEL && kTilePanels > 1 && L::kPacked && Tokens <= kStreamingTokens) {
    if (kTunedForAmd) {
      for (int first = 0; first < kTileVectors; ++first) {
        TileWeights rest = weights;
        rest.panel[0] = weights.panel[first];
        multiply_vectors<L, Tokens, 1>(rest, first, places, table, inputs, groups, output,
                                       upcoming);
      }
      return;
    }
  }
  multiply_vectors<L, Tokens, kTileVectors>(weights, 0, places, table, inputs, groups, output,
                                            upcoming);
}

// multiply_tile for a token count, at most `Most`, that is known only at run time.
template <class L, int Most, class... Arguments>
LOWBIT_INLINE void multiply_tile_of(int tokens, Arguments&&... arguments) {
  if (tokens == Most) return multiply_tile<L, Most>(arguments...);
  if constexpr (Most > 1) multiply_tile_of<L, Most - 1>(tokens, arguments...);
}

constexpr int64_t unpack_buffer_bytes(int64_t groups) {
  return kTilePanels * UnpackedGeometry<kMostParts>::panel_bytes(groups);
}

// For a run whose tiles are each passed over `sweeps` times.
inline Upcoming upcoming_of(const TileRun& run, int64_t panel_bytes, int64_t sweeps) {
  // Covers the way from the second-level cache to the first.
  constexpr int64_t kShortDistance = 1024;
  const Tiles tiles = run.tiles;
  const uint8_t* const panels = run.matrix.panels;
  const int64_t tile_bytes = panel_bytes * kTileRows / kPanelRows;
  const int64_t bytes = divide_up(run.matrix.rows, kPanelRows) * panel_bytes;
  const int64_t at = tiles.begin * tile_bytes;
  const int64_t pace = divide_up(tile_bytes, sweeps * group_count(run.matrix));
  if (run.following) return {{run.following, bytes, at, pace}, 0};
  // One sweep that does not wait for memory is slowed by fetching eight lines in a row.
  if (sweeps == 1 && (!run.in_windows || run.tokens > kStreamingTokens))
    return {{}, kPrefetchBytes};
  if (!run.in_windows) return {{panels, bytes, at + kTilePanels * panel_bytes, pace}, 0};
  // A window is complete before any of it is read. One sweep reads both panels as it goes, and
  // several need the whole tile in the first.
  const int64_t lead =
      Prefetcher::kWindowBytes + Prefetcher::kPageBytes + (sweeps == 1 ? panel_bytes : tile_bytes);
  const int64_t begin = tiles.share_begin * tile_bytes, due = at - begin + lead;
  const int64_t end = std::min(tiles.share_end * tile_bytes, bytes);
  return {{panels + begin, end - begin, due, pace, true, at == begin ? 0 : due},
          sweeps == 1 ? kShortDistance : 0};
}

// Calls multiply(tokens, weights, inputs, groups, output, upcoming) for each tile of rows and of
// tokens. prepare(packed, upcoming) gives the weights that a tile of rows is to be read from, and
// takes `preparing_sweeps` over them.
template <class Prepare, class Multiply>
LOWBIT_INLINE void for_each_tile(const TileRun& run, int preparing_sweeps, Prepare&& prepare,
                                 Multiply&& multiply) {
  const Matrix& matrix = run.matrix;
  const Destination destination = run.destination;
  const int64_t groups = group_count(matrix);
  const RoundedInput input{run.inputs, run.tokens, groups};
  const int64_t panel_bytes = Geometry(matrix.format).panel_bytes(groups);
  Upcoming upcoming =
      upcoming_of(run, panel_bytes, preparing_sweeps + divide_up(input.tokens, kTileTokens));
  for (int64_t row = run.tiles.begin * kTileRows; row < run.tiles.end * kTileRows;
       row += kTileRows) {
    const TileWeights weights =
        prepare(TileWeights(matrix.panels, panel_bytes, row, matrix.rows), upcoming);
    for (int64_t token = 0; token < input.tokens; token += kTileTokens) {
      const TileOutput output{destination.values + token * destination.stride + row,
                              destination.stride, matrix.bias ? matrix.bias + row : nullptr,
                              matrix.rows - row, destination.accumulate};
      multiply(input.tile_tokens(token), weights, input.tile(token), groups, output, upcoming);
    }
  }
}
