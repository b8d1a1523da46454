// Attention over whole pages, whose keys lie as the product of the scores reads them.

// The partials of a block's rows over one segment. Slots past the last key hold anything, so they
// are neither used as scores nor read as values.
template <class Element>
void attend_dense(const QueryBlock& block, int64_t segment, AttentionWorkspace& workspace,
                  Partial* partials) {
  const Attention& attention = block.call.attention;
  const HeadPages<Element> head(attention, block.sequence, block.kv_head);
  const int64_t start = segment * kSegmentKeys, size = attention.value_size;
  const KeyRange all_keys = block.visible_to_any(), keys = all_keys.within(start, kSegmentKeys);
  const int64_t first_page = keys.begin / kPageTokens, end_page = divide_up(keys.end, kPageTokens);
  const auto scale_scores = [&](int64_t row, int64_t page, const float* scales, KeyRange range) {
    for (int64_t key = range.begin; key < range.end; ++key) {
      workspace.scores[row][key - start] *= scales[key - page * kPageTokens];
    }
  };

  for (int64_t page = first_page; page < end_page; ++page) {
    const Element* next = page + 1 < end_page ? head.keys(page + 1) : head.values(first_page);
    LOWBIT_ISA::multiply_floats(
        Product<Element>{workspace.queries[0], kQueryStride, head.keys(page), kPageTokens,
                         workspace.scores[0] + page * kPageTokens - start, kScoreStride,
                         attention.head_size, false, next},
        block.rows, kPageTokens);
    for (int64_t row = 0; head.kScaled && row < block.rows; ++row) {
      scale_scores(row, page, head.key_scales(page), keys.within(page * kPageTokens, kPageTokens));
    }
  }
  exponentiate_rows(block, segment, workspace, partials);
  for (int64_t page = first_page; page < end_page; ++page) {
    const KeyRange range = keys.within(page * kPageTokens, kPageTokens);
    for (int64_t row = 0; head.kScaled && row < block.rows; ++row) {
      scale_scores(row, page, head.value_scales(page), range);
    }
    // After a head's last page comes the next head, which follows it in the first page.
    const Element* next = page + 1 < end_page ? head.values(page + 1)
                          : keys.end < all_keys.end
                              ? head.keys(page + 1)
                              : head.values(all_keys.begin / kPageTokens) + kPageTokens * size;
    LOWBIT_ISA::multiply_floats(
        Product<Element>{workspace.scores[0] + range.begin - start, kScoreStride,
                         head.values(page) + range.begin % kPageTokens * size, size,
                         reinterpret_cast<float*>(partials), kPartialStride,
                         range.end - range.begin, page != first_page, next},
        block.rows, size);
  }
}
