// Turns float inputs into what the multiplies read: scaled, rotated and rounded to int8 per group.

struct InputGroup {
  int8_t values[kGroupSize];
  float scale;
  int32_t dot_start;  // cancels the levels' bias
  float total;        // scale * sum(values), which a weight's minimum multiplies
  int32_t unused;     // keeps `values` 16-byte aligned
};

// Groups are stored [tile of kTileTokens tokens][group][token], the order in which a tile reads.
struct RoundedInput {
  InputGroup* groups;
  int64_t tokens, groups_per_token;

  InputGroup* tile(int64_t first_token) const { return groups + first_token * groups_per_token; }
  int tile_tokens(int64_t first_token) const {
    return static_cast<int>(std::min<int64_t>(kTileTokens, tokens - first_token));
  }
  InputGroup& at(int64_t token, int64_t group) const {
    const int64_t first = token - token % kTileTokens;
    return tile(first)[group * tile_tokens(first) + token - first];
  }
};

// Rounds one group of a token's input for `matrix`. `values` is overwritten.
LOWBIT_INLINE void round_group(Floats (&values)[kGroupVectors], const Matrix& matrix, int64_t group,
                               InputGroup& rounded) {
  const float* input_scale = matrix.input_scale + group * kGroupSize;
  LOWBIT_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) values[i] *= load<Floats>(input_scale + i * kLanes);
  if (matrix.format.rotated) rotate_group(values);

  Floats magnitudes[kGroupVectors], largest = {};
  LOWBIT_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    magnitudes[i] = magnitude(values[i]);
    largest = greater(largest, magnitudes[i]);
  }
  float scale = largest_lane(largest) / 127;

  // The first pairs of all quads, and the second pairs, must each give a dot product that fits 16
  // bits with any narrow weights. 17 allows for rounding 32 values. All instruction sets obey this,
  // so that they agree.
  const Floats by_place = fold<4>(magnitudes);
  const float first_pairs = by_place[0] + by_place[1], second_pairs = by_place[2] + by_place[3];
  const bool narrow = is_narrow(matrix.format);
  if (narrow) {
    const float room = static_cast<float>(32767 / matrix.format.level_bound - 17);
    scale = std::max(scale, std::max(first_pairs, second_pairs) / room);
  }
  const float inverse = scale > 1e-35f ? 1 / scale : 0;
  const bool finite = first_pairs + second_pairs < kInfinity;

  Ints integers[kGroupVectors];
  LOWBIT_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    integers[i] = finite ? round_to_ints(values[i] * inverse) : Ints{};
  }
  LOWBIT_UNROLL
  for (int i = 0; i < kGroupVectors; i += 4)
    store(rounded.values + i * kLanes, to_int8s(integers + i));
  const Ints sums = fold<4>(integers);
  const int32_t first_sum = sums[0] + sums[1], second_sum = sums[2] + sums[3];
  rounded.scale = finite ? scale : std::numeric_limits<float>::quiet_NaN();
  rounded.dot_start =
      narrow ? Dot<true>::start(first_sum, second_sum) : Dot<false>::start(first_sum, second_sum);
  rounded.total = rounded.scale * static_cast<float>(first_sum + second_sum);
}

// Whether two matrices that take the same floats can also share the rounded input.
inline bool rounds_input_alike(const Matrix& left, const Matrix& right) {
  return left.format.rotated == right.format.rotated &&
         left.format.level_bound == right.format.level_bound &&
         std::memcmp(left.input_scale, right.input_scale, left.columns * sizeof(float)) == 0;
}

// Rounds the input of `matrix`. read(token, first_column, count, values) supplies each group.
template <class Read>
void round_input(Worker& worker, const Matrix& matrix, const RoundedInput& rounded, Read&& read) {
  // Whole tiles per item keep workers off each other's cache lines; few tokens split by group.
  const int64_t tiles = divide_up(rounded.tokens, kTileTokens);
  const int64_t parts = divide_up(worker.count, tiles), groups = rounded.groups_per_token;
  worker.share(tiles * parts, [&](int64_t item) {
    const int64_t first = item / parts * kTileTokens, part = item % parts;
    for (int64_t token = first; token < first + rounded.tile_tokens(first); ++token) {
      for (int64_t group = groups * part / parts; group < groups * (part + 1) / parts; ++group) {
        Floats values[kGroupVectors];
        read(token, group * kGroupSize, matrix.columns - group * kGroupSize, values);
        round_group(values, matrix, group, rounded.at(token, group));
      }
    }
  });
}

// A `read` for round_input over plain rows.
struct ReadRows {
  const float* rows;
  int64_t stride;

  LOWBIT_INLINE void operator()(int64_t token, int64_t column, int64_t count,
                                Floats (&values)[kGroupVectors]) const {
    load_group(rows + token * stride + column, count, values);
  }
};
