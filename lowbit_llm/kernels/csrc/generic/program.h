// Runs a list of ops in one parallel region.

template <class Visit>
LOWBIT_INLINE void with_arguments(const Op& op, Visit&& visit) {
  switch (op.kind) {
#define LOWBIT_OP(Name) \
  case OpKind::k##Name: \
    return visit(*static_cast<const Name*>(op.arguments));
    LOWBIT_OP(Embed)
    LOWBIT_OP(Project)
    LOWBIT_OP(ProjectHeads)
    LOWBIT_OP(FloatProject)
    LOWBIT_OP(GatedMlp)
    LOWBIT_OP(Normalize)
    LOWBIT_OP(Combine)
    LOWBIT_OP(Angles)
    LOWBIT_OP(Rotate)
    LOWBIT_OP(WriteKV)
    LOWBIT_OP(ChooseKeys)
    LOWBIT_OP(Attend)
    LOWBIT_OP(Conv)
    LOWBIT_OP(DeltaRule)
    LOWBIT_OP(Scan)
    LOWBIT_OP(Route)
    LOWBIT_OP(RoutedExperts)
    LOWBIT_OP(Select)
#undef LOWBIT_OP
  }
}

// The largest of each size that decides how much working memory a list of ops needs.
struct WorkingSizes {
  int64_t columns = 0, normalized = 0, mlp_width = 0, adapter_ranks = 0;
  int64_t head_columns = 0, heads_per_kv_head = 1, recurrent_key_size = 0, routed = 0;
  bool chooses_keys = false;
  Experts experts = {};

  WorkingSizes(const Op* ops, int64_t count) {
    for (const Op* op = ops; op < ops + count; ++op)
      with_arguments(*op, [&](const auto& arguments) { add(arguments); });
  }

 private:
  template <class Number>
  static void raise(Number& size, int64_t least) {
    size = std::max(size, static_cast<Number>(least));
  }
  void add_matrices(const Matrix* matrices, int count) {
    int64_t ranks = 0;
    for (int i = 0; i < count; ++i) ranks += matrices[i].adapter.rank;
    raise(adapter_ranks, ranks);
    raise(columns, matrices[0].columns);
  }
  void add(const Project& op) {
    add_matrices(op.weights, op.weights_count);
    if (op.norm.kind != NormKind::kNone) raise(normalized, op.source.size);
  }
  void add(const GatedMlp& op) {
    add_matrices(op.gate_up, op.gate_up_count);
    add_matrices(&op.down, 1);
    raise(normalized, op.source.size);
    raise(mlp_width, op.down.columns);
  }
  void add(const Attend& op) {
    raise(heads_per_kv_head, op.attention.heads / op.attention.kv_heads);
  }
  void add(const ProjectHeads& op) { raise(head_columns, op.weight.columns); }
  void add(const ChooseKeys&) { chooses_keys = true; }
  void add(const DeltaRule& op) { raise(recurrent_key_size, op.keys.size); }
  void add(const Scan& op) { raise(recurrent_key_size, op.keys.size); }
  void add(const Route& op) { raise(routed, op.scores.size); }
  void add(const RoutedExperts& op) {
    raise(experts.count, op.experts.count);
    raise(experts.per_token, op.experts.per_token);
    raise(experts.hidden_size, op.experts.hidden_size);
    raise(experts.down.columns, op.experts.down.columns);
  }
  template <class Other>
  void add(const Other&) {}
};

class ProgramRun {
 public:
  ProgramRun(Scratch& scratch, int threads, const WorkingSizes& sizes, const Step& step,
             const Batch& batch)
      : step_(step),
        projections_(scratch, threads, batch.tokens, sizes.columns, sizes.normalized,
                     sizes.mlp_width, sizes.adapter_ranks),
        head_projections_(scratch, threads, batch.tokens, sizes.head_columns),
        indexer_(scratch, threads, sizes.chooses_keys, batch),
        attention_(scratch, threads, sizes.heads_per_kv_head, batch),
        recurrences_(scratch, threads, batch.tokens, sizes.recurrent_key_size),
        experts_(scratch, threads, sizes.experts, batch.tokens),
        routing_stride_(spread_stride(2 * sizes.routed)),
        routing_(scratch.take<float>(threads * routing_stride_)),
        buffers_(scratch.take<Buffer>(step.buffer_count)),
        selected_(scratch.take<Sequence>(batch.count)) {
    for (int index = 0; index < step.buffer_count; ++index) {
      const int64_t width = step.buffer_widths[index];
      float* const given[] = {step.hidden, step.output, step.side};
      if (index <= kSideBuffer && given[index]) {
        buffers_[index] = {given[index], width};
      } else {
        const int64_t stride = spread_stride(width);
        buffers_[index] = {scratch.take<float>(batch.tokens * stride), stride};
      }
    }
    for (int64_t index = 0; index < batch.count; ++index) {
      Sequence& kept = selected_[index] = batch.sequences[index];
      kept.past += kept.tokens - kept.keep;
      kept.first_row += kept.tokens - kept.keep;
      kept.tokens = kept.keep;
    }
  }

