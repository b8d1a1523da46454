// Float arithmetic whose order does not depend on the vector width.

// Long sums run in 16 lanes on every instruction set.
constexpr int kSumLanes = 16;
constexpr int kSumVectors = kSumLanes / kLanes;
constexpr int kGroupVectors = kGroupSize / kLanes;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Adding 1.5 * 2^23 leaves the nearest integer, ties to even, in the low bits.
constexpr float kRounder = 12582912.f;
LOWBIT_INLINE Floats round_nearest(Floats value) { return (value + kRounder) - kRounder; }
LOWBIT_INLINE Ints round_to_ints(Floats value) {
  return (Ints)((Words)(value + kRounder) - (Words)splat(kRounder));
}

LOWBIT_INLINE Floats load_cached(const float* from) { return load<Floats>(from); }
LOWBIT_INLINE Floats load_cached(const uint16_t* from) { return load_halves(from); }
LOWBIT_INLINE Floats load_cached(const int8_t* from) { return load_int8s(from); }

// NaN passes through.
LOWBIT_INLINE Floats clamp(Floats value, float lowest, float highest) {
  return lesser(splat(highest), greater(splat(lowest), value));
}

// Adds the upper half of the lanes to the lower half until `Remaining` sums are left.
template <int Remaining, int Stride = kLanes / 2, class Vector>
LOWBIT_INLINE Vector fold_lanes(Vector sums) {
  if constexpr (Stride < Remaining) {
    return sums;
  } else {
    return fold_lanes<Remaining, Stride / 2>(sums + swap_lanes<Stride>(sums));
  }
}

// The same over `Count` vectors, which it overwrites.
template <int Remaining, int Count, class Vector>
LOWBIT_INLINE Vector fold(Vector (&parts)[Count]) {
  LOWBIT_UNROLL
  for (int half = Count / 2; half > 0; half /= 2) {
    LOWBIT_UNROLL
    for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  }
  return fold_lanes<Remaining>(parts[0]);
}

template <int Stride = kLanes / 2>
LOWBIT_INLINE float largest_lane(Floats value) {
  if constexpr (Stride == 0) {
    return value[0];
  } else {
    return largest_lane<Stride / 2>(greater(value, swap_lanes<Stride>(value)));
  }
}

// results[row] = left[row] . right, for left [Rows][count].
template <int Rows>
inline void dot_products(const float* left, const float* right, int64_t count, float* results) {
  Floats sums[Rows][kSumVectors] = {};
  int64_t i = 0;
  for (; i + kSumLanes <= count; i += kSumLanes) {
    LOWBIT_UNROLL
    for (int index = 0; index < Rows * kSumVectors; ++index) {
      const int row = index / kSumVectors, part = index % kSumVectors;
      const int64_t at = i + part * kLanes;
      sums[row][part] += load<Floats>(left + row * count + at) * load<Floats>(right + at);
    }
  }
  LOWBIT_UNROLL
  for (int row = 0; row < Rows; ++row) {
    LOWBIT_UNROLL
    for (int part = 0; part < kSumVectors; ++part) {
      const int64_t at = i + part * kLanes, rest = count - at;
      if (rest > 0)
        sums[row][part] += load_first(left + row * count + at, rest) * load_first(right + at, rest);
    }
    results[row] = fold<1>(sums[row])[0];
  }
}

inline float dot_product(const float* left, const float* right, int64_t count) {
  float result;
  dot_products<1>(left, right, count, &result);
  return result;
}

// e^x within 2e-7, relatively. Zero below -60, which keeps slow denormals out of later products.
LOWBIT_INLINE Floats exponential(Floats x) {
  const Floats bounded = clamp(x, -60.f, 87.f);
  const Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(kRounder));
  const Floats twos = shifted - kRounder;
  // ln 2 in two parts, the first so short that its product is exact.
  const Floats rest =
      multiply_add(twos, splat(-1.42860682e-6f), multiply_add(twos, splat(-0.693145752f), bounded));
  Floats series = splat(1.f / 720);
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = multiply_add(series, rest, splat(term));
  }
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -60.f ? Floats{} : series * power;
}

LOWBIT_INLINE Floats hyperbolic_tangent(Floats x) {
  // Near zero the quotient cancels, so a series takes over.
  const Floats square = x * x;
  const Floats series = x + x * square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315)));
  return square < 0.04f ? series : 1.f - 2.f / (exponential(x + x) + 1.f);
}

template <int Stride = 1>
LOWBIT_INLINE Floats butterflies_within(Floats value) {
  if constexpr (Stride == kLanes) {
    return value;
  } else {
    const Floats signs = (lane_numbers() & Stride) != 0 ? splat(-1.f) : splat(1.f);
    // The product is exact, so fused and separate operations agree.
    return butterflies_within<2 * Stride>(multiply_add(value, signs, swap_lanes<Stride>(value)));
  }
}

// Multiplies 64 values by the normalized Sylvester-Hadamard matrix, which is its own inverse.
LOWBIT_INLINE void rotate_group(Floats (&group)[kGroupVectors]) {
  LOWBIT_UNROLL
  for (Floats& part : group) part = butterflies_within(part * 0.125f);
  LOWBIT_UNROLL
  for (int stride = 1; stride < kGroupVectors; stride *= 2) {
    LOWBIT_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      if (i & stride) continue;
      const Floats low = group[i], high = group[i + stride];
      group[i] = low + high;
      group[i + stride] = low - high;
    }
  }
}

// Reads the first `count` values of a group; the rest is padding.
LOWBIT_INLINE void load_group(const float* from, int64_t count, Floats (&group)[kGroupVectors]) {
  float padded[kGroupSize];
  if (count < kGroupSize) {
    std::fill(std::copy_n(from, count, padded), padded + kGroupSize, 0.f);
    from = padded;
  }
  LOWBIT_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) group[i] = load<Floats>(from + i * kLanes);
}
