// Float operations on single rows, in a fixed order, so that a row's bits ignore its batch.

// `output` may be `input`. With `accumulate`, the result is added to it.
inline void normalize(const Norm& norm, const float* input, int64_t width, float* output,
                      bool accumulate = false) {
  const float mean_square = dot_product(input, input, width) / static_cast<float>(width);
  const float inverse = 1 / std::sqrt(mean_square + norm.epsilon);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats weight = load_first(norm.weight + i, width - i) + norm.weight_offset;
    Floats value = load_first(input + i, width - i) * inverse * weight;
    if (accumulate) value += load_first(output + i, width - i);
    store_first(output + i, value, width - i);
  }
}

// Turns the first `size` values of one head. cos and sin hold size / 2 angles.
inline void rotate_head(float* head, const float* cos, const float* sin, int64_t size,
                        bool interleaved) {
  const int64_t half = size / 2;
  if (interleaved) {
    for (int64_t i = 0; i < half; ++i) {
      const float first = head[2 * i], second = head[2 * i + 1];
      head[2 * i] = first * cos[i] - second * sin[i];
      head[2 * i + 1] = second * cos[i] + first * sin[i];
    }
    return;
  }
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t count = half - i;
    const Floats first = load_first(head + i, count), second = load_first(head + half + i, count);
    const Floats cosines = load_first(cos + i, count), sines = load_first(sin + i, count);
    store_first(head + i, first * cosines - second * sines, count);
    store_first(head + half + i, second * cosines + first * sines, count);
  }
}

// activation(gate) * up. Every activation is x * sigmoid(something).
LOWBIT_INLINE Floats gated(Floats gate, Floats up, Activation activation) {
  Floats argument = gate;
  if (activation == Activation::kGeluTanh)
    argument = gate * (1.59576912f + 0.0713548163f * (gate * gate));
  if (activation == Activation::kClampedSwish) {
    gate = lesser(splat(7.f), gate);
    up = clamp(up, -7.f, 7.f) + 1.f;
    argument = 1.702f * gate;
  }
  return gate / (1.f + exponential(-argument)) * up;
}

LOWBIT_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exponential(-x)); }

inline void multiply_by_silu(float* values, const float* gate, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    store_first(values + i,
                gated(load_first(gate + i, left), load_first(values + i, left), Activation::kSilu),
                left);
  }
}

inline void add_scaled_row(float* sums, const float* values, Floats scale, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const int64_t left = width - i;
    store_first(sums + i, load_first(sums + i, left) + load_first(values + i, left) * scale, left);
  }
}

// A `read` for round_input: activation(gate) * up, from rows that hold gate and then up.
struct ReadGated {
  const float* rows;
  int64_t stride, width;
  Activation activation;

  LOWBIT_INLINE void operator()(int64_t token, int64_t column, int64_t count,
                                Floats (&values)[kGroupVectors]) const {
    Floats up[kGroupVectors];
    load_group(rows + token * stride + column, count, values);
    load_group(rows + token * stride + width + column, count, up);
    LOWBIT_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) values[i] = gated(values[i], up[i], activation);
  }
};

inline void rms_norm(int threads, const Norm& norm, int64_t width, const float* input,
                     int64_t tokens, float* output) {
  run_team(tokens > 1 ? threads : 1, [&](Worker& worker) {
    worker.share(tokens, [&](int64_t token) {
      normalize(norm, input + token * width, width, output + token * width);
    });
  });
}

// weight: [output.size][input.size]
inline void float_project(Worker& worker, const float* weight, const Heads& input,
                          const Heads& output, int64_t tokens) {
  // A block of rows stays in the first-level cache while a block of tokens passes from the second.
  constexpr int kRows = 16, kTokens = 32, kAtOnce = 4;
  const int64_t columns = input.size, row_blocks = divide_up(output.size, kRows);
  worker.share(divide_up(tokens, kTokens) * row_blocks, [&](int64_t item) {
    const int64_t first_token = item / row_blocks * kTokens, first_row = item % row_blocks * kRows;
    const int64_t end_token = std::min(tokens, first_token + kTokens);
    const int64_t end_row = std::min<int64_t>(output.size, first_row + kRows);
    for (int64_t row = first_row; row < end_row; row += row + kAtOnce <= end_row ? kAtOnce : 1) {
      const auto multiply = row + kAtOnce <= end_row ? dot_products<kAtOnce> : dot_products<1>;
      for (int64_t token = first_token; token < end_token; ++token)
        multiply(weight + row * columns, input.row(token), columns, output.row(token) + row);
    }
  });
}

inline void float_linear(int threads, const float* weight, int64_t rows, int64_t columns,
                         const float* input, int64_t tokens, float* output) {
  run_team(threads, [&](Worker& worker) {
    float_project(worker, weight, Heads::dense(input, 1, static_cast<int32_t>(columns)),
                  Heads::dense(output, 1, static_cast<int32_t>(rows)), tokens);
  });
}