  // Each worker has its own `batch`, which Select narrows.
  void run(Worker& worker, const Op* ops, int64_t count, Batch batch) {
    for (const Op* op = ops; op < ops + count && batch.tokens > 0; ++op)
      with_arguments(*op, [&](const auto& arguments) { run(worker, arguments, batch); });
  }

  int status() const { return status_; }

 private:
  struct Buffer {
    float* values;
    int64_t stride;
  };

  Heads find(const Slice& slice) const {
    if (slice.count == 0) return {};
    const Buffer& buffer = buffers_[slice.buffer];
    return {buffer.values + slice.offset,
            buffer.stride,
            slice.size,
            slice.count,
            slice.run,
            slice.stride};
  }

  void run(Worker& worker, const Embed& op, const Batch& batch) const {
    const Heads output = find(op.destination);
    worker.share(batch.tokens, [&](int64_t token) {
      float* row = output.row(token);
      decode_row(op.table, step_.token_ids[token], row);
      for (int i = 0; op.scale && i < output.size; ++i) row[i] *= *op.scale;
    });
  }

  void run(Worker& worker, const Project& op, const Batch& batch) const {
    projections_.project(worker, op, find(op.source), find(op.destination), batch.tokens);
  }

  void run(Worker& worker, const ProjectHeads& op, const Batch& batch) const {
    head_projections_.run(worker, op, find(op.source), find(op.destination), batch.tokens);
  }

  void run(Worker& worker, const FloatProject& op, const Batch& batch) const {
    float_project(worker, op.weight, op.bias, find(op.source), find(op.destination), batch.tokens);
  }

  void run(Worker& worker, const GatedMlp& op, const Batch& batch) const {
    projections_.gated_mlp(worker, op, find(op.source), find(op.destination), batch.tokens);
  }

  void run(Worker& worker, const Normalize& op, const Batch& batch) const {
    const Heads source = find(op.source), output = find(op.destination);
    worker.share(batch.tokens, [&](int64_t token) {
      for (int head = 0; head < source.count; ++head)
        normalize(op.norm, source.at(token, head), source.size, output.at(token, head), head,
                  op.accumulate);
    });
  }

  void run(Worker& worker, const Combine& op, const Batch& batch) const {
    const Heads source = find(op.source), gate = find(op.gate), output = find(op.destination);
    worker.share(batch.tokens, [&](int64_t token) { combine(op, source, gate, output, token); });
  }

  void run(Worker& worker, const Angles& op, const Batch& batch) const {
    const RotaryTable& table = step_.rotary[op.rotary_table];
    const Heads output = find(op.destination);
    worker.share(batch.tokens, [&](int64_t token) {
      const auto [sequence, index] = batch.locate(token);
      const int64_t at = (sequence.first_row + index) * table.size, half = table.size / 2;
      std::copy_n(table.cos + at, half, output.row(token));
      std::copy_n(table.sin + at, half, output.row(token) + half);
    });
  }

  void run(Worker& worker, const Rotate& op, const Batch& batch) const {
    const Heads heads = find(op.heads), angles = find(op.angles);
    worker.share(batch.tokens, [&](int64_t token) {
      const float *cos = angles.row(token), *sin = cos + angles.size / 2;
      for (int index = 0; index < heads.count; ++index) {
        float* head = heads.at(token, index);
        if (op.norm.kind != NormKind::kNone) normalize(op.norm, head, heads.size, head, index);
        rotate_head(head, cos, sin, angles.size, op.pairing);
      }
    });
  }

