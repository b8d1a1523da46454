// Chooses a token's experts.

inline void keep_best_groups(const Route& op, float* keys, int count, float* group_scores) {
  const int size = count / op.groups;
  for (int group = 0; group < op.groups; ++group) {
    float best = -kInfinity, second = -kInfinity;
    for (const float* key = keys + group * size; key < keys + (group + 1) * size; ++key) {
      second = std::max(second, std::min(best, *key));
      best = std::max(best, *key);
    }
    group_scores[group] = op.best_of_group == 1 ? best : best + second;
  }
  for (int group = 0; group < op.groups; ++group) {
    const float own = group_scores[group];
    int better = 0;
    for (int other = 0; other < op.groups; ++other)
      better += group_scores[other] > own || (group_scores[other] == own && other < group);
    if (better >= op.chosen_groups) std::fill_n(keys + group * size, size, -kInfinity);
  }
}

// The first of the largest keys, which are no NaNs and are padded to a whole vector.
inline int64_t find_best(const float* keys, int count) {
  Floats largest = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) largest = greater(largest, load<Floats>(keys + i));
  return std::find(keys, keys + count, largest_lane(largest)) - keys;
}

constexpr int64_t routing_spare_floats(int64_t experts) { return 3 * round_up(experts, 16); }

inline void route(const Route& op, const float* logits, float* routing, float* spare) {
  const int count = op.scores.size, chosen = op.routing.size / 2, padded = round_up(count, 16);
  float *const scores = spare, *const keys = scores + padded;
  const float largest = op.is_sigmoid ? 0 : *std::max_element(logits, logits + count);
  for (int i = 0; i < count; i += kLanes) {
    const Floats logit = load_first(logits + i, count - i);
    store(scores + i, op.is_sigmoid ? sigmoid(logit) : exponential(logit - largest));
  }
  float total = op.is_sigmoid, chosen_total = 0;
  for (int i = 0; !op.is_sigmoid && i < count; ++i) total += scores[i];
  for (int i = 0; i < count; i += kLanes) {
    Floats key = load<Floats>(scores + i);
    if (op.bias) key = key / total + load_first(op.bias + i, count - i);
    // A NaN wins, so that it shows in the output.
    store(keys + i, lesser(key, splat(kInfinity)));
  }
  std::fill(keys + count, keys + padded, -kInfinity);
  if (op.chosen_groups < op.groups) keep_best_groups(op, keys, count, keys + padded);

  for (int rank = 0; rank < chosen; ++rank) {
    const int64_t best = find_best(keys, count);
    keys[best] = -kInfinity;
    routing[chosen + rank] = static_cast<float>(best);
    chosen_total += routing[rank] = scores[best];
  }
  for (int rank = 0; rank < chosen; ++rank) {
    routing[rank] /= op.renormalize ? chosen_total + op.epsilon * total : total;
    routing[rank] *= op.scale;
    if (op.expert_scales)
      routing[rank] *= op.expert_scales[static_cast<int>(routing[chosen + rank])];
  }
}
