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
    LOWBIT_OP(Gather)
#undef LOWBIT_OP
  }
}

// Ops whose tokens do not depend on each other, and that take little work for each.
template <class Arguments>
constexpr bool kIsRowwise =
    std::is_same_v<Arguments, Embed> || std::is_same_v<Arguments, Normalize> ||
    std::is_same_v<Arguments, Combine> || std::is_same_v<Arguments, Angles> ||
    std::is_same_v<Arguments, Rotate> || std::is_same_v<Arguments, Route>;

// The largest of each size that decides how much working memory a list of ops needs.
struct WorkingSizes {
  int64_t columns = 0, normalized = 0, mlp_width = 0, adapter_ranks = 0;
  int64_t head_columns = 0, attention_heads = 0, recurrent_key_size = 0, routed = 0;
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
  void add(const Attend& op) { raise(attention_heads, op.attention.heads); }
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
        attention_(scratch, threads, sizes.attention_heads, batch),
        recurrences_(scratch, threads, batch.tokens, sizes.recurrent_key_size),
        experts_(scratch, threads, sizes.experts, batch.tokens),
        routing_stride_(spread_stride(routing_spare_floats(sizes.routed))),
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
  void run(Worker& worker, const Op* ops, int64_t count, Batch batch, OpCost* costs) {
    using Clock = std::chrono::steady_clock;
    const bool profiles = costs && worker.index == 0;
    for (const Op *op = ops, *next; op < ops + count && batch.tokens > 0; op = next) {
      const Clock::time_point start = profiles ? Clock::now() : Clock::time_point();
      const int64_t phases = worker.phases;
      next = run_next(worker, op, ops + count, batch);
      if (!profiles) continue;
      OpCost& cost = costs[static_cast<int>(next[-1].kind)];
      cost.nanoseconds += std::chrono::nanoseconds(Clock::now() - start).count();
      cost.barriers += worker.phases - phases;
      cost.fewest_items =
          std::min(cost.fewest_items, std::exchange(worker.fewest_items, INT64_MAX));
      for (; op < next; ++op) ++costs[static_cast<int>(op->kind)].calls;
    }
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

  // Runs one op, or several that need no barrier between them. Returns the first that is left.
  const Op* run_next(Worker& worker, const Op* op, const Op* end, Batch& batch) {
    if (op + 1 < end && routes_on_every_worker(worker, op[0], op[1], batch)) return op + 2;
    const Op* last = op;
    while (last < end && takes_whole_rows(worker, *last, batch)) ++last;
    if (last > op + 1) {
      worker.share(batch.tokens, [&](int64_t token) {
        for (const Op* each = op; each < last; ++each) run_row(worker, *each, batch, token, {});
      });
      return last;
    }
    with_arguments(*op, [&](const auto& arguments) {
      if constexpr (kIsRowwise<std::decay_t<decltype(arguments)>>) {
        row_shape(arguments).share(worker, batch.tokens, [&](int64_t token, const RowPart& part) {
          run_row(worker, *op, batch, token, part);
        });
      } else {
        run(worker, arguments, batch);
      }
    });
    return op + 1;
  }

  // Whether it is row-wise, and cutting its rows would not pay for a phase of its own.
  static bool takes_whole_rows(const Worker& worker, const Op& op, const Batch& batch) {
    bool whole = false;
    with_arguments(op, [&](const auto& arguments) {
      if constexpr (kIsRowwise<std::decay_t<decltype(arguments)>>) {
        const RowShape shape = row_shape(arguments);
        whole = 2 * batch.tokens > worker.count || !shape.can_be_cut() ||
                worker.is_cheaper_than_barrier(shape.floats);
      }
    });
    return whole;
  }

  // Every part of a head reads all of it, so a head that is changed in place stays whole.
  static RowShape row_shape(const Normalize& op) {
    const bool in_place = op.source.buffer == op.destination.buffer;
    return {op.source.count, in_place ? 1 : op.source.size, op.source.count * op.source.size};
  }
  static RowShape row_shape(const Combine& op) {
    const Slice &source = op.source, &gate = op.gate, &output = op.destination;
    return {output.count, output.size,
            std::max({source.count, gate.count, output.count}) *
                std::max({source.size, gate.size, output.size})};
  }
  static RowShape row_shape(const Rotate& op) {
    return {op.heads.count, 1, op.heads.count * op.heads.size};
  }
  template <class Other>
  static RowShape row_shape(const Other&) {
    return {};
  }

  struct Row {
    const Worker& worker;
    const Batch& batch;
    int64_t token;
    RowPart part;

    int64_t end_head(const Heads& heads) const {
      return std::min<int64_t>(heads.count, part.heads.end);
    }
  };

  void run_row(const Worker& worker, const Op& op, const Batch& batch, int64_t token,
               const RowPart& part) const {
    with_arguments(op, [&](const auto& arguments) {
      if constexpr (kIsRowwise<std::decay_t<decltype(arguments)>>)
        run_row(arguments, Row{worker, batch, token, part});
    });
  }

  void run_row(const Embed& op, const Row& row) const {
    float* values = find(op.destination).row(row.token);
    decode_row(op.table, step_.token_ids[row.token], values);
    for (int i = 0; op.scale && i < op.destination.size; ++i) values[i] *= *op.scale;
  }

  void run_row(const Normalize& op, const Row& row) const {
    const Heads source = find(op.source), output = find(op.destination);
    for (int64_t head = row.part.heads.begin; head < row.end_head(source); ++head)
      normalize(op.norm, source.at(row.token, head), source.size, output.at(row.token, head), head,
                op.accumulate, row.part.columns);
  }

  void run_row(const Combine& op, const Row& row) const {
    combine(op, find(op.source), find(op.gate), find(op.destination), row.token, row.part);
  }

  void run_row(const Angles& op, const Row& row) const {
    const RotaryTable& table = step_.rotary[op.rotary_table];
    const auto [sequence, index] = row.batch.locate(row.token);
    const int64_t at = (sequence.first_row + index) * table.size, half = table.size / 2;
    float* output = find(op.destination).row(row.token);
    std::copy_n(table.cos + at, half, output);
    std::copy_n(table.sin + at, half, output + half);
  }

  void run_row(const Rotate& op, const Row& row) const {
    const Heads heads = find(op.heads), angles = find(op.angles);
    const float *cos = angles.row(row.token), *sin = cos + angles.size / 2;
    for (int64_t index = row.part.heads.begin; index < row.end_head(heads); ++index) {
      float* head = heads.at(row.token, index);
      if (op.norm.kind != NormKind::kNone) normalize(op.norm, head, heads.size, head, index);
      rotate_head(head, cos, sin, angles.size, op.pairing);
    }
  }

  void run_row(const Route& op, const Row& row) const {
    route(op, find(op.scores).row(row.token), find(op.routing).row(row.token),
          routing_ + row.worker.index * routing_stride_);
  }

  // For a few tokens, runs a router and its experts without a barrier between them.
  bool routes_on_every_worker(Worker& worker, const Op& first, const Op& second,
                              const Batch& batch) const {
    constexpr int kPassesOverScores = 8;
    if (first.kind != OpKind::kRoute || second.kind != OpKind::kRoutedExperts) return false;
    const Route& router = *static_cast<const Route*>(first.arguments);
    const RoutedExperts& op = *static_cast<const RoutedExperts*>(second.arguments);
    if (!worker.is_cheaper_than_barrier(batch.tokens * router.scores.size * kPassesOverScores))
      return false;
    float rows[2 * kMostRepeatedFloats / kPassesOverScores];
    const Heads routing = Heads::dense(rows, 1, router.routing.size);
    for (int64_t token = 0; token < batch.tokens; ++token) {
      route(router, find(router.scores).row(token), routing.row(token),
            routing_ + worker.index * routing_stride_);
      if (worker.index == 0)
        std::copy_n(routing.row(token), routing.size, find(router.routing).row(token));
    }
    experts_.run(worker, op.experts, find(op.source), routing, find(op.destination), op.accumulate,
                 batch.tokens, op.share);
    return true;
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

  void run(Worker& worker, const WriteKV& op, const Batch& batch) {
    constexpr int kTokensAhead = 4;
    const Heads queries = find(op.queries), keys = find(op.keys), values = find(op.values);
    const auto fetch_ahead = [&](const Heads& heads, int64_t token, int64_t index) {
      // A head's tokens lie too far apart for the CPU to foresee.
      float* head = heads.at(token, index);
      for (int64_t at = 0; at < heads.size; at += kLineBytes / sizeof(float))
        prefetch(head, (kTokensAhead * heads.token_stride + at) * sizeof(float));
      return head;
    };
    const auto turned = [&](float* head, int64_t index, const Norm& norm, int64_t row) {
      if (norm.kind != NormKind::kNone) normalize(norm, head, keys.size, head, index);
      if (op.rotary_table < 0) return head;
      const auto [cos, sin, size] = step_.rotary[op.rotary_table];
      rotate_head(head, cos + row * size, sin + row * size, size, op.pairing);
      return head;
    };
    // There may be too few KV heads for all workers, but each can take some queries.
    const Range own = worker.own(batch.tokens * queries.count);
    for (int64_t item = own.begin; item < own.end;) {
      const int64_t token = item / queries.count;
      const auto [sequence, index] = batch.locate(token);
      for (int64_t head = item % queries.count; head < queries.count && item < own.end;
           ++head, ++item)
        turned(queries.at(token, head), head, op.query_norm, sequence.first_row + index);
    }
    const auto prepare_head = [&](int64_t kv_head, int64_t token, int64_t row) {
      return KeyAndValue{turned(fetch_ahead(keys, token, kv_head), kv_head, op.key_norm, row),
                         fetch_ahead(values, token, kv_head)};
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

  void run(Worker& worker, const RoutedExperts& op, const Batch& batch) const {
    experts_.run(worker, op.experts, find(op.source), find(op.routing), find(op.destination),
                 op.accumulate, batch.tokens, op.share);
  }

  void run(Worker& worker, const Gather& op, const Batch& batch) const {
    all_gather(worker, *op.link, batch.tokens, op.width, [&](int64_t token, auto&& visit) {
      for (const Part* part = op.parts; part < op.parts + op.parts_count; ++part) {
        const auto [values, stride] = buffers_[part->buffer];
        visit(values + token * stride + part->offset, part->size, part->rank == op.link->rank);
      }
    });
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

inline int run_program(int threads, const Op* ops, int64_t count, const Step& step, OpCost* costs) {
  const Batch batch(step.sequences, step.sequence_count);
  Scratch scratch;
  ProgramRun program(scratch, threads, WorkingSizes(ops, count), step, batch);
  run_team(threads, [&](Worker& worker) { program.run(worker, ops, count, batch, costs); });
  return program.status();
}
