// Attention over packed pages, by the same integer multiplies as the weights'.

struct PackedWorkspace {
  // A tile may read past the last token.
  InputGroup rounded_queries[kBlockRows * kMaxHeadSize / kGroupSize + kTileTokens];
  InputGroup rounded_weights[kBlockRows + kTileTokens];
  alignas(64) uint8_t unpacked[unpack_buffer_bytes(kMaxHeadSize / kGroupSize)];
};

// The partials of a block's rows over one segment, still rotated. A key that a row does not see has
// a weight of zero, and so adds exact zeros, whatever its codes are.
inline void attend_packed(const QueryBlock& block, int64_t segment, const RoundedInput& queries,
                          AttentionWorkspace& workspace, PackedWorkspace& packed,
                          Partial* partials) {
  const PackedHead head(block.call.attention, block.sequence, block.kv_head);
  const int64_t start = segment * kSegmentKeys;
  const KeyRange all_keys = block.visible_to_any(), keys = all_keys.within(start, kSegmentKeys);
  const int64_t first_page = keys.begin / kPageTokens, end_page = divide_up(keys.end, kPageTokens);

  Matrix matrix = head.key_matrix();
  for (int64_t page = first_page; page < end_page; ++page) {
    matrix.panels = head.keys(page);
    multiply_tiles(matrix, {0, kPageTokens / kTileRows}, queries,
                   {workspace.scores[0] + page * kPageTokens - start, kScoreStride, false},
                   packed.unpacked, head.values(page));
  }
  exponentiate_rows(block, segment, workspace, partials);

  matrix = head.value_matrix();
  const RoundedInput weights{packed.rounded_weights, block.rows, 1};
  constexpr int kSegmentPages = kSegmentKeys / kPageTokens;
  for (int64_t page = first_page; page < end_page; ++page) {
    // Slots past the last key hold anything.
    float scales[kPageTokens] = {};
    const int64_t first = page * kPageTokens;
    const KeyRange held = keys.within(first, kPageTokens);
    std::copy(head.value_scales(page) + (held.begin - first),
              head.value_scales(page) + (held.end - first), scales + (held.begin - first));
    const auto read = [&](int64_t row, Floats(&into)[kGroupVectors]) {
      const float* own = workspace.scores[row] + (first - start);
      LOWBIT_UNROLL
      for (int i = 0; i < kGroupVectors; ++i)
        into[i] = load<Floats>(own + i * kLanes) * load<Floats>(scales + i * kLanes);
    };
    round_groups(
        matrix, block.rows, read, [](int64_t) { return 0; },
        [&](int64_t row) { return weights.at(row, 0); });
    matrix.panels = head.values(page);
    const bool goes_on = first + kSegmentKeys < all_keys.end;
    multiply_tiles(matrix, {0, matrix.rows / kTileRows}, weights,
                   {partials->weighted, kPartialStride, page != first_page}, packed.unpacked,
                   goes_on ? head.keys(page + kSegmentPages) : matrix.panels);
  }
}
