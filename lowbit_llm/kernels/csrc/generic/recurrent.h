// Layers with a running state. Prompts take the same steps as decoding, token by token, since the
// bits of a chunked form would depend on the chunks.

// The gated delta rule. With S a head's state [key size][value size], each token does
//
//   correction = beta * (value - decay * key S)
//   output     = decay * query S + (query . key) correction
//   S          = decay * S + key^T correction
//
// Mamba 2's scan is the same with correction = time step * value, and adds skip * value to the
// output.
//
// Columns of S are independent, so kStateColumns of them go through all tokens while they stay in
// the first-level cache. One pass over them applies a token's update and makes the next one's sums.
class RecurrenceRun {
 public:
  struct Inputs {
    Heads queries, keys, values, beta, time_step;
  };

  RecurrenceRun(Scratch& scratch, int threads, int64_t most_tokens, int64_t most_key_size)
      : own_floats_(most_key_size ? most_tokens * prepared_floats(most_key_size) : 0),
        prepared_(scratch.take<float>(threads * own_floats_)) {}

  template <class Rule>
  void run(Worker& worker, const Rule& rule, const Batch& batch, const Inputs& inputs,
           const Heads& output) const {
    const int64_t heads = inputs.values.count;
    float* const prepared = prepared_ + worker.index * own_floats_;
    // Each part of a head prepares the tokens again.
    const int64_t blocks = inputs.values.size / kStateColumns;
    const int64_t parts = std::min(blocks, worker.parts_for(batch.count * heads));
    worker.share(batch.count * heads * parts, [&](int64_t item) {
      const int64_t index = item / parts / heads, head = item / parts % heads;
      const int64_t first = batch.first_token(index);
      const Sequence& sequence = batch.sequences[index];
      for (int64_t token = 0; token < sequence.tokens; ++token)
        prepare(rule, inputs, first + token, head,
                prepared + token * prepared_floats(rule.keys.size));
      const Range own = part_of(blocks, item % parts, parts);
      for (int64_t block = own.begin; sequence.tokens && block < own.end; ++block)
        run_columns(rule, sequence, head, block * kStateColumns, prepared, inputs.values, output,
                    first);
    });
  }

 private:
  static constexpr int kVectors = kStateColumns / kLanes;
  // A prepared token is its key, its query, and then these.
  enum { kDecay, kBeta, kOverlap, kSkip };
  static constexpr int64_t prepared_floats(int64_t key_size) { return 2 * key_size + 16; }

  struct Update {
    const float* key;  // null: none
    float decay;
    Floats correction[kVectors];
  };
  struct Sums {
    Floats by_key[kVectors], by_query[kVectors];
  };

  static void scale_to_length(const float* from, int size, float length, float* to) {
    const float factor = length / std::sqrt(dot_product(from, from, size) + 1e-6f);
    for (int i = 0; i < size; i += kLanes) store(to + i, load<Floats>(from + i) * factor);
  }

  static void prepare(const DeltaRule& rule, const Inputs& inputs, int64_t token, int64_t head,
                      float* key) {
    const int size = inputs.keys.size;
    const int64_t key_head = head / (inputs.values.count / inputs.keys.count);
    float *query = key + size, *numbers = query + size;
    scale_to_length(inputs.keys.at(token, key_head), size, 1, key);
    scale_to_length(inputs.queries.at(token, key_head), size, 1 / std::sqrt(1.f * size), query);
    const float step = softplus(*inputs.time_step.at(token, head) + rule.time_step_bias[head]);
    numbers[kDecay] = exponential(splat(-std::exp(rule.log_rate[head]) * step))[0];
    numbers[kBeta] = sigmoid(splat(*inputs.beta.at(token, head)))[0];
    numbers[kOverlap] = dot_product(key, query, size);
  }

  static void prepare(const Scan& scan, const Inputs& inputs, int64_t token, int64_t head,
                      float* key) {
    const int size = inputs.keys.size;
    const int64_t key_head = head / (inputs.values.count / inputs.keys.count);
    float *query = key + size, *numbers = query + size;
    std::copy_n(inputs.keys.at(token, key_head), size, key);
    std::copy_n(inputs.queries.at(token, key_head), size, query);
    const float step = softplus(*inputs.time_step.at(token, head) + scan.time_step_bias[head]);
    numbers[kBeta] = std::clamp(step, scan.least_step, scan.most_step);
    numbers[kDecay] = exponential(splat(-std::exp(scan.log_rate[head]) * numbers[kBeta]))[0];
    numbers[kOverlap] = dot_product(key, query, size);
    numbers[kSkip] = scan.skip[head];
  }

