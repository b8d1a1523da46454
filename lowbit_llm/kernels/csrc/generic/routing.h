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

// Overwrites `scores`. `spare` has room for twice as many floats.
inline void route(const Route& op, float* scores, float* routing, float* spare) {
  const int count = op.scores.size, chosen = op.routing.size / 2;
  const float largest = *std::max_element(scores, scores + count);
  for (int i = 0; i < count; i += kLanes) {
    const Floats score = load_first(scores + i, count - i);
    store_first(scores + i, op.is_sigmoid ? sigmoid(score) : exponential(score - largest),
                count - i);
  }
  float total = op.is_sigmoid, chosen_total = 0, *const keys = spare;
  for (int i = 0; !op.is_sigmoid && i < count; ++i) total += scores[i];
  for (int i = 0; i < count; ++i) keys[i] = op.bias ? scores[i] / total + op.bias[i] : scores[i];
  if (op.chosen_groups < op.groups) keep_best_groups(op, keys, count, spare + count);

  for (int rank = 0; rank < chosen; ++rank) {
    const int64_t best = std::max_element(keys, keys + count) - keys;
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
