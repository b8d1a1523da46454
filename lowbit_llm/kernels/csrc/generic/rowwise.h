// Float operations on single rows, in a fixed order, so that a row's bits ignore its batch.

constexpr Range kAll{0, INT32_MAX};

// What one work item does of a token's row. Columns count within a head, from a whole vector.
struct RowPart {
  Range heads = kAll, columns = kAll;
};

// How far an op's row can be cut: its heads and columns that do not depend on each other.
struct RowShape {
  int64_t heads = 1, columns = 1, floats = 0;

  int64_t column_blocks() const { return divide_up(columns, kBlockColumns); }
  bool can_be_cut() const { return heads * column_blocks() > 1; }

  // Calls body(token, part) in one phase.
  template <class Body>
  void share(Worker& worker, int64_t tokens, Body&& body) const {
    const int64_t parts = std::clamp<int64_t>(floats / kLeastFloats, 1, worker.parts_for(tokens));
    const int64_t head_parts = std::min(parts, heads);
    const int64_t column_parts = std::min(parts / head_parts, column_blocks());
    worker.share(tokens * head_parts * column_parts, [&](int64_t item) {
      RowPart part;
      if (head_parts > 1) part.heads = part_of(heads, item / column_parts % head_parts, head_parts);
      if (column_parts > 1) {
        const Range blocks = part_of(column_blocks(), item % column_parts, column_parts);
        part.columns = {blocks.begin * kBlockColumns, blocks.end * kBlockColumns};
      }
      body(item / (head_parts * column_parts), part);
    });
  }

  static constexpr int64_t kBlockColumns = 16, kLeastFloats = 128;
};

// The mean of value(column, count) over `width` columns, summed as dot_products sums.
template <class Value>
LOWBIT_INLINE float mean_of(int64_t width, Value&& value) {
  Floats sums[kSumVectors] = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Ints is_inside = lane_numbers() < static_cast<int32_t>(width - i);
    sums[i / kLanes % kSumVectors] += is_inside ? value(i, width - i) : Floats{};
  }
  return fold<1>(sums)[0] / static_cast<float>(width);
}

// One head. `output` may be `input`. With `accumulate`, the result is added to it.
inline void normalize(const Norm& norm, const float* input, int64_t width, float* output,
                      int64_t head = 0, bool accumulate = false, Range columns = kAll) {
  const auto given = [&](int64_t at, int64_t count) { return load_first(input + at, count); };
  const bool is_centered = norm.kind == NormKind::kLayer;
  const float mean = is_centered ? mean_of(width, given) : 0;
  const auto squared = [&](int64_t at, int64_t count) {
    return (given(at, count) - mean) * (given(at, count) - mean);
  };
  const float variance = is_centered ? mean_of(width, squared)
                                     : dot_product(input, input, width) / static_cast<float>(width);
  const float inverse = 1 / std::sqrt(variance + norm.epsilon);
  const int64_t own = norm.width > width ? head * width : 0;
  for (int64_t i = columns.begin; i < std::min(width, columns.end); i += kLanes) {
    Floats value = (given(i, width - i) - mean) * inverse;
    if (norm.weight) value *= load_first(norm.weight + own + i, width - i) + norm.weight_offset;
    if (norm.bias) value += load_first(norm.bias + own + i, width - i);
    if (accumulate) value += load_first(output + i, width - i);
    store_first(output + i, value, width - i);
  }
}

// Turns the first `size` values of one head. cos and sin hold size / 2 angles.
inline void rotate_head(float* head, const float* cos, const float* sin, int64_t size,
                        Pairing pairing) {
  const int64_t half = size / 2;
  if (pairing == Pairing::kAdjacent) {
    for (int64_t i = 0; i < half; ++i) {
      const float first = head[2 * i], second = head[2 * i + 1];
      head[2 * i] = first * cos[i] - second * sin[i];
      head[2 * i + 1] = second * cos[i] + first * sin[i];
    }
    return;
  }
  if (pairing == Pairing::kAdjacentToHalves) {
    float seconds[kMaxHeadSize / 2];
    for (int64_t i = 0; i < half; ++i) {
      head[i] = head[2 * i];
      seconds[i] = head[2 * i + 1];
    }
    std::copy_n(seconds, half, head + half);
  }
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t count = half - i;
    const Floats first = load_first(head + i, count), second = load_first(head + half + i, count);
    const Floats cosines = load_first(cos + i, count), sines = load_first(sin + i, count);
    store_first(head + i, first * cosines - second * sines, count);
    store_first(head + half + i, second * cosines + first * sines, count);
  }
}

