// Turns float inputs into what the multiplies read: scaled, rotated and rounded to int8 per group.

// Of every eight quads, 0 and 1, 2 and 3, 4 and 5 are pairs, which AVX-512 can multiply at once.
// All instruction sets round them alike, so that they agree.
constexpr int kRunQuads = 8, kRunPairs = 3;
LOWBIT_INLINE Ints is_paired(Ints quads) { return (quads & (kRunQuads - 1)) < 2 * kRunPairs; }

// Where a rounded group goes.
struct InputPlace {
  int8_t* values;
  InputScales& scales;
};

// Adds what the instruction set's ManyTokens needs of a group.
#ifdef LOWBIT_PAIRED_INPUTS
#include LOWBIT_PAIRED_INPUTS
#else
LOWBIT_INLINE void prepare_for_many_tokens(const Format&, InputPlace) {}
#endif

// Groups are stored [tile of kTileTokens tokens][group][token], the order in which a tile reads.
// For a matrix unit, a tile's group has all its tokens' values first, and then their scales. It
// loads rows that are whole cache lines twice as fast.
struct RoundedInput {
  InputGroup* groups;
  int64_t tokens, groups_per_token;

  InputGroup* tile(int64_t first_token) const { return groups + first_token * groups_per_token; }
  int tile_tokens(int64_t first_token) const {
    return static_cast<int>(std::min<int64_t>(kTileTokens, tokens - first_token));
  }
  bool has_values_apart() const { return LOWBIT_MATRIX_UNIT && tokens > kDirectTokens; }
  // From one token's values to the next one's, within a tile.
  int64_t values_stride() const {
    return has_values_apart() ? sizeof(InputValues) : sizeof(InputGroup);
  }
  LOWBIT_INLINE InputPlace at(int64_t token, int64_t group) const {
    const int64_t first = token / kTileTokens * kTileTokens, index = token - first;
    InputGroup* const all = tile(first) + group * tile_tokens(first);
    if (!has_values_apart()) return {all[index].values, all[index]};
    int8_t* const values = reinterpret_cast<int8_t*>(all);
    return {values + index * kGroupSize,
            reinterpret_cast<InputScales*>(values + tile_tokens(first) * kGroupSize)[index]};
  }
};

template <int Parts>
LOWBIT_INLINE void sum_parts(const Ints (&integers)[kGroupVectors], bool narrow,
                             InputScales& rounded) {
  constexpr int kVectors = kGroupVectors / Parts;
  LOWBIT_UNROLL
  for (int part = 0; part < Parts; ++part) {
    Ints sums = {};
    LOWBIT_UNROLL
    for (int i = 0; i < kVectors; ++i) sums += integers[part * kVectors + i];
    sums = fold_lanes<4>(sums);
    const int32_t first = sums[0] + sums[1], second = sums[2] + sums[3];
    rounded.dot_start[part] =
        narrow ? Dot<true>::start(first, second) : Dot<false>::start(first, second);
    if constexpr (Parts <= kMostPartsWithTotals)
      rounded.total[part] = rounded.scale * static_cast<float>(first + second);
  }
}

// scale * sum(values) of a part, which a weight's minimum multiplies. A group has no room for four
// of them. Such formats are narrow, so their dot_start is that sum times minus the bias.
template <int Parts>
LOWBIT_INLINE Floats input_total(const InputScales& input, int part) {
  if constexpr (Parts <= kMostPartsWithTotals) return splat(input.total[part]);
  return to_floats(Dot<true>::finish(splat_int(input.dot_start[part]))) *
         (input.scale / -kNarrowBound);
}

LOWBIT_INLINE void scale_and_rotate(Floats (&values)[kGroupVectors], const Matrix& matrix,
                                    int64_t group) {
  const float* input_scale = matrix.input_scale + group * kGroupSize;
  LOWBIT_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) values[i] *= load<Floats>(input_scale + i * kLanes);
  if (matrix.format.rotated) rotate_group(values);
}

// The step between a group's integers, or NaN if its values are not finite.
LOWBIT_INLINE float choose_scale(const Floats (&values)[kGroupVectors], const Format& format) {
  Floats magnitudes[kGroupVectors], largest = {};
  LOWBIT_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    magnitudes[i] = magnitude(values[i]);
    const Ints quads = (lane_numbers() + i * kLanes) >> 2;
    const Floats headroom = is_paired(quads) ? splat(format.headroom) : splat(1.f);
    largest = greater(largest, magnitudes[i] * headroom);
  }
  float scale = largest_lane(largest) / 127;

  // The first pairs of all quads, and the second pairs, must each give a dot product that fits 16
  // bits with any narrow weights. 17 allows for rounding 32 values. All instruction sets obey this,
  // so that they agree.
  const Floats by_place = fold<4>(magnitudes);
  const float first_pairs = by_place[0] + by_place[1], second_pairs = by_place[2] + by_place[3];
  if (is_narrow(format)) {
    const float room = static_cast<float>(32767 / format.level_bound - 17);
    scale = std::max(scale, std::max(first_pairs, second_pairs) / room);
  }
  return first_pairs + second_pairs < kInfinity ? scale : std::numeric_limits<float>::quiet_NaN();
}

