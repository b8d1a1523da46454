// From an MLP's input to the rounded input of its down projection, one group of outputs at a time.
// So gate and up, a layer's largest activations, never leave the cache of the core that made them.

class GatedProjection {
 public:
  GatedProjection(Scratch& scratch, int threads, int64_t tokens, int64_t most_width)
      : own_floats_(tokens * kStride),
        outputs_(scratch.take<float>(threads * own_floats_)),
        // A tile may read past the last token.
        rounded_(
            scratch.take<InputGroup>(tokens * divide_up(most_width, kGroupSize) + kTileTokens)) {}

  // Otherwise something needs whole rows of floats, or the groups are too few to share evenly.
  // A few tokens wait for memory, which is quicker with one matrix at a time.
  static bool applies(const GatedMlp& mlp, int64_t tokens, const Worker& worker) {
    const Matrix &gate = mlp.gate_up[0], &up = mlp.gate_up[mlp.gate_up_count - 1];
    const bool adapted = gate.adapter.rank || up.adapter.rank || mlp.down.adapter.rank;
    return tokens > kDirectTokens && !adapted && !mlp.down.input_order &&
           mlp.down.columns % kGroupSize == 0 &&
           group_count(mlp.down) >= kGroupsPerWorker * worker.count && rounds_input_alike(gate, up);
  }

  RoundedInput run(Worker& worker, const GatedMlp& mlp, const RoundedInput& input,
                   uint8_t* unpack_buffer) const {
    const Matrix &down = mlp.down, &gate = mlp.gate_up[0];
    const Matrix up = mlp.gate_up_count == 2 ? mlp.gate_up[1] : rows_from(gate, down.columns);
    const RoundedInput result{rounded_, input.tokens, group_count(down)};
    float* const outputs = outputs_ + worker.index * own_floats_;
    const ReadGated read{outputs, kStride, kGroupSize, mlp.activation};
    const Range own = worker.own(result.groups_per_token);
    worker.share(result.groups_per_token, [&](int64_t group) {
      constexpr int64_t kTiles = kGroupSize / kTileRows;
      // Numbered from this group's first tile.
      const Tiles tiles =
          Tiles{0, kTiles}.in_share((own.begin - group) * kTiles, (own.end - group) * kTiles);
      const auto compute = [&](const Matrix& matrix, float* to) {
        multiply_tiles(rows_from(matrix, group * kGroupSize), tiles, input, {to, kStride, false},
                       unpack_buffer);
      };
      compute(gate, outputs);
      compute(up, outputs + kGroupSize);
      round_groups(
          down, input.tokens,
          [&](int64_t token, Floats(&values)[kGroupVectors]) {
            read(token, 0, kGroupSize, values);
          },
          [&](int64_t) { return group; }, [&](int64_t token) { return result.at(token, group); });
    });
    return result;
  }

 private:
  static constexpr int kGroupsPerWorker = 4;
  static constexpr int64_t kStride = spread_stride(2 * kGroupSize);

  const int64_t own_floats_;
  float* const outputs_;  // per worker: [tokens][kStride], a group of gate and then one of up
  InputGroup* const rounded_;
};
