// Attention for one call: shares out blocks of queries or, when those are few, their segments.

class AttentionRun {
 public:
  // Takes memory for fewer tokens too.
  AttentionRun(Scratch& scratch, int threads, int64_t most_heads_per_kv_head, const Batch& batch) {
    segments_ = divide_up(batch.longest(), kSegmentKeys);
    most_split_blocks_ = threads > 1 && segments_ > 1 ? kBlocksPerThread * threads : 0;
    split_rows_ = std::min<int64_t>(kBlockRows, most_heads_per_kv_head);
    workspaces_ = scratch.take<AttentionWorkspace>(threads);
    // Rounded up, so that a growing context seldom allocates.
    partials_ = scratch.take<Partial>(most_split_blocks_ * round_up(segments_, 16) * split_rows_);
  }

  void run(Worker& worker, const AttentionCall& call, const Batch& batch) const {
    AttentionWorkspace& workspace = workspaces_[worker.index];
    int64_t blocks = 0, most_rows = 0;
    for (int64_t i = 0; i < batch.count; ++i) {
      const int64_t rows = batch.sequences[i].tokens * call.group();
      blocks += call.attention.kv_heads * divide_up(rows, kBlockRows);
      most_rows = std::max(most_rows, std::min<int64_t>(rows, kBlockRows));
    }

    const bool split = blocks <= most_split_blocks_ && most_rows <= split_rows_;
    if (split) {
      worker.share(blocks * segments_, [&](int64_t item) {
        const QueryBlock block = find_block(call, batch.sequences, item / segments_);
        const int64_t segment = item % segments_;
        if (block.visible_to_any().within(segment * kSegmentKeys, kSegmentKeys).empty()) return;
        load_queries(block, workspace);
        attend_segment(block, segment, workspace, partials_ + item * split_rows_);
      });
    }
    worker.share(blocks, [&](int64_t item) {
      const QueryBlock block = find_block(call, batch.sequences, item);
      if (!split) load_queries(block, workspace);
      for (int64_t row = 0; row < block.rows; ++row) start(block, row, workspace.merged[row]);
      const KeyRange keys = block.visible_to_any();
      for (int64_t segment = keys.begin / kSegmentKeys; segment * kSegmentKeys < keys.end;
           ++segment) {
        Partial* partials =
            split ? partials_ + (item * segments_ + segment) * split_rows_ : workspace.segment;
        if (!split) attend_segment(block, segment, workspace, partials);
        for (int64_t row = 0; row < block.rows; ++row)
          merge(workspace.merged[row], partials[row], call.output.size);
      }
      for (int64_t row = 0; row < block.rows; ++row) {
        const Partial& merged = workspace.merged[row];
        float* to = block.find(call.output, row);
        for (int i = 0; i < call.output.size; i += kLanes)
          store(to + i, load<Floats>(merged.weighted + i) / merged.total);
      }
    });
  }

 private:
  static constexpr int kBlocksPerThread = 3;

  static QueryBlock find_block(const AttentionCall& call, const Sequence* sequence, int64_t item) {
    for (int64_t first_token = 0;; first_token += sequence->tokens, ++sequence) {
      const int64_t rows = sequence->tokens * call.group(), blocks = divide_up(rows, kBlockRows);
      if (item < blocks * call.attention.kv_heads) {
        const int64_t first_row = item % blocks * kBlockRows;
        return {call,        *sequence, item / blocks,
                first_token, first_row, std::min<int64_t>(kBlockRows, rows - first_row)};
      }
      item -= blocks * call.attention.kv_heads;
    }
  }

  static void load_queries(const QueryBlock& block, AttentionWorkspace& workspace) {
    for (int64_t row = 0; row < block.rows; ++row) {
      float* to = workspace.queries[row];
      for (const Heads* part : {&block.call.queries, &block.call.value_queries}) {
        const float* query = part->values ? block.find(*part, row) : nullptr;
        for (int i = 0; i < part->size; i += kLanes, to += kLanes)
          store(to, load<Floats>(query + i) * block.call.attention.scale);
      }
    }
  }

  // A sink is one more score, whose value is zero.
  static void start(const QueryBlock& block, int64_t row, Partial& merged) {
    merged.total = block.call.sinks ? 1 : 0;
    if (!block.call.sinks) return;
    merged.largest = block.call.sinks[block.head(row)];
    std::fill_n(merged.weighted, block.call.output.size, 0.f);
  }

  static void attend_segment(const QueryBlock& block, int64_t segment,
                             AttentionWorkspace& workspace, Partial* partials) {
    with_cache_element(block.call.attention, [&](auto element) {
      using Element = decltype(element);
      const bool gathers = block.call.attention.keys_by_token;
      (gathers ? attend_gathered<Element> : attend_dense<Element>)(block, segment, workspace,
                                                                   partials);
    });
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
  const AttentionCall call{attention, Heads::dense(queries, attention.heads, attention.head_size),
                           Heads::dense(output, attention.heads, attention.value_size)};
  run_team(threads, [&](Worker& worker) { attention_run.run(worker, call, batch); });
}
