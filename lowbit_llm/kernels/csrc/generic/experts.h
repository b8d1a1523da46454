// A mixture of experts. Each choice of an expert by a token is a "slot". Slots are sorted by
// expert, so that an expert's weights are read once for all its tokens.

class ExpertsRun {
 public:
  // Without experts it takes no memory to speak of.
  ExpertsRun(Scratch& scratch, int threads, const Experts& experts, int64_t tokens)
      : wide_stride_(spread_stride(2 * experts.down.columns)),
        narrow_stride_(spread_stride(experts.hidden_size)),
        buffers_(scratch, threads, tokens * experts.per_token,
                 std::max(experts.gate_up.columns, experts.down.columns)),
        wide_(scratch.take<float>(tokens * experts.per_token * wide_stride_)),
        narrow_(scratch.take<float>(tokens * experts.per_token * narrow_stride_)),
        scores_(scratch.take<float>(tokens * experts.count)),
        shares_(scratch.take<float>(tokens * experts.per_token)),
        chosen_(scratch.take<int64_t>(tokens * experts.per_token)),
        slot_of_(scratch.take<int64_t>(tokens * experts.per_token)),
        slots_(scratch.take<Slot>(tokens * experts.per_token)),
        busy_(scratch.take<BusyExpert>(experts.count + 1)),
        next_slot_(scratch.take<int64_t>(experts.count + 1)) {}

  void route_and_add(Worker& worker, const Router& router, const Experts& experts,
                     const float* input, int64_t tokens, float* output) const {
    const int64_t size = experts.hidden_size;
    worker.share(experts.count, [&](int64_t expert) {
      for (int64_t token = 0; token < tokens; ++token) {
        scores_[token * experts.count + expert] =
            dot_product(router.weight + expert * size, input + token * size, size);
      }
    });
    worker.share(tokens, [&](int64_t token) { choose(router, experts, token); });
    run(worker, experts, input, tokens, chosen_, shares_, output, true);
  }

  void run(Worker& worker, const Experts& experts, const float* input, int64_t tokens,
           const int64_t* chosen, const float* shares, float* output, bool accumulate) const {
    const int64_t size = experts.hidden_size, width = experts.down.columns,
                  slots = tokens * experts.per_token;
    worker.share(1, [&](int64_t) { sort_slots(experts, chosen, slots); });
    const auto read_input = [&](int64_t slot, int64_t column, int64_t count,
                                Floats(&values)[kGroupVectors]) {
      ReadRows{input, size}(slots_[slot].token, column, count, values);
    };
    project_slots(worker, experts.gate_up, 2 * width, slots, read_input, wide_, wide_stride_);
    project_slots(worker, experts.down, size, slots,
                  ReadGated{wide_, wide_stride_, width, experts.activation}, narrow_,
                  narrow_stride_);

    // In the order of the token's own choices, which no other token can change.
    worker.share(tokens, [&](int64_t token) {
      for (int64_t at = 0; at < size; at += kLanes) {
        Floats sum = {};
        for (int64_t i = token * experts.per_token; i < (token + 1) * experts.per_token; ++i) {
          sum += load_first(narrow_ + slot_of_[i] * narrow_stride_ + at, size - at) * shares[i];
        }
        float* to = output + token * size + at;
        store_first(to, accumulate ? load_first(to, size - at) + sum : sum, size - at);
      }
    });
  }

 private:
  struct BusyExpert {
    int64_t expert, first_slot, slots;
  };
  struct Slot {
    int64_t token, busy_index;
  };

  void choose(const Router& router, const Experts& experts, int64_t token) const {
    float *scores = scores_ + token * experts.count, *shares = shares_ + token * experts.per_token;
    const float largest = *std::max_element(scores, scores + experts.count);
    float total = 0, chosen_total = 0;
    for (int i = 0; i < experts.count; i += kLanes) {
      store_first(scores + i, exponential(load_first(scores + i, experts.count - i) - largest),
                  experts.count - i);
    }
    for (int i = 0; i < experts.count; ++i) total += scores[i];
    for (int rank = 0; rank < experts.per_token; ++rank) {
      float* best = std::max_element(scores, scores + experts.count);
      chosen_[token * experts.per_token + rank] = best - scores;
      chosen_total += shares[rank] = std::exchange(*best, -1.f);
    }
    for (int rank = 0; rank < experts.per_token; ++rank)
      shares[rank] /= router.renormalize ? chosen_total : total;
  }

