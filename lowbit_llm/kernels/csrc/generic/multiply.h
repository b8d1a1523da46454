// Packed matrices times rounded inputs, shared out by tiles of rows.

// The rest of a matrix, from a row that starts a panel.
inline Matrix rows_from(Matrix matrix, int64_t row) {
  matrix.panels += row / kPanelRows * Geometry(matrix.format).panel_bytes(group_count(matrix));
  matrix.rows -= row;
  if (matrix.bias) matrix.bias += row;
  return matrix;
}

// Tiles [begin, end) of `matrix`, for all tokens.
inline void multiply_tiles(const Matrix& matrix, int64_t begin, int64_t end,
                           const RoundedInput& input, Destination destination,
                           uint8_t* unpack_buffer) {
  const TileRun run{matrix, begin, end, input.groups, input.tokens, destination};
  if (input.tokens > kDirectTokens) return LOWBIT_ISA::multiply_unpacked(run, unpack_buffer);
  if (matrix.format.parts == 1) return LOWBIT_PACKED_TILES_OF::multiply_packed_whole(run);
  LOWBIT_PACKED_TILES_OF::multiply_packed_parts(run);
}

// Shares out `tiles` tiles in runs that are long enough to be worth claiming: body(begin, end).
template <class Body>
void share_tiles(Worker& worker, int64_t tiles, int64_t groups_times_tokens, Body&& body) {
  constexpr int64_t kWorkPerRun = 32;
  const int64_t runs =
      std::min(tiles, round_up(divide_up(tiles * groups_times_tokens, kWorkPerRun), worker.count));
  worker.share(runs, [&](int64_t run) { body(tiles * run / runs, tiles * (run + 1) / runs); });
}

struct MultiplyBuffers {
  InputGroup* rounded;
  uint8_t* unpacked;  // one unpack buffer per worker
  int64_t unpacked_stride;

  MultiplyBuffers(Scratch& scratch, int threads, int64_t tokens, int64_t most_columns) {
    const int64_t groups = divide_up(most_columns, kGroupSize);
    // A matrix unit reads whole tiles of tokens, past the last one.
    rounded = scratch.take<InputGroup>(tokens * groups + kTileTokens);
    unpacked_stride = unpack_buffer_bytes(groups);
    unpacked = scratch.take<uint8_t>(threads * unpacked_stride);
  }
  uint8_t* own(const Worker& worker) const { return unpacked + worker.index * unpacked_stride; }
};

// An odd number of cache lines, so that a tile's tokens fall into different cache sets.
constexpr int64_t spread_stride(int64_t floats) { return round_up(floats, 32) + 16; }

// Multiplies matrices that share a rounded input, and lays their outputs side by side.
inline void multiply(Worker& worker, const Matrix* matrices, int count, const RoundedInput& input,
                     Destination destination, const MultiplyBuffers& buffers) {
  int64_t tiles = 0;
  for (int i = 0; i < count; ++i) tiles += divide_up(matrices[i].rows, kTileRows);
  share_tiles(
      worker, tiles, input.groups_per_token * input.tokens, [&](int64_t begin, int64_t end) {
        Destination part = destination;
        for (const Matrix* matrix = matrices; end > 0; part.values += matrix->rows, ++matrix) {
          const int64_t own = divide_up(matrix->rows, kTileRows);
          if (begin < own)
            multiply_tiles(*matrix, std::max<int64_t>(begin, 0), std::min(end, own), input, part,
                           buffers.own(worker));
          begin -= own;
          end -= own;
        }
      });
}

// Rounds what `read` supplies and multiplies it by each matrix, rounding anew only where needed.
template <class Read>
void round_and_multiply(Worker& worker, const Matrix* matrices, int count, int64_t tokens,
                        Read&& read, Destination destination, const MultiplyBuffers& buffers) {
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
      round_and_multiply(worker, &matrix, 1, std::min(pass, tokens - first),
                         ReadRows{input + first * matrix.columns, matrix.columns},
                         {output + first * matrix.rows, matrix.rows, false}, buffers);
    }
  });
}
