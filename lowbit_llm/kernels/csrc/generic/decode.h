// Packed rows back to floats, for embeddings and for `dequantize`.

template <class L>
void decode_row(const Matrix& matrix, int64_t row, float* output) {
  const Geometry places(matrix.format);
  const int lane = static_cast<int>(row % kLanes);
  const int first_row = static_cast<int>(row % kPanelRows) - lane;
  const Bytes table = biased_levels(matrix.format);
  const uint8_t* panel = matrix.panels + row / kPanelRows * places.panel_bytes(group_count(matrix));
  for (int64_t group = 0; group < group_count(matrix); ++group) {
    const uint8_t* block = panel + places.block_at(group);
    typename L::Reader reader;
    int8_t levels[kGroupSize];
    LOWBIT_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const Bytes biased = reader.levels(block + places.codes_at(), quad, first_row, table);
      const Words quads = (Words)(biased - static_cast<uint8_t>(level_bias(L::kNarrow)));
      store<uint32_t>(levels + 4 * quad, quads[lane]);
    }
    Floats values[kGroupVectors];
    for (int i = 0; i < kGroupVectors; ++i) {
      const int part = i * L::kParts / kGroupVectors;
      const Floats scales = places.scales(block, group, part, first_row);
      const float minimum =
          places.has_minimum() ? places.minimums(block, group, part, first_row, scales)[lane] : 0;
      values[i] = load_int8s(levels + i * kLanes) * scales[lane] + minimum;
    }
    if (matrix.format.rotated) rotate_group(values);
    for (int i = 0; i < kGroupVectors; ++i) {
      const int64_t at = group * kGroupSize + i * kLanes;
      const int64_t count = std::min<int64_t>(kLanes, matrix.columns - at);
      const Floats scaled = values[i] * load<Floats>(matrix.input_scale + at);
      if (count > 0 && !matrix.input_order) store_first(output + at, scaled, count);
      for (int j = 0; matrix.input_order && j < count; ++j)
        output[matrix.input_order[at + j]] = scaled[j];
    }
  }
}

inline void decode_row(const Matrix& matrix, int64_t row, float* output) {
  with_layout(matrix.format,
              [&](auto layout) { decode_row<decltype(layout)>(matrix, row, output); });
}

inline void decode_rows(int threads, const Matrix& matrix, const int64_t* rows, int64_t count,
                        float* output) {
  run_team(count > 1 ? threads : 1, [&](Worker& worker) {
    worker.share(count,
                 [&](int64_t i) { decode_row(matrix, rows[i], output + i * matrix.columns); });
  });
}

// One group of kLanes rows, each vector a column. The bits are those of decode_row.
template <class L>
void decode_block(const Matrix& matrix, int64_t row, int64_t group, Floats (&columns)[kGroupSize]) {
  const Geometry places(matrix.format);
  const int first_row = static_cast<int>(row % kPanelRows);
  const Bytes table = biased_levels(matrix.format);
  const uint8_t* block = matrix.panels + places.block_at(group) +
                         row / kPanelRows * places.panel_bytes(group_count(matrix));
  typename L::Reader reader;
  Floats scales = {}, minimums = {};
  LOWBIT_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) {
    if (quad % L::kQuadsPerPart == 0) {
      const int part = quad / L::kQuadsPerPart;
      scales = places.scales(block, group, part, first_row);
      if (places.has_minimum()) minimums = places.minimums(block, group, part, first_row, scales);
    }
    const Words biased = (Words)reader.levels(block + places.codes_at(), quad, first_row, table);
    for (int i = 0; i < 4; ++i) {
      const Ints levels = (Ints)(biased >> (8 * i) & 255) - level_bias(L::kNarrow);
      columns[4 * quad + i] = to_floats(levels) * scales + minimums;
    }
  }
}

inline void rotate_columns(Floats (&columns)[kGroupSize]) {
  for (Floats& column : columns) column *= 0.125f;
  for (int stride = 1; stride < kGroupSize; stride *= 2) {
    for (int start = 0; start < kGroupSize; start += 2 * stride) {
      for (int i = start; i < start + stride; ++i) {
        const Floats low = columns[i], high = columns[i + stride];
        columns[i] = low + high;
        columns[i + stride] = low - high;
      }
    }
  }
}

inline void decode_transposed(int threads, const Matrix& matrix, float* output) {
  const int64_t count = matrix.rows;
  run_team(threads, [&](Worker& worker) {
    worker.share(group_count(matrix), [&](int64_t group) {
      const int64_t first = group * kGroupSize;
      for (int64_t row = 0; row < count; row += kLanes) {
        Floats columns[kGroupSize];
        with_layout(matrix.format, [&](auto layout) {
          decode_block<decltype(layout)>(matrix, row, group, columns);
        });
        if (matrix.format.rotated) rotate_columns(columns);
        for (int64_t at = first; at < std::min(first + kGroupSize, matrix.columns); ++at) {
          const int64_t column = matrix.input_order ? matrix.input_order[at] : at;
          store_first(output + column * count + row, columns[at - first] * matrix.input_scale[at],
                      count - row);
        }
      }
    });
  });
}
