// The parts of attention that do not depend on how keys lie in the cache.
//
// A query's keys fall into fixed segments, counted from its sequence's first token. Each segment
// gives a softmax partial, summed in key order, and partials merge in segment order. No step looks
// at other queries or at the thread count, so prefill, decode and split decode give the same bits.

constexpr int kSegmentKeys = 256;
// The heads that share a KV head, for one or more tokens, form the rows of a block.
constexpr int kBlockRows = 48;
// A latent query multiplies both a key and a value.
constexpr int kMaxQuerySize = 2 * kMaxHeadSize;
// Rows are padded against cache-set conflicts.
constexpr int64_t kQueryStride = kMaxQuerySize + 16, kScoreStride = kSegmentKeys + 16;

// Softmax over some keys: the largest score, the sum of e^(score - largest), the weighted values.
struct alignas(64) Partial {
  float weighted[kMaxHeadSize];
  float largest, total;  // total 0: no key yet
};
constexpr int64_t kPartialStride = sizeof(Partial) / sizeof(float);

struct AttentionWorkspace {
  float queries[kBlockRows][kQueryStride];
  float scores[kBlockRows][kScoreStride];
  float gathered[kPageTokens * kQueryStride];
  Partial segment[kBlockRows], merged[kBlockRows];
};

struct KeyRange {
  int64_t begin, end;

  bool empty() const { return begin >= end; }
  KeyRange within(int64_t start, int64_t size) const {
    return {std::max(begin, start), std::min(end, start + size)};
  }
};

// An Attend op, with its slices found.
struct AttentionCall {
  const Attention& attention;
  Heads queries, output;
  const float* sinks = nullptr;
  Heads value_queries = {}, chosen = {};
  int32_t chosen_run = 1;
  const int32_t* ahead = nullptr;

  bool is_latent() const { return value_queries.values; }
  int64_t group() const { return attention.heads / attention.kv_heads; }
};

// Rows [first_row, first_row + rows) of one sequence and KV head; row = token * group + head.
struct QueryBlock {
  const AttentionCall& call;
  const Sequence& sequence;
  int64_t kv_head, first_token, first_row, rows;  // first_token: the sequence's, in the batch

  int64_t token(int64_t row) const { return (first_row + row) / call.group(); }
  int64_t head(int64_t row) const {
    return kv_head * call.group() + (first_row + row) % call.group();
  }
  float* find(const Heads& heads, int64_t row) const {
    return heads.at(first_token + token(row), head(row));
  }
  // Neither end ever moves back from one row to the next.
  KeyRange visible(int64_t row) const {
    const int64_t index = token(row), position = sequence.past + index;
    const int64_t window = call.attention.window;
    const int64_t end = position + 1 + (call.ahead ? call.ahead[sequence.first_row + index] : 0);
    if (window == 0) return {0, end};
    if (call.attention.is_chunked) return {position / window * window, end};
    int64_t reach = window;
    // A token that sees ahead as far as this one is in its span, and so in this step.
    if (call.attention.sees_whole_span && call.ahead)
      while (reach <= index && call.ahead[sequence.first_row + index - reach] >= reach) ++reach;
    return {std::max<int64_t>(0, position + 1 - reach), end};
  }
  KeyRange visible_to_any() const { return {visible(0).begin, visible(rows - 1).end}; }
};

// Turns one row's scores into e^(score - largest), and zero outside `visible`. Ranges count from
// the segment's start; `computed` covers whole vectors.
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
  partial.largest = largest_lane(largest);
  if (partial.largest == -kInfinity) partial.largest = 0;
  Floats total = {};
  for (int64_t key = computed.begin; key < computed.end; key += kLanes) {
    const Floats weight = exponential(load<Floats>(scores + key) - partial.largest);
    store(scores + key, weight);
    total += weight;
  }
  partial.total = fold_lanes<1>(total)[0];
}

// The same for each row of a block, over the whole pages of a segment that any row sees.
inline void exponentiate_rows(const QueryBlock& block, int64_t segment,
                              AttentionWorkspace& workspace, Partial* partials) {
  const int64_t start = segment * kSegmentKeys;
  const KeyRange keys = block.visible_to_any().within(start, kSegmentKeys);
  const KeyRange pages{keys.begin / kPageTokens * kPageTokens - start,
                       round_up(keys.end, kPageTokens) - start};
  for (int64_t row = 0; row < block.rows; ++row) {
    const KeyRange visible = block.visible(row).within(start, kSegmentKeys);
    exponentiate(workspace.scores[row], pages, {visible.begin - start, visible.end - start},
                 block.call.attention.soft_cap, partials[row]);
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
  const Floats weights = exponential(Floats{merged.largest - largest, next.largest - largest});
  const float old_weight = weights[0], new_weight = weights[1];
  for (int i = 0; i < size; i += kLanes) {
    store(merged.weighted + i, load<Floats>(merged.weighted + i) * old_weight +
                                   load<Floats>(next.weighted + i) * new_weight);
  }
  merged.largest = largest;
  merged.total = merged.total * old_weight + next.total * new_weight;
}
