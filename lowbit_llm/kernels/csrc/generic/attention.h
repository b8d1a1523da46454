// Causal attention over cached pages.
//
// A query's keys fall into fixed segments, counted from its sequence's first token. Each segment
// gives a softmax partial, summed in key order, and partials merge in segment order. No step looks
// at other queries or at the thread count, so prefill, decode and split decode give the same bits.

constexpr int kSegmentKeys = 256;
// The heads that share a KV head, for one or more tokens, form the rows of a block.
constexpr int kBlockRows = 48;
constexpr int kProductRows = 6;

// Softmax over some keys: the largest score, the sum of e^(score - largest), the weighted values.
struct alignas(64) Partial {
  float weighted[kMaxHeadSize];
  float largest, total;  // total 0: no key yet
};

struct AttentionWorkspace {
  float queries[kBlockRows][kMaxHeadSize + 16];  // padded against cache-set conflicts
  float scores[kBlockRows][kSegmentKeys + 16];
  Partial segment[kBlockRows], merged[kBlockRows];
};

// out[row][column] (+)= sum over i < depth of left[row][i] * right[i][column], in order of i.
template <class Element>
struct Product {
  const float* left;
  int64_t left_stride;
  const Element* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride, depth;
  bool accumulate;
  const Element* next_right;  // the next page, prefetched at the same offsets
};

template <int Rows, int Vectors, class Element>
LOWBIT_INLINE void product_tile(const Product<Element>& product, int64_t row, int64_t column) {
  const float* left = product.left + row * product.left_stride;
  float* out = product.out + row * product.out_stride + column;
  Floats sums[Rows][Vectors];
  LOWBIT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    LOWBIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] =
          product.accumulate ? load<Floats>(out + r * product.out_stride + v * kLanes) : Floats{};
    }
  }
  for (int64_t i = 0; i < product.depth; ++i) {
    const int64_t at = i * product.right_stride + column;
    Floats right[Vectors];
    LOWBIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (v * kLanes * sizeof(Element) % 64 == 0)
        prefetch(product.next_right, (at + v * kLanes) * sizeof(Element));
      right[v] = load_cached(product.right + at + v * kLanes);
    }
    LOWBIT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats factor = splat(left[r * product.left_stride + i]);
      LOWBIT_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(factor, right[v], sums[r][v]);
    }
  }
  LOWBIT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    LOWBIT_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + r * product.out_stride + v * kLanes, sums[r][v]);
  }
}

// Covers columns [column, columns) of `Rows` rows with the widest tiles that fit.
template <int Rows, int Vectors, class Element>
void product_columns(const Product<Element> product, int64_t row, int64_t column, int64_t columns) {
  for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
    product_tile<Rows, Vectors>(product, row, column);
  }
  if constexpr (Vectors > 1) {
    if (column < columns) product_columns<Rows, Vectors / 2>(product, row, column, columns);
  }
}

template <int Rows = kProductRows, class Element>
LOWBIT_INLINE void run_product(const Product<Element>& product, int64_t row, int64_t rows,
                               int64_t columns) {
  constexpr int kVectors = Rows == 1 ? 8 : 4 * Rows + 4 <= kVectorRegisters ? 4 : 2;
  for (; row + Rows <= rows; row += Rows) product_columns<Rows, kVectors>(product, row, 0, columns);
  if constexpr (Rows > 1) run_product<Rows - 1>(product, row, rows, columns);
}

struct KeyRange {
  int64_t begin, end;

  bool empty() const { return begin >= end; }
  KeyRange within(int64_t start, int64_t size) const {
    return {std::max(begin, start), std::min(end, start + size)};
  }
};

// Rows [first_row, first_row + rows) of one sequence and KV head; row = token * group + head.
struct QueryBlock {
  const Attention* attention;
  const Sequence* sequence;
  int64_t kv_head, first_token, first_row, rows;  // first_token: the sequence's, in the batch

  int64_t group() const { return attention->heads / attention->kv_heads; }
  int64_t token(int64_t row) const { return (first_row + row) / group(); }
  float* find(const Heads& heads, int64_t row) const {
    return heads.at(first_token + token(row), kv_head * group() + (first_row + row) % group());
  }
  KeyRange visible(int64_t row) const {
    const int64_t end = sequence->past + token(row) + 1;
    return {attention->window ? std::max<int64_t>(0, end - attention->window) : 0, end};
  }
  KeyRange visible_to_any() const { return {visible(0).begin, visible(rows - 1).end}; }
};

