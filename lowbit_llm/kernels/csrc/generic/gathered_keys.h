// Attention over keys that lie by token: latent ones, which are the values too, and sparse ones.
//
// A block lists the keys that any of its rows sees. A key that a row does not see adds exact zeros
// to its sums, so a row's bits ignore what the other rows have listed.

template <int Stride = 1>
LOWBIT_INLINE void transpose(Floats (&square)[kLanes]) {
  if constexpr (Stride < kLanes) {
    const Ints is_upper = (lane_numbers() & Stride) != 0;
    LOWBIT_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & Stride) continue;
      const Floats low = square[i], high = square[i + Stride];
      square[i] = is_upper ? swap_lanes<Stride>(high) : low;
      square[i + Stride] = is_upper ? high : swap_lanes<Stride>(low);
    }
    transpose<2 * Stride>(square);
  }
}

// The keys of one segment that a block reads.
class KeyList {
 public:
  KeyList(const QueryBlock& block, int64_t segment)
      : block_(block), start_(segment * kSegmentKeys) {
    const KeyRange keys = block.visible_to_any().within(start_, kSegmentKeys);
    const bool is_sparse = block.call.chosen.values;
    if (is_sparse) mark_chosen();
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      positions[count] = key;
      count += !is_sparse || chosen_by_[key - start_];
    }
    // Products take whole vectors of keys.
    for (int i = count; i % 16; ++i) positions[i] = positions[count - 1];
  }

  // Hides what a row has not chosen, and gives the part of the list that it may see.
  KeyRange narrow(int64_t row, float* scores) const {
    const int64_t token = block_.token(row) - block_.token(0);
    for (int i = 0; block_.call.chosen.values && i < count; ++i)
      scores[i] = chosen_by_[positions[i] - start_] >> token & 1 ? scores[i] : -kInfinity;
    const auto place = [&](int64_t key) {
      return std::lower_bound(positions, positions + count, key) - positions;
    };
    const KeyRange visible = block_.visible(row);
    return {place(visible.begin), place(visible.end)};
  }

  int64_t positions[kSegmentKeys];
  int count = 0;

 private:
  void mark_chosen() {
    static_assert(kBlockRows <= 64, "a bit for each token of a block");
    const int64_t run = block_.call.chosen_run, first = block_.token(0);
    std::fill_n(chosen_by_, kSegmentKeys, 0);
    for (int64_t token = first; token <= block_.token(block_.rows - 1); ++token) {
      const auto mark = [&](KeyRange keys) {
        keys = keys.within(start_, kSegmentKeys);
        for (int64_t key = keys.begin; key < keys.end; ++key)
          chosen_by_[key - start_] |= uint64_t{1} << (token - first);
      };
      const float* runs = block_.call.chosen.row(block_.first_token + token);
      const float* end = runs + block_.call.chosen.size;
      const float lowest = start_ / run, highest = (start_ + kSegmentKeys) / run;
      for (const float* each = std::lower_bound(runs, end, lowest);
           each < end && *each >= lowest && *each <= highest; ++each) {
        const int64_t key = static_cast<int64_t>(*each) * run;
        mark({key, key + run});
      }
      // The tokens after the last whole run are always seen.
      const int64_t length = block_.sequence.past + token + 1;
      mark({length / run * run, length});
    }
  }

  const QueryBlock& block_;
  const int64_t start_;
  uint64_t chosen_by_[kSegmentKeys];
};

// to[column][kPageTokens] = the cached rows of these positions, whose count is a multiple of 16.
template <class Element>
void gather_columns(const HeadPages<Element>& head, Field field, const int64_t* positions,
                    int count, float* to) {
  for (int first = 0; first < count; first += kLanes) {
    const Element* rows[kLanes];
    Floats scales;
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = head.row(field, positions[first + i]);
      scales[i] = head.scale(field, positions[first + i]);
    }
    for (int column = 0; column < head.size(field); column += kLanes) {
      Floats square[kLanes];
      LOWBIT_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load_cached(rows[i] + column);
      transpose(square);
      LOWBIT_UNROLL
      for (int i = 0; i < kLanes; ++i)
        store(to + (column + i) * kPageTokens + first,
              head.kScaled ? square[i] * scales : square[i]);
    }
  }
}

// to[position's place][kQueryStride] = its cached row.
template <class Element>
void gather_rows(const HeadPages<Element>& head, Field field, const int64_t* positions, int count,
                 float* to) {
  for (int i = 0; i < count; ++i, to += kQueryStride) {
    const Element* row = head.row(field, positions[i]);
    const float scale = head.scale(field, positions[i]);
    for (int column = 0; column < head.size(field); column += kLanes)
      store(to + column, load_cached(row + column) * scale);
  }
}

// The partials of a block's rows over one segment.
template <class Element>
void attend_gathered(const QueryBlock& block, int64_t segment, AttentionWorkspace& workspace,
                     Partial* partials) {
  const AttentionCall& call = block.call;
  const HeadPages<Element> head(call.attention, block.sequence, block.kv_head);
  const KeyList list(block, segment);
  const int padded = round_up(list.count, 16), key_size = head.size(Field::kKeys);
  float* const gathered = workspace.gathered;

  for (int first = 0; first < padded; first += kPageTokens) {
    const int count = std::min(kPageTokens, padded - first);
    gather_columns(head, Field::kKeys, list.positions + first, count, gathered);
    if (call.is_latent()) {
      gather_columns(head, Field::kValues, list.positions + first, count,
                     gathered + key_size * kPageTokens);
    }
    LOWBIT_ISA::multiply_floats(
        Product<float>{workspace.queries[0], kQueryStride, gathered, kPageTokens,
                       workspace.scores[0] + first, kScoreStride,
                       key_size + call.value_queries.size, false},
        block.rows, count);
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    float* scores = workspace.scores[row];
    exponentiate(scores, {0, padded}, list.narrow(row, scores), 0, partials[row]);
  }
  // A sum by lanes would depend on each key's place in the list.
  float totals[kBlockRows] = {};
  for (int i = 0; i < list.count; ++i) {
    for (int64_t row = 0; row < block.rows; ++row) totals[row] += workspace.scores[row][i];
  }
  for (int64_t row = 0; row < block.rows; ++row) partials[row].total = totals[row];

  const Field summed = call.is_latent() ? Field::kKeys : Field::kValues;
  for (int first = 0; first < list.count; first += kPageTokens) {
    const int count = std::min(kPageTokens, list.count - first);
    gather_rows(head, summed, list.positions + first, count, gathered);
    LOWBIT_ISA::multiply_floats(
        Product<float>{workspace.scores[0] + first, kScoreStride, gathered, kQueryStride,
                       partials->weighted, kPartialStride, count, first > 0},
        block.rows, head.size(summed));
  }
}