LOWBIT_INLINE void round_group(const Floats (&values)[kGroupVectors], float scale,
                               const Format& format, InputPlace place) {
  InputScales& rounded = place.scales;
  const float inverse = scale > 1e-35f ? 1 / scale : 0;
  const bool finite = !std::isnan(scale), narrow = is_narrow(format);
  Ints integers[kGroupVectors];
  LOWBIT_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) {
    integers[i] = finite ? round_to_ints(values[i] * inverse) : Ints{};
  }
  LOWBIT_UNROLL
  for (int i = 0; i < kGroupVectors; i += 4)
    store(place.values + i * kLanes, to_int8s(integers + i));
  rounded.scale = scale;
  if (format.parts == 1) sum_parts<1>(integers, narrow, rounded);
  if (format.parts == 2) sum_parts<2>(integers, narrow, rounded);
  if (format.parts == 4) sum_parts<4>(integers, narrow, rounded);
  prepare_for_many_tokens(format, place);
}

// Whether two matrices that take the same floats can also share the rounded input.
inline bool rounds_input_alike(const Matrix& left, const Matrix& right) {
  const auto same = [&](const void* first, const void* second) {
    return first && second ? std::memcmp(first, second, 4 * left.columns) == 0 : first == second;
  };
  return left.format.rotated == right.format.rotated && left.format.parts == right.format.parts &&
         left.format.level_bound == right.format.level_bound &&
         left.format.headroom == right.format.headroom &&
         same(left.input_scale, right.input_scale) && same(left.input_order, right.input_order);
}

// Rounds `count` groups. The i-th comes from read(i, values), multiplies the matrix's columns of
// group_of(i), and goes to place_of(i).
template <class Read, class GroupOf, class PlaceOf>
LOWBIT_INLINE void round_groups(const Matrix& matrix, int64_t count, Read&& read,
                                GroupOf&& group_of, PlaceOf&& place_of) {
  // A group is one long chain of dependent steps. Taking several groups through each step lets the
  // CPU overlap their chains.
  constexpr int kGroupsAtOnce = 12;
  Floats values[kGroupsAtOnce][kGroupVectors];
  float scales[kGroupsAtOnce];
  for (int64_t first = 0; first < count; first += kGroupsAtOnce) {
    const int64_t now = std::min<int64_t>(kGroupsAtOnce, count - first);
    for (int i = 0; i < now; ++i) read(first + i, values[i]);
    for (int i = 0; i < now; ++i) scale_and_rotate(values[i], matrix, group_of(first + i));
    for (int i = 0; i < now; ++i) scales[i] = choose_scale(values[i], matrix.format);
    for (int i = 0; i < now; ++i)
      round_group(values[i], scales[i], matrix.format, place_of(first + i));
  }
}

// Rounds groups [begin, end) of one token. read(token, first_column, count, values) supplies a
// group. `spare` has room for a padded row of floats.
template <class Read>
LOWBIT_INLINE void round_token(const Matrix& matrix, Read&& read, int64_t token, int64_t begin,
                               int64_t end, const RoundedInput& rounded, void* spare) {
  float* const row = static_cast<float*>(spare);
  for (int64_t column = 0; matrix.input_order && column < matrix.columns; column += kGroupSize) {
    Floats values[kGroupVectors];
    read(token, column, matrix.columns - column, values);
    std::memcpy(row + column, values, sizeof values);
  }
  const auto read_group = [&](int64_t index, Floats(&into)[kGroupVectors]) {
    const int64_t column = (begin + index) * kGroupSize, count = matrix.columns - column;
    if (!matrix.input_order) return read(token, column, count, into);
    float gathered[kGroupSize];
    for (int i = 0; i < kGroupSize; ++i)
      gathered[i] = i < count ? row[matrix.input_order[column + i]] : 0;
    load_group(gathered, kGroupSize, into);
  };
  round_groups(
      matrix, end - begin, read_group, [&](int64_t index) { return begin + index; },
      [&](int64_t index) { return rounded.at(token, begin + index); });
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