// Turns one row's scores into e^(score - largest), and zero outside `visible`. Ranges count from
// the segment's start; `computed` covers whole pages.
inline void exponentiate(float* scores, KeyRange computed, KeyRange visible, float soft_cap,
                         Partial& partial) {
  Floats largest = splat(-kInfinity);
  for (int64_t key = computed.begin; key < computed.end; key += kLanes) {
    Floats score = load<Floats>(scores + key);
    if (soft_cap != 0) score = hyperbolic_tangent(score / soft_cap) * soft_cap;
    if (key < visible.begin || key + kLanes > visible.end) {
      const Ints keys = lane_numbers() + static_cast<int32_t>(key);
      const Ints seen = (keys >= static_cast<int32_t>(visible.begin)) &
                        (keys < static_cast<int32_t>(visible.end));
      score = seen != 0 ? score : splat(-kInfinity);
    }
    store(scores + key, score);
    largest = greater(largest, score);
  }
  partial.largest = visible.empty() ? 0 : largest_lane(largest);
  Floats total = {};
  for (int64_t key = computed.begin; key < computed.end; key += kLanes) {
    const Floats weight = exponential(load<Floats>(scores + key) - partial.largest);
    store(scores + key, weight);
    total += weight;
  }
  partial.total = fold_lanes<1>(total)[0];
}

// The partials of a block's rows over one segment. Slots past the last key hold anything, so they
// are neither used as scores nor read as values.
template <class Element>
void attend_segment(const QueryBlock& block, int64_t segment, AttentionWorkspace& workspace,
                    Partial* partials) {
  const Attention& attention = *block.attention;
  const HeadPages<Element> head(attention, *block.sequence, block.kv_head);
  const int64_t start = segment * kSegmentKeys, size = attention.head_size;
  const KeyRange all_keys = block.visible_to_any(), keys = all_keys.within(start, kSegmentKeys);
  const int64_t first_page = keys.begin / kPageTokens, end_page = divide_up(keys.end, kPageTokens);
  constexpr int64_t kQueryStride = std::extent_v<decltype(workspace.queries), 1>;
  constexpr int64_t kScoreStride = std::extent_v<decltype(workspace.scores), 1>;
  const auto scale_scores = [&](int64_t row, int64_t page, const float* scales, KeyRange range) {
    for (int64_t key = range.begin; key < range.end; ++key) {
      workspace.scores[row][key - start] *= scales[key - page * kPageTokens];
    }
  };

  for (int64_t page = first_page; page < end_page; ++page) {
    const Element* next = page + 1 < end_page ? head.keys(page + 1) : head.values(first_page);
    run_product(Product<Element>{workspace.queries[0], kQueryStride, head.keys(page), kPageTokens,
                                 workspace.scores[0] + page * kPageTokens - start, kScoreStride,
                                 size, false, next},
                0, block.rows, kPageTokens);
    for (int64_t row = 0; head.kScaled && row < block.rows; ++row) {
      scale_scores(row, page, head.key_scales(page), keys.within(page * kPageTokens, kPageTokens));
    }
  }
  for (int64_t row = 0; row < block.rows; ++row) {
    const KeyRange visible = block.visible(row).within(start, kSegmentKeys);
    exponentiate(workspace.scores[row],
                 {first_page * kPageTokens - start, end_page * kPageTokens - start},
                 {visible.begin - start, visible.end - start}, attention.soft_cap, partials[row]);
  }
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
    run_product(
        Product<Element>{workspace.scores[0] + range.begin - start, kScoreStride,
                         head.values(page) + range.begin % kPageTokens * size, size,
                         reinterpret_cast<float*>(partials), sizeof(Partial) / sizeof(float),
                         range.end - range.begin, page != first_page, next},
        0, block.rows, size);
  }
}

inline void merge(Partial& merged, const Partial& next, int size) {
  if (next.total == 0) return;
  if (merged.total == 0) {
    std::copy_n(next.weighted, size, merged.weighted);
    merged.largest = next.largest;
    merged.total = next.total;
    return;
  }
  const float largest = std::max(merged.largest, next.largest);
  const Floats old_weight = exponential(splat(merged.largest - largest));
  const Floats new_weight = exponential(splat(next.largest - largest));
  for (int i = 0; i < size; i += kLanes) {
    store(merged.weighted + i, load<Floats>(merged.weighted + i) * old_weight +
                                   load<Floats>(next.weighted + i) * new_weight);
  }
  merged.largest = largest;
  merged.total = merged.total * old_weight[0] + next.total * new_weight[0];
}

// Attention for one call: shares out blocks of queries or, when those are few, their segments.
class AttentionRun {
 public:
  // Takes memory for fewer tokens too.
  AttentionRun(Scratch& scratch, int threads, int64_t most_heads_per_kv_head, const Batch& batch) {
    int64_t longest = 0;
    for (int64_t i = 0; i < batch.count; ++i)
      longest = std::max(longest, batch.sequences[i].past + batch.sequences[i].tokens);
    segments_ = divide_up(longest, kSegmentKeys);
    most_split_blocks_ = threads > 1 && segments_ > 1 ? kBlocksPerThread * threads : 0;
    split_rows_ = std::min<int64_t>(kBlockRows, most_heads_per_kv_head);
    workspaces_ = scratch.take<AttentionWorkspace>(threads);
    // Rounded up, so that a growing context seldom allocates.
    partials_ = scratch.take<Partial>(most_split_blocks_ * round_up(segments_, 16) * split_rows_);
  }

