// Attention for one call. Workers share blocks of queries. If those are few, they share each
// block's segments of keys, and if that is not enough, the blocks are made smaller.

class AttentionRun {
  struct Workspace : AttentionWorkspace {
    PackedWorkspace packed;
  };

 public:
  // Takes memory for fewer tokens too.
  AttentionRun(Scratch& scratch, int threads, int64_t most_heads, const Batch& batch) {
    const int64_t segments = divide_up(batch.longest(), kSegmentKeys);
    const bool may_split = threads > 1 && segments > 1;
    const int64_t rows =
        may_split ? std::min<int64_t>(batch.tokens * most_heads, threads * kBlockRows) : 0;
    // Rounded up, so that a growing context seldom allocates.
    most_partials_ = std::min(rows * round_up(segments, 16), threads * kPartialsPerWorker);
    workspaces_ = scratch.take<Workspace>(threads);
    partials_ = scratch.take<Partial>(most_partials_);
    merged_ = scratch.take<Partial>(rows);
  }

  void run(Worker& worker, const AttentionCall& call, const Batch& batch) const {
    Items items{call, batch};
    int64_t segments = 0, most_rows = 1;
    for (int64_t i = 0; i < batch.count; ++i) {
      segments = std::max(segments, segments_of(call, batch.sequences[i]).size());
      most_rows = std::max(most_rows, batch.sequences[i].tokens * call.group());
    }
    const int64_t rows = batch.tokens * call.attention.heads,
                  plenty = kBlocksPerWorker * worker.count;
    const bool has_few_rows = rows < kBlockRows * worker.count;
    const bool splits = worker.count > 1 && segments > 1 && has_few_rows && items.count() < plenty;
    if (splits) items.round = {0, std::min(segments, most_partials_ / rows)};
    // A smaller block reads the same keys for fewer rows.
    items.block_rows = std::min(items.block_rows, most_rows);
    const auto halve_blocks = [&](int64_t least_rows, int64_t wanted_items) {
      while (items.block_rows > least_rows && items.count() < wanted_items)
        items.block_rows = divide_up(items.block_rows, 2);
    };
    if (worker.count > 1 && !has_few_rows) halve_blocks(kBlockRows / 2, plenty);
    halve_blocks(1, worker.count);
    if (!splits) return share_blocks(worker, items);
    for (const int64_t step = items.round.end; items.round.begin < segments;
         items.round = {items.round.end, items.round.end + step})
      share_segments(worker, items);
  }

 private:
  static constexpr int kBlocksPerWorker = 3;
  // A long context takes several rounds of segments, so that memory does not grow with it.
  static constexpr int64_t kPartialsPerWorker = 8 * kBlockRows;

  static Range segments_of(KeyRange keys) {
    return {keys.begin / kSegmentKeys, divide_up(keys.end, kSegmentKeys)};
  }

  // Those that any new token of the sequence sees.
  static Range segments_of(const AttentionCall& call, const Sequence& sequence) {
    if (sequence.tokens == 0) return {0, 0};
    return segments_of(
        QueryBlock{call, sequence, 0, 0, 0, sequence.tokens * call.group()}.visible_to_any());
  }

  // Work items, by sequence, KV head, block and segment.
  struct Items {
    const AttentionCall& call;
    const Batch& batch;
    int64_t block_rows = kBlockRows;
    Range round = {0, 1};  // of segments, counted from each sequence's first visible one

    Range segments_in_round(const Sequence& sequence) const {
      const Range all = segments_of(call, sequence);
      return {std::min(all.end, all.begin + round.begin), std::min(all.end, all.begin + round.end)};
    }
    int64_t blocks_of(const Sequence& sequence) const {
      return divide_up(sequence.tokens * call.group(), block_rows);
    }
    int64_t count_of(const Sequence& sequence) const {
      return call.attention.kv_heads * blocks_of(sequence) * segments_in_round(sequence).size();
    }
    int64_t count() const {
      int64_t sum = 0;
      for (int64_t i = 0; i < batch.count; ++i) sum += count_of(batch.sequences[i]);
      return sum;
    }
    // The block, and which of the round's segments.
    std::pair<QueryBlock, int64_t> find(int64_t item) const {
      const Sequence* sequence = batch.sequences;
      int64_t first_token = 0;
      for (int64_t own; item >= (own = count_of(*sequence)); item -= own)
        first_token += sequence++->tokens;
      const int64_t segments = segments_in_round(*sequence).size(), blocks = blocks_of(*sequence);
      const int64_t first_row = item / segments % blocks * block_rows;
      const int64_t rows = std::min(block_rows, sequence->tokens * call.group() - first_row);
      return {{call, *sequence, item / segments / blocks, first_token, first_row, rows},
              item % segments};
    }
  };

