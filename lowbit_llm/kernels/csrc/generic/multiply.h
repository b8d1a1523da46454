// Packed matrices times rounded inputs, shared out by tiles of rows.

// The rest of a matrix, from a row that starts a panel.
inline Matrix rows_from(Matrix matrix, int64_t row) {
  matrix.panels += row / kPanelRows * Geometry(matrix.format).panel_bytes(group_count(matrix));
  matrix.rows -= row;
  if (matrix.bias) matrix.bias += row;
  return matrix;
}

// Some tiles of `matrix`, for all tokens.
inline void multiply_tiles(const Matrix& matrix, const Tiles& tiles, const RoundedInput& input,
                           Destination destination, uint8_t* unpack_buffer,
                           const uint8_t* following = nullptr) {
  // Xeons with AMX read eight pages at once a fifth faster than a tile's two panels. Ice Lake reads
  // them no faster, and loses up to 9% to the bookkeeping.
  constexpr bool kInWindows = LOWBIT_MATRIX_UNIT;
  const TileRun run{matrix, tiles, input.groups, input.tokens, destination, following, kInWindows};
  if (input.tokens > kDirectTokens) return LOWBIT_ISA::multiply_unpacked(run, unpack_buffer);
  if (matrix.format.parts == 1) return LOWBIT_PACKED_TILES_OF::multiply_packed_whole(run);
  LOWBIT_PACKED_TILES_OF::multiply_packed_parts(run);
}

// Rounds these groups of these tokens.
template <class Read>
void round_tokens(const Matrix& matrix, const RoundedInput& rounded, const Read& read, Range tokens,
                  Range groups, void* spare) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token)
    round_token(matrix, read, token, groups.begin, groups.end, rounded, spare);
}

template <class Read>
void round_alone(const Matrix& matrix, const RoundedInput& rounded, const Read& read, void* spare) {
  round_tokens(matrix, rounded, read, {0, rounded.tokens}, {0, rounded.groups_per_token}, spare);
}

template <class Read>
void round_input(Worker& worker, const Matrix& matrix, const RoundedInput& rounded,
                 const Read& read, void* spare) {
  // Whole tiles per item keep workers off each other's cache lines; few tokens split by group.
  const int64_t tiles = divide_up(rounded.tokens, kTileTokens), groups = rounded.groups_per_token;
  const int64_t parts = std::min(groups, worker.parts_for(tiles));
  worker.share(tiles * parts, [&](int64_t item) {
    const int64_t first = item / parts * kTileTokens;
    round_tokens(matrix, rounded, read, {first, first + rounded.tile_tokens(first)},
                 part_of(groups, item % parts, parts), spare);
  });
}

// Room for an input that one worker rounds for itself, which saves a barrier.
struct OwnInput {
  static constexpr int64_t kGroups = 2 * kMostRepeatedFloats / kGroupSize;
  // A matrix unit reads whole tiles of tokens, past the last one.
  alignas(64) InputGroup groups[kGroups + kTileTokens];
};

// Shares out `tiles` tiles in runs that are long enough to be worth claiming: body(Tiles).
template <class Body>
void share_tiles(Worker& worker, int64_t tiles, int64_t groups_times_tokens, Body&& body) {
  constexpr int64_t kWorkPerRun = 128;
  const int64_t runs =
      std::min(tiles, round_up(divide_up(tiles * groups_times_tokens, kWorkPerRun), worker.count));
  const auto start_of = [&](int64_t run) { return tiles * run / runs; };
  const Range own = worker.own(runs), share{start_of(own.begin), start_of(own.end)};
  worker.share(runs, [&](int64_t run) {
    body(Tiles{start_of(run), start_of(run + 1)}.in_share(share.begin, share.end));
  });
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

// Some tiles of matrices whose outputs lie side by side.
inline void multiply_tiles_of_all(const Matrix* matrix, const Tiles& tiles,
                                  const RoundedInput& input, Destination destination,
                                  uint8_t* unpack_buffer) {
  for (int64_t first = 0; first < tiles.end; destination.values += matrix->rows, ++matrix) {
    const int64_t count = divide_up(matrix->rows, kTileRows);
    if (tiles.begin < first + count)
      multiply_tiles(*matrix, tiles.within(first, count), input, destination, unpack_buffer);
    first += count;
  }
}

// Multiplies matrices that share a rounded input, and lays their outputs side by side.
inline void multiply(Worker& worker, const Matrix* matrices, int count, const RoundedInput& input,
                     Destination destination, const MultiplyBuffers& buffers) {
  // A prompt is cut too, if the tiles are few or its inputs would not stay in the second-level
  // cache. Each part unpacks the weights again, so the latter pays only on a matrix unit.
  constexpr int64_t kLeastTokens = 48, kCachedInputBytes = 1 << 20;
  int64_t tiles = 0;
  for (int i = 0; i < count; ++i) tiles += divide_up(matrices[i].rows, kTileRows);
  const int64_t bytes = input.tokens * input.groups_per_token * sizeof(InputGroup);
  const int64_t cached_parts = LOWBIT_MATRIX_UNIT ? divide_up(bytes, kCachedInputBytes) : 1;
  const int64_t parts =
      std::min(std::max(worker.parts_for(tiles), cached_parts), input.tokens / kLeastTokens);
  if (parts <= 1) {
    return share_tiles(
        worker, tiles, input.groups_per_token * input.tokens, [&](const Tiles& some) {
          multiply_tiles_of_all(matrices, some, input, destination, buffers.own(worker));
        });
  }
  const Range own = worker.own(tiles * parts);
  worker.share(tiles * parts, [&](int64_t item) {
    const Range part = part_of(divide_up(input.tokens, kTileTokens), item / tiles, parts);
    const int64_t first = part.begin * kTileTokens;
    const int64_t tokens = std::min(input.tokens, part.end * kTileTokens) - first;
    multiply_tiles_of_all(
        matrices,
        Tiles{item, item + 1}.in_share(own.begin, own.end).within(item / tiles * tiles, tiles),
        {input.tile(first), tokens, input.groups_per_token},
        {destination.values + first * destination.stride, destination.stride,
         destination.accumulate},
        buffers.own(worker));
  });
}

// Rounds what `read` supplies and multiplies it by each matrix, rounding anew only where needed.
// `in_place`: the destination may overlap what is read.
template <class Read>
void round_and_multiply(Worker& worker, const Matrix* matrices, int count, int64_t tokens,
                        const Read& read, Destination destination, const MultiplyBuffers& buffers,
                        bool in_place = false) {
  const int64_t groups = group_count(matrices[0]);
  const bool repeats = !in_place && worker.is_cheaper_than_barrier(tokens * groups * kGroupSize);
  OwnInput own;
  const RoundedInput input{repeats ? own.groups : buffers.rounded, tokens, groups};
  for (int first = 0, end; first < count; first = end) {
    int64_t rows = matrices[first].rows;
    for (end = first + 1; end < count && rounds_input_alike(matrices[first], matrices[end]);
         ++end) {
      rows += matrices[end].rows;
    }
    if (repeats) {
      round_alone(matrices[first], input, read, buffers.own(worker));
    } else {
      round_input(worker, matrices[first], input, read, buffers.own(worker));
    }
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