  // The output is multiplied by the sigmoid of `gate`, if there is one.
  void run(Worker& worker, const Attention& attention, const Batch& batch, const Heads& queries,
           const Heads& gate, const Heads& output) const {
    const Sequence* sequences = batch.sequences;
    AttentionWorkspace& workspace = workspaces_[worker.index];
    const int64_t group = attention.heads / attention.kv_heads;
    int64_t blocks = 0, most_rows = 0;
    for (int64_t i = 0; i < batch.count; ++i) {
      blocks += attention.kv_heads * divide_up(sequences[i].tokens * group, kBlockRows);
      most_rows = std::max(most_rows, sequences[i].tokens * group);
    }
    const auto load_queries = [&](const QueryBlock& block) {
      for (int64_t row = 0; row < block.rows; ++row) {
        const float* query = block.find(queries, row);
        for (int i = 0; i < attention.head_size; i += kLanes) {
          store(workspace.queries[row] + i, load<Floats>(query + i) * attention.scale);
        }
      }
    };
    const auto compute = [&](const QueryBlock& block, int64_t segment, Partial* partials) {
      with_cache_element(attention, [&](auto element) {
        attend_segment<decltype(element)>(block, segment, workspace, partials);
      });
    };

    const bool split = blocks <= most_split_blocks_ && most_rows <= split_rows_;
    if (split) {
      worker.share(blocks * segments_, [&](int64_t item) {
        const QueryBlock block = find_block(attention, sequences, item / segments_);
        const int64_t segment = item % segments_;
        if (block.visible_to_any().within(segment * kSegmentKeys, kSegmentKeys).empty()) return;
        load_queries(block);
        compute(block, segment, partials_ + item * split_rows_);
      });
    }
    worker.share(blocks, [&](int64_t item) {
      const QueryBlock block = find_block(attention, sequences, item);
      if (!split) load_queries(block);
      for (int64_t row = 0; row < block.rows; ++row) workspace.merged[row].total = 0;
      const KeyRange keys = block.visible_to_any();
      for (int64_t segment = keys.begin / kSegmentKeys; segment * kSegmentKeys < keys.end;
           ++segment) {
        Partial* partials =
            split ? partials_ + (item * segments_ + segment) * split_rows_ : workspace.segment;
        if (!split) compute(block, segment, partials);
        for (int64_t row = 0; row < block.rows; ++row)
          merge(workspace.merged[row], partials[row], attention.head_size);
      }
      for (int64_t row = 0; row < block.rows; ++row) {
        const Partial& merged = workspace.merged[row];
        float* to = block.find(output, row);
        const float* gates = gate.values ? block.find(gate, row) : nullptr;
        for (int i = 0; i < attention.head_size; i += kLanes) {
          const Floats value = load<Floats>(merged.weighted + i) / merged.total;
          store(to + i, gates ? value * sigmoid(load<Floats>(gates + i)) : value);
        }
      }
    });
  }

 private:
  static constexpr int kBlocksPerThread = 3;

  static QueryBlock find_block(const Attention& attention, const Sequence* sequence, int64_t item) {
    const int64_t group = attention.heads / attention.kv_heads;
    for (int64_t first_token = 0;; first_token += sequence->tokens, ++sequence) {
      const int64_t rows = sequence->tokens * group, blocks = divide_up(rows, kBlockRows);
      if (item < blocks * attention.kv_heads) {
        const int64_t first_row = item % blocks * kBlockRows;
        return {&attention,  sequence,  item / blocks,
                first_token, first_row, std::min<int64_t>(kBlockRows, rows - first_row)};
      }
      item -= blocks * attention.kv_heads;
    }
  }

  int64_t segments_, most_split_blocks_, split_rows_;
  AttentionWorkspace* workspaces_;
  Partial* partials_;  // [block][segment][row]
};

inline void attend(int threads, const Attention& attention, const Sequence* sequences,
                   int64_t sequence_count, const float* queries, float* output) {
  Scratch scratch;
  const Batch batch(sequences, sequence_count);
  const AttentionRun attention_run(scratch, threads, attention.heads / attention.kv_heads, batch);
  run_team(threads, [&](Worker& worker) {
    attention_run.run(worker, attention, batch,
                      Heads::dense(queries, attention.heads, attention.head_size), {},
                      Heads::dense(output, attention.heads, attention.head_size));
  });
}
