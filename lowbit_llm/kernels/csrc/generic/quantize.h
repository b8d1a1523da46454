// Floats to packed blocks and back. Vectors run across rows, so no sum crosses lanes.

// One group of kLanes rows: element i holds input i of each row.
using Columns = Floats[kGroupSize];

// Rounds weights, already divided by their scale, to the levels of a format.
template <class L>
class LevelRounder {
 public:
  explicit LevelRounder(const Format& format) : format_(format) {
    if constexpr (L::kBits == 4) {
      // The search compares bytes: a value v becomes 128 + floor(v * resolution).
      resolution_ = is_narrow(format) ? 2.f : 1.f;
      uint8_t bounds[16] = {};
      for (int code = 1; code < 16; ++code) {
        bounds[code] = static_cast<uint8_t>(128 + std::ceil(midpoint_below(code) * resolution_));
      }
      bounds_ = repeat_table(bounds);
      levels_ = repeat_table(reinterpret_cast<const uint8_t*>(format.levels));
    }
  }

  // The levels nearest to four vectors of values.
  LOWBIT_INLINE void nearest_levels(const Floats* values, Floats inverse, Floats* levels) const {
    if constexpr (L::kBits == 4) {
      Words cells = {};
      LOWBIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats cell = multiply_add(values[i], inverse * resolution_, splat(127.5f));
        cells |= (Words)round_to_ints(clamp(cell, 0.f, 255.f)) << 8 * i;
      }
      Bytes codes = {};
      LOWBIT_UNROLL
      for (uint8_t bit = 8; bit > 0; bit /= 2) {
        codes |= (Bytes)((Bytes)cells >= look_up(bounds_, codes | bit)) & bit;
      }
      const Words found = (Words)look_up(levels_, codes);
      LOWBIT_UNROLL
      for (int i = 0; i < 4; ++i) levels[i] = to_floats((Ints)(found << (24 - 8 * i)) >> 24);
    } else {
      for (int i = 0; i < 4; ++i) levels[i] = round_nearest(within_range(values[i] * inverse));
    }
  }

  LOWBIT_INLINE Words nearest_code(Floats value) const {
    if constexpr (L::kBits == 4) {
      Ints code = {};
      LOWBIT_UNROLL
      for (int above = 1; above < 16; ++above) code -= value >= midpoint_below(above);
      return (Words)code;
    } else {
      return (Words)round_to_ints(within_range(value)) + (1u << (L::kBits - 1));
    }
  }

 private:
  float midpoint_below(int code) const {
    return static_cast<float>(format_.levels[code - 1] + format_.levels[code]) / 2;
  }
  LOWBIT_INLINE Floats within_range(Floats value) const {
    return clamp(value, static_cast<float>(-format_.level_bound), (1 << (L::kBits - 1)) - 1);
  }

  const Format format_;
  float resolution_ = 1;
  Bytes bounds_ = {}, levels_ = {};
};

LOWBIT_INLINE Floats reciprocal_or_zero(Floats value) {
  return magnitude(value) > 1e-30f ? 1.f / value : Floats{};
}

template <class L>
Floats search_scale(const Columns& weights, Floats extreme, const ScaleSearch& search,
                    const LevelRounder<L>& rounder) {
  if (search.target_count == 1) return extreme / search.targets[0];
  Floats best_scale = {}, best_gain = {};
  for (int64_t candidate = 0; candidate < search.target_count; ++candidate) {
    const Floats inverse = reciprocal_or_zero(extreme) * search.targets[candidate];
    Floats overlap[2] = {}, energy[2] = {};
    for (int column = 0; column < kGroupSize; column += 4) {
      Floats levels[4];
      rounder.nearest_levels(weights + column, inverse, levels);
      LOWBIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        overlap[i % 2] = multiply_add(levels[i], weights[column + i], overlap[i % 2]);
        energy[i % 2] = multiply_add(levels[i], levels[i], energy[i % 2]);
      }
    }
    // The least-squares scale, and by how much it lowers the squared error.
    const Floats scale = (overlap[0] + overlap[1]) * reciprocal_or_zero(energy[0] + energy[1]);
    const Floats gain = scale * (overlap[0] + overlap[1]);
    best_scale = gain > best_gain ? scale : best_scale;
    best_gain = greater(gain, best_gain);
  }
  return best_scale;
}

// Writes rows `row`.. of one block. Returns whether all weights and scales are finite.
template <class L>
bool quantize_block(const Columns& weights, const Format& format, const ScaleSearch& search,
                    const LevelRounder<L>& rounder, uint8_t* block, int row) {
  Floats lowest = weights[0], highest = weights[0], poison = {};
  for (const Floats& column : weights) {
    lowest = lesser(lowest, column);
    highest = greater(highest, column);
    poison += column * 0.f;
  }
  uint8_t* scales = block + L::scales_at(row);
  Floats minimum = {};
  if constexpr (L::kHasMinimum) {
    store_halves(scales, (highest - lowest) / static_cast<float>(format.levels[15]));
    store_halves(scales + L::kMinimumsAt, lowest);
    minimum = load_halves(scales + L::kMinimumsAt);
  } else {
    store_halves(scales,
                 search_scale(weights, -lowest > highest ? lowest : highest, search, rounder));
  }
  const Floats scale = load_halves(scales), inverse = reciprocal_or_zero(scale);
  poison += scale * 0.f + minimum * 0.f;

  for (int step = 0; step < L::kSteps; ++step) {
    Words quads[L::kQuadsPerStep] = {};
    for (int i = 0; i < 4 * L::kQuadsPerStep; ++i) {
      const Floats weight = weights[4 * L::kQuadsPerStep * step + i];
      quads[i / 4] |= rounder.nearest_code((weight - minimum) * inverse) << 8 * (i % 4);
    }
    L::pack(quads, block + L::lines_at(step, row));
  }
  return fold_lanes<1>(poison)[0] == 0;
}

