// Packed matrices times rounded inputs, shared out by tiles of rows.

// kTileRows rows of `matrix`, from `first_row`, for all tokens.
template <class L>
void multiply_rows(const Matrix& matrix, int64_t first_row, const RoundedInput& input,
                   TileOutput output, uint8_t* unpack_buffer) {
  const Geometry places(matrix.format);
  const int64_t groups = input.groups_per_token, panel_bytes = places.panel_bytes(groups);
  const Bytes table = biased_levels(matrix.format);
  const TileWeights packed(matrix.panels, panel_bytes, first_row, matrix.rows);
  if (input.tokens <= kDirectTokens) {
    return multiply_tile_of<L, kDirectTokens>(static_cast<int>(input.tokens), packed, places, table,
                                              input.groups, groups, output, Upcoming{});
  }
  const TileWeights unpacked = unpack_tile<L>(packed, places, table, groups, unpack_buffer);
  const typename L::Unpacked::Places unpacked_places{places.has_minimum()};
  // The next tile's bytes are fetched evenly over this one's passes.
  const int64_t next = (first_row + kTileRows) / kPanelRows * panel_bytes;
  const int64_t end =
      std::min(next + kTilePanels * panel_bytes, divide_up(matrix.rows, kPanelRows) * panel_bytes);
  const int64_t lines = divide_up(kTilePanels * panel_bytes,
                                  divide_up(input.tokens, kTileTokens) * groups * kLineBytes);
  for (int64_t token = 0, fetched = next; token < input.tokens; token += kTileTokens) {
    const Upcoming upcoming = fetched < end ? Upcoming{matrix.panels + fetched, lines} : Upcoming{};
    fetched += groups * lines * kLineBytes;
    multiply_tile_of<typename L::Unpacked, kTileTokens>(input.tile_tokens(token), unpacked,
                                                        unpacked_places, table, input.tile(token),
                                                        groups, output, upcoming);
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
  uint8_t* own(const Worker& worker) const { return unpacked + worker.index * unpacked_stride; }
};

// An odd number of cache lines, so that a tile's tokens fall into different cache sets.
constexpr int64_t spread_stride(int64_t floats) { return round_up(floats, 32) + 16; }

struct Destination {
  float* values;  // [tokens][stride]
  int64_t stride;
  bool accumulate;
};

inline void multiply_tile_at(const Matrix& matrix, int64_t tile, const RoundedInput& input,
                             Destination destination, uint8_t* unpack_buffer) {
  const int64_t row = tile * kTileRows;
  const TileOutput output{destination.values + row, destination.stride,
                          matrix.bias ? matrix.bias + row : nullptr, matrix.rows - row,
                          destination.accumulate};
  with_layout(matrix.format, [&](auto layout) {
    multiply_rows<decltype(layout)>(matrix, row, input, output, unpack_buffer);
  });
}

// Multiplies matrices that share a rounded input, and lays their outputs side by side.
inline void multiply(Worker& worker, const Matrix* matrices, int count, const RoundedInput& input,
                     Destination destination, const MultiplyBuffers& buffers) {
  int64_t tiles = 0;
  for (int i = 0; i < count; ++i) tiles += divide_up(matrices[i].rows, kTileRows);
  worker.share(tiles, [&](int64_t tile) {
    const Matrix* matrix = matrices;
    Destination part = destination;
    for (; tile >= divide_up(matrix->rows, kTileRows); ++matrix) {
      tile -= divide_up(matrix->rows, kTileRows);
      part.values += matrix->rows;
    }
    multiply_tile_at(*matrix, tile, input, part, buffers.own(worker));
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
    round_input(worker, matrices[first], input, read, buffers.own(worker));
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
