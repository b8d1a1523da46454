// Packed weights times rounded inputs. Every output is the same chain on every path:
//   total = fma(exact integer sum of the group, weight scale * input scale, total), group by group.

// A tile is two vectors of rows by a few tokens.
constexpr int kTileVectors = 2;
constexpr int kTileRows = kTileVectors * kLanes;
constexpr int kPrefetchBytes = 2048;

// Where each of a tile's vectors starts: its panel, and its first row within that panel.
struct TileWeights {
  const uint8_t* panel[kTileVectors];
  int first_row;

  // When a tile's rows fill whole panels the offsets are constants, which frees registers.
  LOWBIT_INLINE int row(int vector) const {
    return kTileRows >= kPanelRows ? vector * kLanes % kPanelRows : first_row + vector * kLanes;
  }
  LOWBIT_INLINE const uint8_t* start(int vector) const {
    return panel[kTileRows > kPanelRows ? vector : 0];
  }
};

struct TileOutput {
  float* values;      // at the tile's first token and row
  int64_t stride;     // floats from one token to the next
  const float* bias;  // at the tile's first row, or null
  int64_t rows;       // that exist, from the tile's first on
  bool accumulate;    // add to `values`, as a residual connection does
};

template <class L>
LOWBIT_INLINE TileWeights locate_tile(const uint8_t* panels, int64_t groups, int64_t first_row,
                                      int64_t rows) {
  TileWeights weights;
  weights.first_row = static_cast<int>(first_row % kPanelRows);
  for (int vector = 0; vector < kTileVectors; ++vector) {
    // Past the last panel a vector rereads it, and its results are dropped.
    const int64_t panel = std::min(first_row + vector * kLanes, rows - 1) / kPanelRows;
    weights.panel[vector] = panels + panel * groups * L::kBlockBytes;
  }
  return weights;
}

LOWBIT_INLINE void prefetch(const void* base, int64_t offset) {
  // Computed as an integer: the address may lie past the end of the array.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

LOWBIT_INLINE void write_outputs(Floats totals, const TileOutput& output, int token, int vector) {
  const int64_t row = vector * kLanes, count = output.rows - row;
  if (count <= 0) return;
  float* to = output.values + token * output.stride + row;
  if (output.bias) totals += load_first(output.bias + row, count);
  if (output.accumulate) totals += load_first(to, count);
  store_first(to, totals, count);
}

// Packed layouts stream from memory and prefetch themselves. Unpacked ones are already in cache,
// and instead fetch kUpcomingLines lines per group from `upcoming`, the next packed tile.
constexpr int kUpcomingLines = 2;

template <class L, int Tokens>
__attribute__((noinline)) void multiply_tile(const TileWeights& weights, Bytes table,
                                             const InputGroup* inputs, int64_t groups,
                                             const TileOutput& output, const uint8_t* upcoming) {
  using GroupDot = Dot<L::kNarrow>;
  constexpr bool kPacked = !std::is_same_v<L, typename L::Unpacked>;
  Floats totals[Tokens][kTileVectors] = {};
  for (int64_t group = 0; group < groups; ++group, inputs += Tokens) {
    const uint8_t* blocks[kTileVectors];
    Ints sums[Tokens][kTileVectors];
    LOWBIT_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      blocks[vector] = weights.start(vector) + group * L::kBlockBytes;
      LOWBIT_UNROLL
      for (int token = 0; token < Tokens; ++token)
        sums[token][vector] = splat_int(inputs[token].dot_start);
    }
    if constexpr (kPacked) {
      for (int vector = 0; vector * kPanelRows < kTileRows; ++vector)
        prefetch(blocks[vector], kPrefetchBytes);
    } else {
      for (int line = 0; line < kUpcomingLines; ++line)
        prefetch(upcoming, (group * kUpcomingLines + line) * 64);
    }

    LOWBIT_UNROLL
    for (int step = 0; step < L::kSteps; ++step) {
      Bytes levels[kTileVectors][L::kQuadsPerStep];
      LOWBIT_UNROLL
      for (int vector = 0; vector < kTileVectors; ++vector) {
        const uint8_t* lines = blocks[vector] + L::lines_at(step, weights.row(vector));
        if (kPacked && vector * kPanelRows < kTileRows) {
          for (int line = 0; line < L::kLines; ++line)
            prefetch(lines, kPrefetchBytes + line * kLineBytes);
        }
        L::unpack(lines, table, levels[vector]);
      }
      LOWBIT_UNROLL
      for (int quad = 0; quad < L::kQuadsPerStep; ++quad) {
        LOWBIT_UNROLL
        for (int token = 0; token < Tokens; ++token) {
          const int8_t* values = inputs[token].values + 4 * (step * L::kQuadsPerStep + quad);
          const Ints repeated = splat_int(load<int32_t>(values));
          LOWBIT_UNROLL
          for (int vector = 0; vector < kTileVectors; ++vector) {
            sums[token][vector] =
                GroupDot::add(sums[token][vector], levels[vector][quad], repeated);
            pin(sums[token][vector]);
          }
        }
      }
    }

    LOWBIT_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      const uint8_t* scales_at = blocks[vector] + L::scales_at(weights.row(vector));
      const Floats scales = L::load_scales(scales_at);
      LOWBIT_UNROLL
      for (int token = 0; token < Tokens; ++token) {
        Floats& total = totals[token][vector];
        total = fused_multiply_add(to_floats(GroupDot::finish(sums[token][vector])),
                                   scales * inputs[token].scale, total);
        if constexpr (L::kHasMinimum) {
          total = fused_multiply_add(L::load_scales(scales_at + L::kMinimumsAt),
                                     splat(inputs[token].total), total);
        }
      }
    }
  }
  LOWBIT_UNROLL
  for (int token = 0; token < Tokens; ++token) {
    LOWBIT_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      write_outputs(totals[token][vector], output, token, vector);
    }
  }
}

