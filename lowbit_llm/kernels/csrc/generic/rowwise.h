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
LOWBIT_INLINE Floats gated(Floats gate, Floats up, int32_t activation) {
  Floats argument = gate;
  if (activation == kGeluTanh) argument = gate * (1.59576912f + 0.0713548163f * (gate * gate));
  if (activation == kClampedSwish) {
    gate = lesser(splat(7.f), gate);
    up = clamp(up, -7.f, 7.f) + 1.f;
    argument = 1.702f * gate;
  }
  return gate / (1.f + exponential(-argument)) * up;
}

// A `read` for round_input: activation(gate) * up, from rows that hold gate and then up.
struct ReadGated {
  const float* rows;
  int64_t stride, width;
  int32_t activation;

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

inline void float_linear(int threads, const float* weight, int64_t rows, int64_t columns,
                         const float* input, int64_t tokens, float* output) {
  run_team(threads, [&](Worker& worker) {
    worker.share(divide_up(rows, kPanelRows), [&](int64_t panel) {
      const int64_t end = std::min(rows, (panel + 1) * kPanelRows);
      for (int64_t token = 0; token < tokens; ++token) {
        for (int64_t row = panel * kPanelRows; row < end; ++row) {
          output[token * rows + row] =
              dot_product(weight + row * columns, input + token * columns, columns);
        }
      }
    });
  });
}
