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
                    normalized(worker, op.norm, source, tokens), output.destination(op.accumulate),
                    op.source.buffer == op.destination.buffer);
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
                       const Read& read, Destination destination, bool in_place = false) const {
    round_and_multiply(worker, matrices, count, tokens, read, destination, buffers_, in_place);
    adapters_.add(worker, matrices, count, tokens, read, destination);
  }

  const int64_t normalized_stride_, wide_stride_;
  const MultiplyBuffers buffers_;
  const AdapterRun adapters_;
  const GatedProjection gated_;
  float* const wide_;        // [tokens][wide_stride_]: gate and up
  float* const normalized_;  // [tokens][normalized_stride_], or kFewTokens rows for each worker
};

// A worker takes one head at a time or, if heads are few, some of its tokens or of its rows.
class HeadProjectionRun {
 public:
  HeadProjectionRun(Scratch& scratch, int threads, int64_t tokens, int64_t most_columns)
      : own_tokens_(most_columns ? round_up(tokens, kTileTokens) + kTileTokens : 0),
        groups_(divide_up(most_columns, kGroupSize)),
        buffers_(scratch, threads, threads * own_tokens_, most_columns) {}

  void run(Worker& worker, const ProjectHeads& op, const Heads& source, const Heads& output,
           int64_t tokens) const {
    const int64_t tiles = divide_up(output.size, kTileRows);
    const int64_t wanted =
        op.source.buffer == op.destination.buffer ? 1 : worker.parts_for(source.count);
    const int64_t token_parts = std::clamp<int64_t>(tokens / kDirectTokens, 1, wanted);
    const int64_t row_parts = std::min(tiles, wanted / token_parts),
                  parts = token_parts * row_parts;
    worker.share(source.count * parts, [&](int64_t item) {
      const int64_t head = item / parts, part = item % parts;
      const Range own = part_of(tokens, part / row_parts, token_parts);
      const Range rows = part_of(tiles, part % row_parts, row_parts);
      const RoundedInput input{buffers_.rounded + worker.index * own_tokens_ * groups_, own.size(),
                               group_count(op.weight)};
      Matrix matrix = rows_from(op.weight, head * op.head_stride);
      matrix.rows = output.size;
      round_alone(matrix, input, ReadRows{source.at(own.begin, head), source.token_stride},
                  buffers_.own(worker));
      multiply_tiles(matrix, {rows.begin, rows.end}, input,
                     {output.at(own.begin, head), output.token_stride, false},
                     buffers_.own(worker));
    });
  }

 private:
  const int64_t own_tokens_, groups_;
  const MultiplyBuffers buffers_;
};
