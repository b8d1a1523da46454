// Rounding in which each column makes up for the errors of those before it, as far as the inputs
// are correlated. quantize/feedback.py derives the coefficients.

// For kLanes rows, whose groups must come in order.
template <class L>
class ErrorFeedback {
 public:
  // `errors` has room for every padded column.
  ErrorFeedback(const Rounding& rounding, const LevelRounder<L>& rounder, Floats* errors)
      : rounding_(rounding), rounder_(rounder), errors_(errors) {}

  // Returns the group's scale, and moves the weights to where plain rounding does the rest.
  Floats adjust(Columns& weights, int64_t group) const {
    const int64_t start = group * kGroupSize;
    Columns aims, unrounded;
    add_earlier_errors(weights, start, aims);
    // What the group would become if none of it had to be rounded shows the range to cover.
    for (int i = 0; i < kGroupSize; ++i) {
      unrounded[i] = aims[i];
      for (int j = 0; j < i; ++j)
        unrounded[i] += (weights[j] - unrounded[j]) * row(start + i)[start + j];
    }
    const Floats extreme = extreme_of(unrounded);

    Floats best_scale = {}, least_cost = splat(kInfinity);
    Trial trial;
    for (int64_t first = 0; first < rounding_.target_count; first += kScalesAtOnce) {
      for (int k = 0; k < kScalesAtOnce; ++k)
        trial.scale[k] = rounded_to_half(extreme / rounding_.targets[first + k]);
      run(weights, aims, start, trial);
      for (int k = 0; k < kScalesAtOnce; ++k) {
        best_scale = trial.cost[k] < least_cost ? trial.scale[k] : best_scale;
        least_cost = lesser(trial.cost[k], least_cost);
      }
    }
    std::fill_n(trial.scale, kScalesAtOnce, best_scale);
    run(weights, aims, start, trial);
    for (int i = 0; i < kGroupSize; ++i) {
      errors_[start + i] = trial.errors[i][0];
      // The rounded value itself, unless the weight is not finite.
      weights[i] -= trial.errors[i][0];
    }
    // No finite cost: the scales do not fit float16, which the caller must hear of.
    return least_cost < kInfinity ? best_scale : splat(kInfinity);
  }

 private:
  static constexpr int kScalesAtOnce = 4, kColumnsAtOnce = 8;

  struct Trial {
    Floats scale[kScalesAtOnce], cost[kScalesAtOnce], errors[kGroupSize][kScalesAtOnce];
  };

  const float* row(int64_t column) const {
    return rounding_.feedback + column * rounding_.feedback_stride;
  }

  void add_earlier_errors(const Columns& weights, int64_t start, Columns& aims) const {
    for (int first = 0; first < kGroupSize; first += kColumnsAtOnce) {
      Floats sums[kColumnsAtOnce] = {};
      for (int64_t j = 0; j < start; ++j) {
        LOWBIT_UNROLL
        for (int i = 0; i < kColumnsAtOnce; ++i) {
          sums[i] = multiply_add(errors_[j], splat(row(start + first + i)[j]), sums[i]);
        }
      }
      LOWBIT_UNROLL
      for (int i = 0; i < kColumnsAtOnce; ++i) aims[first + i] = weights[first + i] + sums[i];
    }
  }

  // Rounds the group with each of the trial's scales.
  void run(const Columns& weights, const Columns& aims, int64_t start, Trial& trial) const {
    Floats inverse[kScalesAtOnce];
    for (int k = 0; k < kScalesAtOnce; ++k) {
      inverse[k] = reciprocal_or_zero(trial.scale[k]);
      trial.cost[k] = Floats{};
    }
    for (int i = 0; i < kGroupSize; ++i) {
      const float* shares = row(start + i) + start;
      Floats aim[kScalesAtOnce] = {aims[i], aims[i], aims[i], aims[i]}, steps[kScalesAtOnce],
             levels[kScalesAtOnce];
      for (int j = 0; j < i; ++j) {
        LOWBIT_UNROLL
        for (int k = 0; k < kScalesAtOnce; ++k)
          aim[k] = multiply_add(trial.errors[j][k], splat(shares[j]), aim[k]);
      }
      LOWBIT_UNROLL
      for (int k = 0; k < kScalesAtOnce; ++k) steps[k] = aim[k] * inverse[k];
      rounder_.nearest_levels(steps, splat(1.f), levels);
      LOWBIT_UNROLL
      for (int k = 0; k < kScalesAtOnce; ++k) {
        const Floats value = levels[k] * trial.scale[k], miss = aim[k] - value;
        trial.errors[i][k] = weights[i] - value;
        trial.cost[k] += miss * miss * shares[i];
      }
    }
  }

  const Rounding& rounding_;
  const LevelRounder<L>& rounder_;
  Floats* const errors_;
};
