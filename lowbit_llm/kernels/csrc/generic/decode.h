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