// Reads one group of `count` rows, as the multiplies will see it, and transposes it.
inline void gather_columns(const Matrix& matrix, const float* source, int64_t first_row,
                           int64_t row_count, int64_t group, Columns& weights) {
  const int64_t column = group * kGroupSize;
  Floats inverse_scale[kGroupVectors];
  load_group(matrix.input_scale + column, kGroupSize, inverse_scale);
  for (Floats& part : inverse_scale) part = 1.f / part;
  float transposed[kGroupSize][kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    Floats values[kGroupVectors] = {};
    if (first_row + lane < row_count) {
      load_group(source + (first_row + lane) * matrix.columns + column, matrix.columns - column,
                 values);
      for (int i = 0; i < kGroupVectors; ++i) values[i] *= inverse_scale[i];
      if (matrix.format.rotated) rotate_group(values);
    }
    float row[kGroupSize];
    std::memcpy(row, values, sizeof row);
    for (int i = 0; i < kGroupSize; ++i) transposed[i][lane] = row[i];
  }
  std::memcpy(weights, transposed, sizeof transposed);
}

inline bool quantize(int threads, const Matrix& matrix, const ScaleSearch& search,
                     const float* source, int64_t first_row, int64_t row_count) {
  std::atomic<bool> finite{true};
  const int64_t groups = group_count(matrix);
  with_layout(matrix.format, [&](auto layout) {
    using L = decltype(layout);
    const LevelRounder<L> rounder(matrix.format);
    run_team(threads, [&](Worker& worker) {
      worker.share(divide_up(row_count, kPanelRows), [&](int64_t panel) {
        uint8_t* blocks =
            matrix.panels + (first_row / kPanelRows + panel) * groups * L::kBlockBytes;
        for (int row = 0; row < kPanelRows; row += kLanes) {
          for (int64_t group = 0; group < groups; ++group) {
            Columns weights;
            gather_columns(matrix, source, panel * kPanelRows + row, row_count, group, weights);
            if (!quantize_block(weights, matrix.format, search, rounder,
                                blocks + group * L::kBlockBytes, row)) {
              finite.store(false, std::memory_order_relaxed);
            }
          }
        }
      });
    });
  });
  return finite.load();
}

template <class L>
void decode_row(const Matrix& matrix, int64_t row, float* output) {
  const int64_t groups = group_count(matrix);
  const int lane = static_cast<int>(row % kLanes);
  const int first_row = static_cast<int>(row % kPanelRows) - lane;
  const Bytes table = biased_levels(matrix.format);
  const uint8_t* block = matrix.panels + row / kPanelRows * groups * L::kBlockBytes;
  for (int64_t column = 0; column < matrix.columns; column += kGroupSize, block += L::kBlockBytes) {
    int8_t levels[kGroupSize];
    for (int step = 0; step < L::kSteps; ++step) {
      Bytes quads[L::kQuadsPerStep];
      L::unpack(block + L::lines_at(step, first_row), table, quads);
      for (int quad = 0; quad < L::kQuadsPerStep; ++quad) {
        const Words signed_levels =
            (Words)(quads[quad] - static_cast<uint8_t>(level_bias(L::kNarrow)));
        store<uint32_t>(levels + 4 * (step * L::kQuadsPerStep + quad), signed_levels[lane]);
      }
    }
    const uint8_t* scales = block + L::scales_at(first_row);
    const float scale = L::load_scales(scales)[lane];
    const float minimum = L::kHasMinimum ? L::load_scales(scales + L::kMinimumsAt)[lane] : 0;
    Floats values[kGroupVectors];
    for (int i = 0; i < kGroupVectors; ++i)
      values[i] = load_int8s(levels + i * kLanes) * scale + minimum;
    if (matrix.format.rotated) rotate_group(values);
    for (int i = 0; i < kGroupVectors && column + i * kLanes < matrix.columns; ++i) {
      const int64_t at = column + i * kLanes;
      store_first(output + at, values[i] * load<Floats>(matrix.input_scale + at),
                  matrix.columns - at);
    }
  }
}

inline void decode_rows(int threads, const Matrix& matrix, const int64_t* rows, int64_t count,
                        float* output) {
  with_layout(matrix.format, [&](auto layout) {
    run_team(count > 1 ? threads : 1, [&](Worker& worker) {
      worker.share(count, [&](int64_t i) {
        decode_row<decltype(layout)>(matrix, rows[i], output + i * matrix.columns);
      });
    });
  });
}