  void sort_slots(const Experts& experts, const int64_t* chosen, int64_t slots) const {
    std::fill_n(next_slot_, experts.count, 0);
    for (int64_t i = 0; i < slots; ++i) ++next_slot_[chosen[i]];
    for (int64_t expert = 0, first = 0, busy = 0; expert < experts.count; ++expert) {
      const int64_t count = std::exchange(next_slot_[expert], first);
      if (count == 0) continue;
      busy_[busy] = {expert, first, count};
      for (; first < busy_[busy].first_slot + count; ++first) slots_[first].busy_index = busy;
      ++busy;
    }
    for (int64_t i = 0; i < slots; ++i) {
      slot_of_[i] = next_slot_[chosen[i]]++;
      slots_[slot_of_[i]].token = i / experts.per_token;
    }
  }

  // output[slot] = the slot's expert, which has `rows` rows of `all`, times read(slot)
  template <class Read>
  void project_slots(Worker& worker, const Matrix& all, int64_t rows, int64_t slots, Read&& read,
                     float* output, int64_t stride) const {
    const int64_t groups = group_count(all), tiles = divide_up(rows, kTileRows);
    const auto input_of = [&](const BusyExpert& busy) {
      return RoundedInput{buffers_.rounded + busy.first_slot * groups, busy.slots, groups};
    };
    worker.share(slots, [&](int64_t slot) {
      const BusyExpert& busy = busy_[slots_[slot].busy_index];
      const RoundedInput input = input_of(busy);
      const int64_t within = (slot - busy.first_slot) % kTileTokens,
                    first = slot - busy.first_slot - within;
      round_token(all, read, slot, 0, groups, input.tile(first) + within, input.tile_tokens(first),
                  buffers_.own(worker));
    });
    const int64_t panels = divide_up(rows, kPanelRows);
    const int64_t expert_bytes = panels * Geometry(all.format).panel_bytes(groups);
    const int64_t busy_count = slots_[slots - 1].busy_index + 1;
    share_tiles(worker, busy_count * tiles, groups * slots / busy_count,
                [&](int64_t begin, int64_t end) {
                  for (int64_t index = begin / tiles; index * tiles < end; ++index) {
                    const BusyExpert& busy = busy_[index];
                    Matrix matrix = all;
                    matrix.rows = rows;
                    matrix.panels += busy.expert * expert_bytes;
                    if (matrix.bias) matrix.bias += busy.expert * rows;
                    multiply_tiles(matrix, std::max<int64_t>(0, begin - index * tiles),
                                   std::min(tiles, end - index * tiles), input_of(busy),
                                   {output + busy.first_slot * stride, stride, false},
                                   buffers_.own(worker));
                  }
                });
  }

  const int64_t wide_stride_, narrow_stride_;
  const MultiplyBuffers buffers_;
  float *const wide_, *const narrow_;  // [slots][stride]: gate and up; the experts' outputs
  float *const scores_, *const shares_;
  int64_t *const chosen_, *const slot_of_;  // [tokens][per_token]
  Slot* const slots_;
  BusyExpert* const busy_;
  int64_t* const next_slot_;  // [experts]
};

inline void run_experts(int threads, const Experts& experts, const float* input, int64_t tokens,
                        const int64_t* chosen, const float* shares, float* output) {
  const int64_t pass = std::min(tokens, kPassTokens);
  Scratch scratch;
  const ExpertsRun experts_run(scratch, threads, experts, pass);
  run_team(threads, [&](Worker& worker) {
    for (int64_t first = 0; first < tokens; first += pass) {
      const int64_t row = first * experts.hidden_size, choice = first * experts.per_token;
      experts_run.run(worker, experts, input + row, std::min(pass, tokens - first), chosen + choice,
                      shares + choice, output + row, false);
    }
  });
}
