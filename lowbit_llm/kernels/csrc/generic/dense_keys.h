// Attention over whole pages, whose keys lie as the product of the scores reads them.

// What to fetch while a page's keys or values are multiplied.
template <class Element>
LaterRows rows_after(const HeadPages<Element>& head, KeyRange all_keys, int64_t page, Field field) {
  constexpr int64_t kSegmentPages = kSegmentKeys / kPageTokens;
  const Range all{all_keys.begin / kPageTokens, divide_up(all_keys.end, kPageTokens)};
  // After a head's last page comes the first of the next head, which lies beside its own.
  const auto start_of = [&](int64_t later, Field of) {
    int64_t beside = 0;
    for (; later >= all.end; later -= all.size()) beside += head.bytes();
    return reinterpret_cast<uintptr_t>(of == Field::kKeys ? head.keys(later) : head.values(later)) +
           beside;
  };
  const int64_t rows = field == Field::kKeys ? head.size(field) : kPageTokens;
  const int64_t row_bytes = kPageTokens * head.size(field) / rows * sizeof(Element);
  LaterRows later{{}, row_bytes};
  // Intel's servers read eight pages at once faster than one, and AMD's CPUs one long stream.
  if (kLanes >= 16 && !kTunedForAmd) {
    // Two eighths of each of the next four pages, so that each is complete when its turn comes.
    for (int i = 0; i < LaterRows::kCount; ++i) {
      later.starts[i] =
          start_of(page + 4 - i % 4, field) + i * rows / LaterRows::kCount * row_bytes;
    }
    return later;
  }
  // A segment's keys are read, and then its values.
  const bool is_last = page + 1 == all.end || (page + 1) % kSegmentPages == 0;
  const uintptr_t next =
      !is_last ? start_of(page + 1, field)
      : field == Field::kKeys
          ? start_of(std::max(all.begin, page - page % kSegmentPages), Field::kValues)
          : start_of(page + 1, Field::kKeys);
  return LaterRows::in_order(reinterpret_cast<const void*>(next), row_bytes);
}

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
    const LaterRows later = rows_after(head, all_keys, page, Field::kKeys);
    LOWBIT_ISA::multiply_floats(
        Product<Element>{workspace.queries[0], kQueryStride, head.keys(page), kPageTokens,
                         workspace.scores[0] + page * kPageTokens - start, kScoreStride,
                         attention.head_size, false, &later},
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
    const LaterRows later = rows_after(head, all_keys, page, Field::kValues);
    LOWBIT_ISA::multiply_floats(
        Product<Element>{workspace.scores[0] + range.begin - start, kScoreStride,
                         head.values(page) + range.begin % kPageTokens * size, size,
                         reinterpret_cast<float*>(partials), kPartialStride,
                         range.end - range.begin, page != first_page, &later},
        block.rows, size);
  }
}
