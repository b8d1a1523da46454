// Whole decoder layers, from norm to residual, in one parallel region. The layers of a call have
// the same sizes.

class LayerRun {
 public:
  LayerRun(Scratch& scratch, int threads, const Layer& layer, const Batch& batch, int64_t tokens,
           int64_t adapter_ranks)
      : hidden_size_(layer.attention_output.rows),
        attended_size_(layer.attention_output.columns),
        wide_stride_(spread_stride(std::max(qkv_size(layer.attention), 2 * layer.down.columns))),
        buffers_(scratch, threads, tokens,
                 std::max({hidden_size_, attended_size_, layer.down.columns})),
        adapters_(scratch, tokens, std::max({hidden_size_, attended_size_, layer.down.columns}),
                  adapter_ranks),
        gated_(scratch, threads, tokens, layer.down),
        attention_(scratch, threads, layer.attention, batch.sequences, batch.sequence_count),
        experts_(scratch, threads, layer.experts, tokens),
        wide_(scratch.take<float>(tokens * wide_stride_)),
        narrow_(scratch.take<float>(tokens * hidden_size_)),
        attended_(scratch.take<float>(tokens * attended_size_)),
        own_rows_(scratch.take<float>(threads * kFewTokens * round_up(hidden_size_, 16))) {}

  // Finishes the last `finished` of `tokens` tokens, and only caches the others.
  void run(Worker& worker, const Layer& layer, const Batch& batch, int64_t tokens,
           int64_t finished) const {
    project_normalized(worker, layer.attention_norm, batch.hidden, tokens, layer.qkv,
                       layer.qkv_count);
    rotate_and_cache(worker, layer, batch);
    if (finished == 0) return;

    const int64_t skipped = tokens - finished;
    const Sequence& first = batch.sequences[0];
    const Sequence tail{first.pages, first.past + skipped, finished};
    float* hidden = batch.hidden + skipped * hidden_size_;
    attention_.run(worker, layer.attention, skipped ? &tail : batch.sequences, batch.sequence_count,
                   wide_ + skipped * wide_stride_, wide_stride_, attended_);
    add_to_hidden(worker, layer.attention_output_norm, hidden, finished, [&](Destination to) {
      project_adapted(worker, &layer.attention_output, 1, finished,
                      ReadRows{attended_, attended_size_}, to);
    });

    if (layer.router.weight) {
      const float* rows = normalized(worker, layer.mlp_norm, hidden, finished);
      return experts_.route_and_add(worker, layer.router, layer.experts, rows, finished, hidden);
    }
    add_to_hidden(worker, layer.mlp_output_norm, hidden, finished,
                  [&](Destination to) { run_mlp(worker, layer, hidden, finished, to); });
  }

  mutable std::atomic<int> status{kOk};

 private:
  static constexpr int kFewTokens = 4, kTokensAhead = 4;

  static int64_t qkv_size(const Attention& attention) {
    return int64_t{attention.heads + 2 * attention.kv_heads} * attention.head_size;
  }

  const float* normalized(Worker& worker, const Norm& norm, const float* hidden,
                          int64_t tokens) const {
    // For a few tokens, repeating the norm on every worker is quicker than a barrier.
    const bool repeat = tokens <= kFewTokens;
    float* rows =
        repeat ? own_rows_ + worker.index * kFewTokens * round_up(hidden_size_, 16) : narrow_;
    const auto normalize_token = [&](int64_t token) {
      normalize(norm, hidden + token * hidden_size_, hidden_size_, rows + token * hidden_size_);
    };
    if (repeat) {
      for (int64_t token = 0; token < tokens; ++token) normalize_token(token);
    } else {
      worker.share(tokens, normalize_token);
    }
    return rows;
  }

  template <class Read>
  void project_adapted(Worker& worker, const Matrix* matrices, int count, int64_t tokens,
                       const Read& read, Destination destination) const {
    project(worker, matrices, count, tokens, read, destination, buffers_);
    adapters_.add(worker, matrices, count, tokens, read, destination);
  }

  // wide_ = matrices * norm(hidden)
  void project_normalized(Worker& worker, const Norm& norm, const float* hidden, int64_t tokens,
                          const Matrix* matrices, int count) const {
    const ReadRows read{normalized(worker, norm, hidden, tokens), hidden_size_};
    project_adapted(worker, matrices, count, tokens, read, {wide_, wide_stride_, false});
  }