// multiply_tile for a token count, at most `Most`, that is known only at run time.
template <class L, int Most, class... Arguments>
LOWBIT_INLINE void multiply_tile_of(int tokens, const Arguments&... arguments) {
  if (tokens == Most) return multiply_tile<L, Most>(arguments...);
  if constexpr (Most > 1) multiply_tile_of<L, Most - 1>(tokens, arguments...);
}

template <class L>
TileWeights unpack_tile(const TileWeights& packed, Bytes table, int64_t groups, uint8_t* buffer) {
  using Unpacked = typename L::Unpacked;
  const TileWeights unpacked = locate_tile<Unpacked>(buffer, groups, 0, kTileRows);
  for (int64_t group = 0; group < groups; ++group) {
    LOWBIT_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      const uint8_t* from = packed.start(vector) + group * L::kBlockBytes;
      uint8_t* to = buffer + (unpacked.start(vector) - buffer) + group * Unpacked::kBlockBytes;
      const int from_row = packed.row(vector), to_row = unpacked.row(vector);
      store(to + Unpacked::scales_at(to_row), L::load_scales(from + L::scales_at(from_row)));
      if constexpr (L::kHasMinimum) {
        store(to + Unpacked::kMinimumsAt + Unpacked::scales_at(to_row),
              L::load_scales(from + L::kMinimumsAt + L::scales_at(from_row)));
      }
      LOWBIT_UNROLL
      for (int step = 0; step < L::kSteps; ++step) {
        Bytes levels[L::kQuadsPerStep];
        L::unpack(from + L::lines_at(step, from_row), table, levels);
        LOWBIT_UNROLL
        for (int quad = 0; quad < L::kQuadsPerStep; ++quad) {
          store(to + Unpacked::lines_at(step * L::kQuadsPerStep + quad, to_row), levels[quad]);
        }
      }
    }
  }
  return unpacked;
}

constexpr int64_t unpack_buffer_bytes(int64_t groups) {
  return divide_up(kTileRows, kPanelRows) * groups * kLargestBlockBytes;
}

