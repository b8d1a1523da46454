// The ops that multiply by packed matrices, with the norm before them and their adapters.

class ProjectionRun {
 public:
  // The sizes are the largest of any op.
  ProjectionRun(Scratch& scratch, int threads, int64_t tokens, int64_t columns,
                int64_t normalized_width, int64_t mlp_width, int64_t adapter_ranks)
      : normalized_stride_(round_up(normalized_width, 16)),
        wide_stride_(spread_stride(2 * mlp_width)),
        buffers_(scratch, threads, tokens, columns),
        adapters_(scratch, tokens, columns, adapter_ranks),
        gated_(scratch, threads, tokens, mlp_width),
        wide_(scratch.take<float>(tokens * wide_stride_)),
        normalized_(scratch.take<float>(std::max<int64_t>(tokens, threads * kFewTokens) *
                                        normalized_stride_)) {}

  void project(Worker& worker, const Project& op, const Heads& source, const Heads& output,
               int64_t tokens) const {
    project_adapted(worker, op.weights, op.weights_count, tokens,
                    normalized(worker, op.norm, source, tokens), output.destination(op.accumulate));
  }

  void gated_mlp(Worker& worker, const GatedMlp& op, const Heads& source, const Heads& output,
                 int64_t tokens) const {
    const ReadRows read = normalized(worker, op.norm, source, tokens);
    const Destination destination = output.destination(op.accumulate);
    if (!GatedProjection::applies(op, tokens, worker)) {
      project_adapted(worker, op.gate_up, op.gate_up_count, tokens, read,
                      {wide_, wide_stride_, false});
      const ReadGated gated{wide_, wide_stride_, op.down.columns, op.activation};
      return project_adapted(worker, &op.down, 1, tokens, gated, destination);
    }
    const RoundedInput input{buffers_.rounded, tokens, group_count(op.gate_up[0])};
    round_input(worker, op.gate_up[0], input, read, buffers_.own(worker));
    const RoundedInput gated = gated_.run(worker, op, input, buffers_.own(worker));
    multiply(worker, &op.down, 1, gated, destination, buffers_);
  }

 private:
  static constexpr int kFewTokens = 4;

  ReadRows normalized(Worker& worker, const Norm& norm, const Heads& source, int64_t tokens) const {
    if (norm.kind == NormKind::kNone) return source.reader();
    // For a few tokens, repeating the norm on every worker is quicker than a barrier.
    const bool repeat = tokens <= kFewTokens;
    float* rows = normalized_ + (repeat ? worker.index * kFewTokens * normalized_stride_ : 0);
    const auto normalize_token = [&](int64_t token) {
      normalize(norm, source.row(token), source.size, rows + token * normalized_stride_);
    };
    if (repeat) {
      for (int64_t token = 0; token < tokens; ++token) normalize_token(token);
    } else {
      worker.share(tokens, normalize_token);
    }
    return {rows, normalized_stride_};
  }

  template <class Read>
  void project_adapted(Worker& worker, const Matrix* matrices, int count, int64_t tokens,
                       const Read& read, Destination destination) const {
    round_and_multiply(worker, matrices, count, tokens, read, destination, buffers_);
    adapters_.add(worker, matrices, count, tokens, read, destination);
  }

  const int64_t normalized_stride_, wide_stride_;
  const MultiplyBuffers buffers_;
  const AdapterRun adapters_;
  const GatedProjection gated_;
  float* const wide_;        // [tokens][wide_stride_]: gate and up
  float* const normalized_;  // [tokens][normalized_stride_], or kFewTokens rows for each worker
};

// A worker takes one head at a time, for all tokens.
class HeadProjectionRun {
 public:
  HeadProjectionRun(Scratch& scratch, int threads, int64_t tokens, int64_t most_columns)
      : own_tokens_(most_columns ? round_up(tokens, kTileTokens) + kTileTokens : 0),
        groups_(divide_up(most_columns, kGroupSize)),
        buffers_(scratch, threads, threads * own_tokens_, most_columns) {}

  void run(Worker& worker, const ProjectHeads& op, const Heads& source, const Heads& output,
           int64_t tokens) const {
    const RoundedInput input{buffers_.rounded + worker.index * own_tokens_ * groups_, tokens,
                             group_count(op.weight)};
    worker.share(source.count, [&](int64_t head) {
      Matrix matrix = rows_from(op.weight, head * op.head_stride);
      matrix.rows = output.size;
      const ReadRows read{source.at(0, head), source.token_stride};
      for (int64_t token = 0; token < tokens; ++token) {
        const int64_t first = token / kTileTokens * kTileTokens;
        round_token(matrix, read, token, 0, input.groups_per_token,
                    input.tile(first) + token - first, input.tile_tokens(first),
                    buffers_.own(worker));
      }
      multiply_tiles(matrix, 0, divide_up(matrix.rows, kTileRows), input,
                     {output.at(0, head), output.token_stride, false}, buffers_.own(worker));
    });
  }

 private:
  const int64_t own_tokens_, groups_;
  const MultiplyBuffers buffers_;
};