  void share_blocks(Worker& worker, const Items& items) const {
    Workspace& workspace = workspaces_[worker.index];
    worker.share(items.count(), [&](int64_t item) {
      const QueryBlock block = items.find(item).first;
      load_queries(block, workspace);
      for (int64_t row = 0; row < block.rows; ++row) start(block, row, workspace.merged[row]);
      const Range segments = segments_of(block.visible_to_any());
      for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
        attend_segment(block, segment, workspace, workspace.segment);
        for (int64_t row = 0; row < block.rows; ++row)
          merge(workspace.merged[row], workspace.segment[row], block.call.output.size);
      }
      for (int64_t row = 0; row < block.rows; ++row) finish(block, row, workspace.merged[row]);
    });
  }

  // One round: each segment's partials, and then each row's merge of them.
  void share_segments(Worker& worker, const Items& items) const {
    const AttentionCall& call = items.call;
    const int64_t rows = items.batch.tokens * call.attention.heads;
    const auto place_of = [&](const QueryBlock& block) {
      return block.first_token * call.attention.heads +
             block.kv_head * block.sequence.tokens * call.group() + block.first_row;
    };
    worker.share(items.count(), [&](int64_t item) {
      const auto [block, index] = items.find(item);
      const int64_t segment = items.segments_in_round(block.sequence).begin + index;
      if (block.visible_to_any().within(segment * kSegmentKeys, kSegmentKeys).empty()) return;
      load_queries(block, workspaces_[worker.index]);
      attend_segment(block, segment, workspaces_[worker.index],
                     partials_ + index * rows + place_of(block));
    });
    const Items single_rows{call, items.batch, 1};
    worker.share(rows, [&](int64_t item) {
      const QueryBlock block = single_rows.find(item).first;
      const Range round = items.segments_in_round(block.sequence),
                  seen = segments_of(block.visible(0));
      Partial& merged = merged_[item];
      if (items.round.begin == 0) start(block, 0, merged);
      for (int64_t segment = std::max(round.begin, seen.begin);
           segment < std::min(round.end, seen.end); ++segment)
        merge(merged, partials_[(segment - round.begin) * rows + item], call.output.size);
      if (round.begin < seen.end && seen.end <= round.end) finish(block, 0, merged);
    });
  }

  static void load_queries(const QueryBlock& block, Workspace& workspace) {
    for (int64_t row = 0; row < block.rows; ++row) {
      float* to = workspace.queries[row];
      for (const Heads* part : {&block.call.queries, &block.call.value_queries}) {
        const float* query = part->values ? block.find(*part, row) : nullptr;
        for (int i = 0; i < part->size; i += kLanes, to += kLanes)
          store(to, load<Floats>(query + i) * block.call.attention.scale);
      }
    }
    if (!block.call.attention.packed_bits) return;
    round_alone(PackedHead(block.call.attention, block.sequence, block.kv_head).key_matrix(),
                rounded_queries(block, workspace), ReadRows{workspace.queries[0], kQueryStride},
                nullptr);
  }

  static RoundedInput rounded_queries(const QueryBlock& block, Workspace& workspace) {
    return {workspace.packed.rounded_queries, block.rows,
            block.call.attention.head_size / kGroupSize};
  }

  // A sink is one more score, whose value is zero.
  static void start(const QueryBlock& block, int64_t row, Partial& merged) {
    merged.total = block.call.sinks ? 1 : 0;
    if (!block.call.sinks) return;
    merged.largest = block.call.sinks[block.head(row)];
    std::fill_n(merged.weighted, block.call.output.size, 0.f);
  }

  static void finish(const QueryBlock& block, int64_t row, const Partial& merged) {
    float* to = block.find(block.call.output, row);
    for (int i = 0; i < block.call.output.size; i += kLanes)
      store(to + i, load<Floats>(merged.weighted + i) / merged.total);
    if (block.call.attention.packed_bits) PackedHead::rotate(to, block.call.output.size, to);
  }

  static void attend_segment(const QueryBlock& block, int64_t segment, Workspace& workspace,
                             Partial* partials) {
    if (block.call.attention.packed_bits) {
      return attend_packed(block, segment, rounded_queries(block, workspace), workspace,
                           workspace.packed, partials);
    }
    with_cache_element(block.call.attention, [&](auto element) {
      using Element = decltype(element);
      const bool gathers = block.call.attention.keys_by_token;
      (gathers ? attend_gathered<Element> : attend_dense<Element>)(block, segment, workspace,
                                                                   partials);
    });
  }

  int64_t most_partials_;
  Workspace* workspaces_;
  Partial *partials_, *merged_;  // [segment of the round][row of the call]; [row of the call]
};

inline void attend(int threads, const Attention& attention, const Sequence* sequences,
                   int64_t sequence_count, const float* queries, float* output) {
  Scratch scratch;
  const Batch batch(sequences, sequence_count);
  const AttentionRun attention_run(scratch, threads, attention.heads, batch);
  const AttentionCall call{attention, Heads::dense(queries, attention.heads, attention.head_size),
                           Heads::dense(output, attention.heads, attention.value_size)};
  run_team(threads, [&](Worker& worker) { attention_run.run(worker, call, batch); });
}