// kTileRows rows of `matrix`, from `first_row`, for all tokens.
template <class L>
void multiply_rows(const Matrix& matrix, int64_t first_row, const RoundedInput& input,
                   TileOutput output, uint8_t* unpack_buffer) {
  const int64_t groups = input.groups_per_token;
  const Bytes table = biased_levels(matrix.format);
  const TileWeights packed = locate_tile<L>(matrix.panels, groups, first_row, matrix.rows);
  if (input.tokens <= kDirectTokens) {
    return multiply_tile_of<L, kDirectTokens>(static_cast<int>(input.tokens), packed, table,
                                              input.groups, groups, output, nullptr);
  }
  const TileWeights unpacked = unpack_tile<L>(packed, table, groups, unpack_buffer);
  const uint8_t* next =
      locate_tile<L>(matrix.panels, groups, first_row + kTileRows, matrix.rows).panel[0];
  const int64_t tile_bytes = divide_up(kTileRows, kPanelRows) * groups * L::kBlockBytes;
  int64_t fetched = 0;
  for (int64_t token = 0; token < input.tokens; token += kTileTokens) {
    const uint8_t* upcoming = matrix.panels + (next - matrix.panels);
    if (fetched < tile_bytes && first_row + 2 * kTileRows <= matrix.rows) upcoming += fetched;
    fetched += groups * kUpcomingLines * 64;
    multiply_tile_of<typename L::Unpacked, kTileTokens>(
        input.tile_tokens(token), unpacked, table, input.tile(token), groups, output, upcoming);
    if (token + kTileTokens < input.tokens) output.values += kTileTokens * output.stride;
  }
}

struct MultiplyBuffers {
  InputGroup* rounded;
  uint8_t* unpacked;  // one unpack buffer per worker
  int64_t unpacked_stride;

  MultiplyBuffers(Scratch& scratch, int threads, int64_t tokens, int64_t most_columns) {
    const int64_t groups = divide_up(most_columns, kGroupSize);
    rounded = scratch.take<InputGroup>(tokens * groups);
    unpacked_stride = unpack_buffer_bytes(groups);
    unpacked = scratch.take<uint8_t>(threads * unpacked_stride);
  }
};

struct Destination {
  float* values;  // [tokens][stride]
  int64_t stride;
  bool accumulate;
};

// Multiplies matrices that share a rounded input, and lays their outputs side by side.
inline void multiply(Worker& worker, const Matrix* matrices, int count, const RoundedInput& input,
                     Destination destination, const MultiplyBuffers& buffers) {
  int64_t tiles = 0;
  for (int i = 0; i < count; ++i) tiles += divide_up(matrices[i].rows, kTileRows);
  uint8_t* unpack_buffer = buffers.unpacked + worker.index * buffers.unpacked_stride;
  worker.share(tiles, [&](int64_t tile) {
    const Matrix* matrix = matrices;
    float* values = destination.values;
    for (; tile >= divide_up(matrix->rows, kTileRows); ++matrix) {
      tile -= divide_up(matrix->rows, kTileRows);
      values += matrix->rows;
    }
    const int64_t row = tile * kTileRows;
    const TileOutput output{values + row, destination.stride,
                            matrix->bias ? matrix->bias + row : nullptr, matrix->rows - row,
                            destination.accumulate};
    with_layout(matrix->format, [&](auto layout) {
      multiply_rows<decltype(layout)>(*matrix, row, input, output, unpack_buffer);
    });
  });
}

// Rounds what `read` supplies and multiplies it by each matrix, rounding anew only where needed.
template <class Read>
void project(Worker& worker, const Matrix* matrices, int count, int64_t tokens, Read&& read,
             Destination destination, const MultiplyBuffers& buffers) {
  const RoundedInput input{buffers.rounded, tokens, group_count(matrices[0])};
  for (int first = 0, end; first < count; first = end) {
    int64_t rows = matrices[first].rows;
    for (end = first + 1; end < count && rounds_input_alike(matrices[first], matrices[end]);
         ++end) {
      rows += matrices[end].rows;
    }
    round_input(worker, matrices[first], input, read);
    multiply(worker, matrices + first, end - first, input, destination, buffers);
    destination.values += rows;
  }
}

// Tokens per pass over the weights: enough to pay for unpacking, few enough to stay in cache.
constexpr int64_t kPassTokens = 264;

inline void linear(int threads, const Matrix& matrix, const float* input, int64_t tokens,
                   float* output) {
  const int64_t pass = round_up(divide_up(tokens, divide_up(tokens, kPassTokens)), kTileTokens);
  Scratch scratch;
  const MultiplyBuffers buffers(scratch, threads, pass, matrix.columns);
  run_team(threads, [&](Worker& worker) {
    for (int64_t first = 0; first < tokens; first += pass) {
      project(worker, &matrix, 1, std::min(pass, tokens - first),
              ReadRows{input + first * matrix.columns, matrix.columns},
              {output + first * matrix.rows, matrix.rows, false}, buffers);
    }
  });
}
