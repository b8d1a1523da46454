// Finding the nearest level. Vectors run across rows, so no sum crosses lanes.

// One group of kLanes rows: element i holds input i of each row.
using Columns = Floats[kGroupSize];

// Rounds weights, already divided by their scale, to the levels of a format.
template <class L>
class LevelRounder {
 public:
  explicit LevelRounder(const Format& format) : format_(format) {
    if constexpr (L::kBits <= 4) {
      // The search compares bytes: a value v becomes 128 + floor(v * resolution).
      resolution_ = is_narrow(format) ? 2.f : 1.f;
      uint8_t bounds[16] = {};
      for (int code = 1; code < kCodes; ++code) {
        bounds[code] = static_cast<uint8_t>(128 + std::ceil(midpoint_below(code) * resolution_));
      }
      bounds_ = repeat_table(bounds);
      levels_ = repeat_table(reinterpret_cast<const uint8_t*>(format.levels));
    }
  }

  // The levels nearest to four vectors of values.
  LOWBIT_INLINE void nearest_levels(const Floats* values, Floats inverse, Floats* levels) const {
    if constexpr (L::kBits <= 4) {
      Words cells = {};
      LOWBIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats cell = multiply_add(values[i], inverse * resolution_, splat(127.5f));
        cells |= (Words)round_to_ints(clamp(cell, 0.f, 255.f)) << 8 * i;
      }
      Bytes codes = {};
      LOWBIT_UNROLL
      for (uint8_t bit = kCodes / 2; bit > 0; bit /= 2) {
        codes |= (Bytes)((Bytes)cells >= look_up(bounds_, codes | bit)) & bit;
      }
      const Words found = (Words)look_up(levels_, codes);
      LOWBIT_UNROLL
      for (int i = 0; i < 4; ++i) levels[i] = to_floats((Ints)(found << (24 - 8 * i)) >> 24);
    } else {
      for (int i = 0; i < 4; ++i) levels[i] = round_nearest(within_range(values[i] * inverse));
    }
  }

  LOWBIT_INLINE Words nearest_code(Floats value) const {
    if constexpr (L::kBits <= 4) {
      Ints code = {};
      LOWBIT_UNROLL
      for (int above = 1; above < kCodes; ++above) code -= value >= midpoint_below(above);
      return (Words)code;
    } else {
      return (Words)round_to_ints(within_range(value)) + kCodes / 2;
    }
  }

 private:
  static constexpr int kCodes = 1 << L::kBits;

  float midpoint_below(int code) const {
    return static_cast<float>(format_.levels[code - 1] + format_.levels[code]) / 2;
  }
  LOWBIT_INLINE Floats within_range(Floats value) const {
    return clamp(value, static_cast<float>(-format_.level_bound), kCodes / 2 - 1);
  }

  const Format format_;
  float resolution_ = 1;
  Bytes bounds_ = {}, levels_ = {};
};

LOWBIT_INLINE Floats reciprocal_or_zero(Floats value) {
  return magnitude(value) > 1e-30f ? 1.f / value : Floats{};
}

LOWBIT_INLINE Floats rounded_to_half(Floats value) {
  uint16_t halves[kLanes];
  store_halves(halves, value);
  return load_halves(halves);
}

// The value of largest magnitude, with its sign.
inline Floats extreme_of(const Columns& weights) {
  Floats lowest = weights[0], highest = weights[0];
  for (const Floats& column : weights) {
    lowest = lesser(lowest, column);
    highest = greater(highest, column);
  }
  return -lowest > highest ? lowest : highest;
}