  void run(Worker& worker, const WriteKV& op, const Batch& batch) {
    constexpr int kTokensAhead = 4;
    const Heads queries = find(op.queries), keys = find(op.keys), values = find(op.values);
    const int64_t group = queries.count / keys.count;
    const auto fetch_ahead = [&](const Heads& heads, int64_t token, int64_t index) {
      // A head's tokens lie too far apart for the CPU to foresee.
      float* head = heads.at(token, index);
      for (int64_t at = 0; at < heads.size; at += kLineBytes / sizeof(float))
        prefetch(head, (kTokensAhead * heads.token_stride + at) * sizeof(float));
      return head;
    };
    const auto prepare_head = [&](int64_t kv_head, int64_t token, int64_t row) {
      const auto turned = [&](const Heads& heads, int64_t index, const Norm& norm) {
        float* head = fetch_ahead(heads, token, index);
        if (norm.kind != NormKind::kNone) normalize(norm, head, heads.size, head, index);
        if (op.rotary_table < 0) return head;
        const auto [cos, sin, size] = step_.rotary[op.rotary_table];
        rotate_head(head, cos + row * size, sin + row * size, size, op.pairing);
        return head;
      };
      for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head)
        turned(queries, head, op.query_norm);
      return KeyAndValue{turned(keys, kv_head, op.key_norm), fetch_ahead(values, token, kv_head)};
    };
    append_new_heads(worker, op.attention, batch, status_, prepare_head);
  }

  void run(Worker& worker, const ChooseKeys& op, const Batch& batch) const {
    indexer_.run(worker, op, batch, find(op.queries), find(op.keys), find(op.head_weights),
                 find(op.destination));
  }

  void run(Worker& worker, const Attend& op, const Batch& batch) const {
    const int32_t* ahead = op.attention.window ? step_.ahead_in_window : step_.ahead;
    attention_.run(worker,
                   {op.attention, find(op.queries), find(op.destination), op.sinks,
                    find(op.value_queries), find(op.chosen), op.chosen_run, ahead},
                   batch);
  }

  void run(Worker& worker, const Conv& op, const Batch& batch) const {
    const Heads sources[] = {find(op.sources[0]), find(op.sources[1]), find(op.sources[2])};
    convolve(worker, op, batch, sources, find(op.destination));
  }

  void run(Worker& worker, const DeltaRule& op, const Batch& batch) const {
    const RecurrenceRun::Inputs inputs{find(op.queries), find(op.keys), find(op.values),
                                       find(op.beta), find(op.time_step)};
    recurrences_.run(worker, op, batch, inputs, find(op.destination));
  }

  void run(Worker& worker, const Scan& op, const Batch& batch) const {
    const RecurrenceRun::Inputs inputs{
        find(op.queries), find(op.keys), find(op.values), {}, find(op.time_step)};
    recurrences_.run(worker, op, batch, inputs, find(op.destination));
  }

  void run(Worker& worker, const Route& op, const Batch& batch) const {
    const Heads scores = find(op.scores), routing = find(op.routing);
    worker.share(batch.tokens, [&](int64_t token) {
      route(op, scores.row(token), routing.row(token), routing_ + worker.index * routing_stride_);
    });
  }

  void run(Worker& worker, const RoutedExperts& op, const Batch& batch) const {
    experts_.run(worker, op.experts, find(op.source), find(op.routing), find(op.destination),
                 op.accumulate, batch.tokens);
  }

  void run(Worker& worker, const Select& op, Batch& batch) const {
    const Batch kept(selected_, batch.count);
    if (kept.tokens == batch.tokens) return;
    worker.share(op.buffers, [&](int64_t index) {
      if (index == kOutputBuffer) return;
      const auto [values, stride] = buffers_[index];
      int64_t end = 0, to = 0;
      for (const Sequence* each = batch.sequences; each < batch.sequences + batch.count; ++each) {
        end += each->tokens;
        std::memmove(values + to * stride, values + (end - each->keep) * stride,
                     each->keep * stride * sizeof(float));
        to += each->keep;
      }
    });
    batch = kept;
  }

  const Step& step_;
  const ProjectionRun projections_;
  const HeadProjectionRun head_projections_;
  const IndexerRun indexer_;
  const AttentionRun attention_;
  const RecurrenceRun recurrences_;
  const ExpertsRun experts_;
  const int64_t routing_stride_;
  float* const routing_;  // per worker
  Buffer* const buffers_;
  Sequence* const selected_;  // the sequences as Select leaves them
  std::atomic<int> status_{kOk};
};

inline int run_program(int threads, const Op* ops, int64_t count, const Step& step) {
  const Batch batch(step.sequences, step.sequence_count);
  Scratch scratch;
  ProgramRun program(scratch, threads, WorkingSizes(ops, count), step, batch);
  run_team(threads, [&](Worker& worker) { program.run(worker, ops, count, batch); });
  return program.status();
}
