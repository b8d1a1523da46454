// Floats to packed blocks.

template <class L>
Floats search_scale(const Columns& weights, Floats extreme, const Rounding& rounding,
                    const LevelRounder<L>& rounder) {
  if (rounding.target_count == 1) return extreme / rounding.targets[0];
  Floats best_scale = {}, best_gain = {};
  for (int64_t candidate = 0; candidate < rounding.target_count; ++candidate) {
    const Floats inverse = reciprocal_or_zero(extreme) * rounding.targets[candidate];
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

// Chooses the scale, and the minimum if there is one, and stores them. Returns the minimum.
template <class L>
Floats store_scales(const Columns& weights, const Format& format, const Rounding& rounding,
                    const LevelRounder<L>& rounder, uint8_t* scales) {
  if (format.minimum == Minimum::kNone) {
    store_halves(scales, search_scale(weights, extreme_of(weights), rounding, rounder));
    return Floats{};
  }
  Floats lowest = weights[0], highest = weights[0];
  for (const Floats& column : weights) {
    lowest = lesser(lowest, column);
    highest = greater(highest, column);
  }
  store_halves(scales, (highest - lowest) / static_cast<float>(format.level_bound));
  store_halves(scales + Geometry(format).minimums_at(), lowest);
  return rounded_to_half(lowest);
}

// Returns whether all weights and scales are finite.
template <class L>
bool store_codes(const Columns& weights, Floats scale, Floats minimum,
                 const LevelRounder<L>& rounder, uint8_t* codes, int row) {
  const Floats inverse = reciprocal_or_zero(scale);
  Floats poison = scale * 0.f + minimum * 0.f;
  for (int first = 0; first < kQuads; first += L::kQuadsPerStep) {
    Words quads[L::kQuadsPerStep] = {};
    for (int i = 0; i < 4 * L::kQuadsPerStep; ++i) {
      const Floats weight = weights[4 * first + i];
      poison += weight * 0.f;
      quads[i / 4] |= rounder.nearest_code((weight - minimum) * inverse) << 8 * (i % 4);
    }
    L::pack(quads, codes + L::lines_at(first, row));
  }
  return fold_lanes<1>(poison)[0] == 0;
}

// Reads one group of kLanes rows, as the multiplies will see it, and transposes it.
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

inline bool quantize(int threads, const Matrix& matrix, const Rounding& rounding,
                     const float* source, int64_t first_row, int64_t row_count) {
  std::atomic<bool> finite{true};
  const int64_t groups = group_count(matrix),
                errors_each = rounding.feedback ? groups * kGroupSize : 0;
  const Geometry places(matrix.format);
  Floats* const errors = Scratch().take<Floats>(threads * errors_each);
  with_undivided_layout(matrix.format, [&](auto layout) {
    using L = decltype(layout);
    const LevelRounder<L> rounder(matrix.format);
    run_team(threads, [&](Worker& worker) {
      const ErrorFeedback<L> feedback(rounding, rounder, errors + worker.index * errors_each);
      worker.share(divide_up(row_count, kPanelRows), [&](int64_t panel) {
        uint8_t* start =
            matrix.panels + (first_row / kPanelRows + panel) * places.panel_bytes(groups);
        for (int row = 0; row < kPanelRows; row += kLanes) {
          for (int64_t group = 0; group < groups; ++group) {
            uint8_t *block = start + places.block_at(group), *scales = block + 2 * row;
            Columns weights;
            Floats minimum = {};
            gather_columns(matrix, source, panel * kPanelRows + row, row_count, group, weights);
            if (rounding.feedback) {
              store_halves(scales, feedback.adjust(weights, group));
            } else {
              minimum = store_scales(weights, matrix.format, rounding, rounder, scales);
            }
            if (!store_codes(weights, load_halves(scales), minimum, rounder,
                             block + places.codes_at(), row)) {
              finite.store(false, std::memory_order_relaxed);
            }
          }
        }
      });
    });
  });
  return finite.load();
}