  void run_mlp(Worker& worker, const Layer& layer, const float* hidden, int64_t tokens,
               Destination destination) const {
    if (!GatedProjection::applies(layer, tokens, worker)) {
      project_normalized(worker, layer.mlp_norm, hidden, tokens, layer.gate_up,
                         layer.gate_up_count);
      const ReadGated gated{wide_, wide_stride_, layer.down.columns, layer.activation};
      return project_adapted(worker, &layer.down, 1, tokens, gated, destination);
    }
    const ReadRows read{normalized(worker, layer.mlp_norm, hidden, tokens), hidden_size_};
    const RoundedInput input{buffers_.rounded, tokens, group_count(layer.gate_up[0])};
    round_input(worker, layer.gate_up[0], input, read, buffers_.own(worker));
    const RoundedInput gated = gated_.run(worker, layer, input, buffers_.own(worker));
    multiply(worker, &layer.down, 1, gated, destination, buffers_);
  }

  // hidden += norm(what compute(destination) writes), where the norm is optional
  template <class Compute>
  void add_to_hidden(Worker& worker, const Norm& norm, float* hidden, int64_t tokens,
                     Compute&& compute) const {
    const bool has_norm = norm.weight != nullptr;
    compute(Destination{has_norm ? narrow_ : hidden, hidden_size_, !has_norm});
    if (!has_norm) return;
    worker.share(tokens, [&](int64_t token) {
      normalize(norm, narrow_ + token * hidden_size_, hidden_size_, hidden + token * hidden_size_,
                true);
    });
  }

  void rotate_and_cache(Worker& worker, const Layer& layer, const Batch& batch) const {
    const Attention& attention = layer.attention;
    const int64_t size = attention.head_size, group = attention.heads / attention.kv_heads;
    const auto prepare_head = [&](float* head, const Norm& norm, int64_t token) {
      if (norm.weight) normalize(norm, head, size, head);
      if (layer.rotary_table < 0) return;
      const RotaryTable& table = batch.rotary[layer.rotary_table];
      rotate_head(head, table.cos + token * table.size, table.sin + token * table.size, table.size,
                  layer.rotary_interleaved);
    };
    append_new_heads(worker, attention, batch.sequences, batch.sequence_count, status,
                     [&](int64_t kv_head, int64_t token) {
                       float* qkv = wide_ + token * wide_stride_;
                       float* key = qkv + (attention.heads + kv_head) * size;
                       const float* value = key + attention.kv_heads * size;
                       // A head's tokens lie too far apart for the CPU to foresee.
                       for (int64_t at = 0; at < size; at += kLineBytes / sizeof(float)) {
                         const int64_t ahead = (kTokensAhead * wide_stride_ + at) * sizeof(float);
                         for (int64_t head = 0; head < group; ++head)
                           prefetch(qkv + (kv_head * group + head) * size, ahead);
                         prefetch(key, ahead);
                         prefetch(value, ahead);
                       }
                       for (int64_t head = kv_head * group; head < (kv_head + 1) * group; ++head) {
                         prepare_head(qkv + head * size, layer.query_norm, token);
                       }
                       prepare_head(key, layer.key_norm, token);
                       return KeyAndValue{key, value};
                     });
  }

  const int64_t hidden_size_, attended_size_, wide_stride_;
  const MultiplyBuffers buffers_;
  const AdapterRun adapters_;
  const GatedProjection gated_;
  const AttentionRun attention_;
  const ExpertsRun experts_;
  float* const wide_;      // [tokens][wide_stride_]: q, k, v and later gate, up
  float* const narrow_;    // [tokens][hidden_size_]
  float* const attended_;  // [tokens][attended_size_]
  float* const own_rows_;  // per worker: [kFewTokens][hidden_size_]
};

inline int run_layers(int threads, const Layer* layers, int64_t layer_count, const Batch& batch) {
  int64_t tokens = 0;
  for (int64_t i = 0; i < batch.sequence_count; ++i) tokens += batch.sequences[i].tokens;
  const int64_t finished = batch.finished_tokens < 0 ? tokens : batch.finished_tokens;
  int64_t adapter_ranks = 0;
  for (const Layer* layer = layers; layer < layers + layer_count; ++layer) {
    int64_t ranks = layer->attention_output.adapter.rank + layer->down.adapter.rank;
    for (const Matrix& matrix : layer->qkv) ranks += matrix.adapter.rank;
    for (const Matrix& matrix : layer->gate_up) ranks += matrix.adapter.rank;
    adapter_ranks = std::max(adapter_ranks, ranks);
  }
  Scratch scratch;
  const LayerRun layer_run(scratch, threads, layers[0], batch, tokens, adapter_ranks);
  run_team(threads, [&](Worker& worker) {
    for (int64_t i = 0; i < layer_count; ++i) {
      layer_run.run(worker, layers[i], batch, tokens, i + 1 == layer_count ? finished : tokens);
    }
  });
  return layer_run.status;
}
