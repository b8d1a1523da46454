// Activation functions.

LOWBIT_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exponential(-x)); }

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// The normal distribution's, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
LOWBIT_INLINE Floats cumulative_normal(Floats x) {
  const Floats t = 1.f / (1.f + 0.231641888f * magnitude(x));
  Floats series = splat(1.061405429f);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = series * t + term;
  const Floats tail = 0.5f * t * series * exponential(-0.5f * x * x);
  return x < 0.f ? tail : 1.f - tail;
}

// Those that no MLP of a common model has, and that are therefore not inlined.
__attribute__((noinline)) inline Floats rare_activation(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kGelu:
      return x * cumulative_normal(x);
    case Activation::kRelu:
      return greater(Floats{}, x);
    case Activation::kTanh:
      return hyperbolic_tangent(x);
    case Activation::kClamp:
      return clamp(x, -1.f, 1.f);
    case Activation::kSoftplus:
      for (int lane = 0; lane < kLanes; ++lane) x[lane] = softplus(x[lane]);
      return x;
    case Activation::kSigmoidOfRoot:
      for (int lane = 0; lane < kLanes; ++lane)
        x[lane] = x[lane] == 0
                      ? 0
                      : std::copysign(std::sqrt(std::max(std::abs(x[lane]), 1e-6f)), x[lane]);
      return sigmoid(x);
    default:
      return x;
  }
}

// activation(gate) * up
LOWBIT_INLINE Floats gated(Floats gate, Floats up, Activation activation) {
  Floats argument = gate;
  switch (activation) {
    case Activation::kSilu:
      break;
    case Activation::kGeluTanh:
      argument = gate * (1.59576912f + 0.0713548163f * (gate * gate));
      break;
    case Activation::kClampedSwish:
      gate = lesser(splat(7.f), gate);
      up = clamp(up, -7.f, 7.f) + 1.f;
      argument = 1.702f * gate;
      break;
    case Activation::kSigmoid:
      gate = splat(1.f);
      break;
    case Activation::kIdentity:
      return gate * up;
    case Activation::kReluSquared:
      return greater(Floats{}, gate) * gate * up;
    default:
      return rare_activation(gate, activation) * up;
  }
  return gate / (1.f + exponential(-argument)) * up;
}

// A `read` for round_input: activation(gate) * up, from rows that hold gate and then up.
struct ReadGated {
  const float* rows;
  int64_t stride, width;
  Activation activation;
  bool has_up = true;

  LOWBIT_INLINE void operator()(int64_t token, int64_t column, int64_t count,
                                Floats (&values)[kGroupVectors]) const {
    Floats up[kGroupVectors];
    load_group(rows + token * stride + column, count, values);
    if (has_up) {
      load_group(rows + token * stride + width + column, count, up);
    } else {
      std::fill_n(up, kGroupVectors, splat(1.f));
    }
    LOWBIT_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) values[i] = gated(values[i], up[i], activation);
  }
};