  // One pass over [size][kStateColumns]. `token` is a prepared one.
  template <bool Updates, bool Adds, bool Corrects = false>
  static LOWBIT_INLINE Sums pass(const float* from, float* to, int size, const Update update,
                                 const float* token) {
    Sums sums = {};
    for (int row = 0; row < size; ++row) {
      LOWBIT_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const int at = row * kStateColumns + vector * kLanes;
        Floats state = load<Floats>(from + at);
        if constexpr (Updates) {
          state =
              multiply_add(splat(update.key[row]), update.correction[vector], state * update.decay);
          store(to + at, state);
        } else if (vector == 0) {
          prefetch(from + at, size * kLineBytes);  // the next columns come from memory
        }
        if constexpr (Adds) {
          if constexpr (Corrects)
            sums.by_key[vector] = multiply_add(splat(token[row]), state, sums.by_key[vector]);
          sums.by_query[vector] =
              multiply_add(splat(token[size + row]), state, sums.by_query[vector]);
        }
      }
    }
    return sums;
  }

  template <class Rule>
  static void run_columns(const Rule& rule, const Sequence& sequence, int64_t head, int column,
                          const float* prepared, const Heads& values, const Heads& output,
                          int64_t first_token) {
    constexpr bool kCorrects = std::is_same_v<Rule, DeltaRule>;
    const Recurrence& recurrence = sequence.recurrence;
    const int size = rule.keys.size, width = values.size;
    const int64_t state_at = rule.store.state_at + (head * width + column) * size;
    const int64_t log_at = rule.store.log_at + head * (size + width + 1);
    const int64_t firm = sequence.tokens - recurrence.tentative;
    alignas(64) float working[kMaxHeadSize * kStateColumns];
    const float* state = recurrence.state + state_at;
    Update update = {};
    const auto apply_update = [&](float* to) {
      if (update.key) {
        pass<true, false>(state, to, size, update, nullptr);
      } else if (state != to) {
        std::copy_n(state, size * kStateColumns, to);
      }
      state = to;
      update.key = nullptr;
    };

    for (int64_t index = 0; index < recurrence.logged; ++index) {
      if (update.key) apply_update(working);
      const float* entry = recurrence.log + index * recurrence.log_width + log_at;
      update = {entry, entry[size + width], {}};
      std::memcpy(update.correction, entry + size + column, sizeof update.correction);
    }
    const float* value = values.at(first_token, head) + column;
    float* out = output.at(first_token, head) + column;
    for (int64_t index = 0; index < sequence.tokens; ++index) {
      if (index == firm) apply_update(recurrence.new_state + state_at);
      const float *token = prepared + index * prepared_floats(size), *numbers = token + 2 * size;
      prefetch(value, (index + 2) * values.token_stride * sizeof(float));
      const Sums sums = update.key
                            ? pass<true, true, kCorrects>(state, working, size, update, token)
                            : pass<false, true, kCorrects>(state, nullptr, size, update, token);
      if (update.key) state = working;
      update.key = token;
      update.decay = numbers[kDecay];
      LOWBIT_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Floats given = load<Floats>(value + index * values.token_stride + vector * kLanes);
        update.correction[vector] = (given - sums.by_key[vector] * update.decay) * numbers[kBeta];
        Floats result =
            sums.by_query[vector] * update.decay + update.correction[vector] * numbers[kOverlap];
        if constexpr (!kCorrects) result += given * numbers[kSkip];
        store(out + index * output.token_stride + vector * kLanes, result);
      }
      if (index < firm) continue;
      float* entry = recurrence.new_log + (index - firm) * recurrence.log_width + log_at;
      if (column == 0) std::copy_n(token, size, entry);
      std::memcpy(entry + size + column, update.correction, sizeof update.correction);
      if (column == 0) entry[size + width] = update.decay;
    }
    if (firm == sequence.tokens) apply_update(recurrence.new_state + state_at);
  }

  const int64_t own_floats_;
  float* const prepared_;  // per worker: [tokens][prepared_floats]
};
