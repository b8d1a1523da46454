// How ops address their inputs and outputs.

// A Slice, found in the memory of a step.
struct Heads {
  float* values;  // null: the op has no such slice
  int64_t token_stride;
  int32_t size, count, run, run_stride;

  static Heads dense(const float* values, int32_t count, int32_t size) {
    return {const_cast<float*>(values), int64_t{count} * size, size, count, count, 0};
  }
  float* row(int64_t token) const { return values + token * token_stride; }
  float* at(int64_t token, int64_t head) const {
    const int32_t index = static_cast<int32_t>(head);
    return row(token) + index / run * run_stride + index % run * size;
  }
  ReadRows reader() const { return {values, token_stride}; }
  Destination destination(bool accumulate) const { return {values, token_stride, accumulate}; }
};

// The sequences whose tokens are the rows of every buffer, one sequence after the other.
struct Batch {
  const Sequence* sequences;
  int64_t count, tokens = 0;

  Batch(const Sequence* sequences, int64_t count) : sequences(sequences), count(count) {
    tokens = first_token(count);
  }
  int64_t first_token(int64_t sequence) const {
    int64_t first = 0;
    for (int64_t i = 0; i < sequence; ++i) first += sequences[i].tokens;
    return first;
  }
  // A token's sequence, and its index among that one's tokens.
  std::pair<const Sequence&, int64_t> locate(int64_t token) const {
    const Sequence* sequence = sequences;
    for (; token >= sequence->tokens; ++sequence) token -= sequence->tokens;
    return {*sequence, token};
  }
  int64_t longest() const {
    int64_t length = 0;
    for (int64_t i = 0; i < count; ++i)
      length = std::max(length, sequences[i].past + sequences[i].tokens);
    return length;
  }
};