// One token of a Combine. As in torch, one head or one column stands for all. An output that has
// only one gets their sum.
inline void combine(const Combine& op, const Heads& source, const Heads& gate, const Heads& output,
                    int64_t token, const RowPart& part) {
  const int heads = std::max({source.count, gate.count, output.count});
  const int size = std::max({source.size, gate.size, output.size});
  const float scale = op.factor ? op.scale * *op.factor : op.scale;
  // Copies, because the compiler must assume that each store changes what a reference leads to.
  const bool has_values = source.size > 1, has_gates = gate.size > 1;
  const float gate_scale = op.gate_scale;
  const Activation activation = op.activation;
  const int end = std::min<int64_t>(size, part.columns.end);
  const auto find = [&](const Heads& each, int head) {
    return each.values ? each.at(token, each.count > 1 ? head : 0) : nullptr;
  };
  for (int head = part.heads.begin; head < heads && head < part.heads.end; ++head) {
    const float *values = find(source, head), *gates = find(gate, head);
    float* to = find(output, head);
    const bool adds = op.accumulate || (head > 0 && output.count == 1);
    const Floats one = splat(1.f);
    const Floats shared =
        gate.size == 1 ? gated(splat(*gates * op.gate_scale), one, op.activation) : one;
    const Floats single = source.size == 1 ? splat(*values) : one;
    const auto product = [=](int64_t at, int64_t count) __attribute__((always_inline)) {
      const Floats value = has_values ? load_first(values + at, count) : single;
      if (!has_gates) return value * shared * scale;
      return gated(load_first(gates + at, count) * gate_scale, value, activation) * scale;
    };
    if (output.size < size) {
      *to = (adds ? *to : 0) + mean_of(size, product) * size;
      continue;
    }
    for (int i = part.columns.begin; i < end; i += kLanes) {
      const Floats value = product(i, size - i);
      store_first(to + i, adds ? load_first(to + i, size - i) + value : value, size - i);
    }
  }
}

// weight: [output.size][input.size]
inline void float_project(Worker& worker, const float* weight, const float* bias,
                          const Heads& input, const Heads& output, int64_t tokens) {
  // A block of rows stays in the first-level cache while a block of tokens passes from the second.
  constexpr int kMostRows = 16, kTokens = 32, kAtOnce = 4;
  const int64_t columns = input.size, token_blocks = divide_up(tokens, kTokens);
  const int64_t rows = std::clamp<int64_t>(
      token_blocks * output.size / worker.count / kAtOnce * kAtOnce, kAtOnce, kMostRows);
  const int64_t row_blocks = divide_up(output.size, rows);
  worker.share(token_blocks * row_blocks, [&](int64_t item) {
    const int64_t first_token = item / row_blocks * kTokens, first_row = item % row_blocks * rows;
    const int64_t end_token = std::min(tokens, first_token + kTokens);
    const int64_t end_row = std::min<int64_t>(output.size, first_row + rows);
    for (int64_t row = first_row; row < end_row; row += row + kAtOnce <= end_row ? kAtOnce : 1) {
      const auto multiply = row + kAtOnce <= end_row ? dot_products<kAtOnce> : dot_products<1>;
      for (int64_t token = first_token; token < end_token; ++token)
        multiply(weight + row * columns, input.row(token), columns, output.row(token) + row);
    }
    for (int64_t token = first_token; bias && token < end_token; ++token) {
      for (int64_t row = first_row; row < end_row; ++row) output.row(token)[row] += bias[row];
    }
  });
}

inline void float_linear(int threads, const float* weight, int64_t rows, int64_t columns,
                         const float* input, int64_t tokens, float* output) {
  run_team(threads, [&](Worker& worker) {
    float_project(worker, weight, nullptr, Heads::dense(input, 1, static_cast<int32_t>(columns)),
                  Heads::dense(output, 1, static_cast<int32_t>(rows)), tokens);
  });
}
