// A mixture of experts. Each choice of an expert by a token is a "slot". Slots are sorted by
// expert, so that an expert's weights are read once for all its tokens.

// Every worker sorts the slots for itself, which takes no longer than waiting for one that does.
struct SortedSlots {
  struct BusyExpert {
    int32_t expert, first_slot, slots;
  };
  struct Slot {
    int32_t token, busy_index;
    float share;
  };

  Slot* slots;
  int32_t* slot_of;  // [tokens][per_token]
  BusyExpert* busy;
  int32_t* next_slot;  // [experts]
  int32_t count = 0, busy_count = 0, most_of_one_expert = 0;

  // The slots of this rank's experts come first, and only those are counted.
  void sort(const Experts& experts, const ExpertShare& share, const Heads& routing,
            int64_t tokens) {
    const auto for_each_choice = [&](auto&& visit) {
      for (int32_t token = 0; token < tokens; ++token) {
        const float *shares = routing.row(token), *numbers = shares + experts.per_token;
        for (int rank = 0; rank < experts.per_token; ++rank)
          visit(token, static_cast<int32_t>(numbers[rank]), shares[rank]);
      }
    };
    std::fill_n(next_slot, experts.count, 0);
    for_each_choice([&](int32_t, int32_t expert, float) { ++next_slot[expert]; });
    const int32_t last = share.link ? share.end : experts.count;
    for (int32_t expert = share.first; expert < last; ++expert) {
      const int32_t own = std::exchange(next_slot[expert], count);
      if (own == 0) continue;
      most_of_one_expert = std::max(most_of_one_expert, own);
      busy[busy_count] = {expert, count, own};
      for (const int32_t end = count + own; count < end; ++count)
        slots[count].busy_index = busy_count;
      ++busy_count;
    }
    for (int32_t expert = 0, next = count; share.link && expert < experts.count; ++expert) {
      if (expert >= share.first && expert < last) continue;
      const int32_t others = std::exchange(next_slot[expert], next);
      next += others;
    }
    int32_t* choice = slot_of;
    for_each_choice([&](int32_t token, int32_t expert, float share) {
      Slot& slot = slots[*choice++ = next_slot[expert]++];
      slot.token = token;
      slot.share = share;
    });
  }
};

class ExpertsRun {
 public:
  // Takes memory for any experts that are no larger than these.
  ExpertsRun(Scratch& scratch, int threads, const Experts& experts, int64_t tokens)
      : wide_stride_(spread_stride(2 * experts.down.columns)),
        narrow_stride_(spread_stride(experts.hidden_size)),
        own_slots_(round_up(tokens * experts.per_token, 32)),
        own_experts_(round_up(experts.count, 32)),
        buffers_(scratch, threads, tokens * experts.per_token,
                 std::max<int64_t>(experts.hidden_size, experts.down.columns)),
        wide_(scratch.take<float>(tokens * experts.per_token * wide_stride_)),
        narrow_(scratch.take<float>(tokens * experts.per_token * narrow_stride_)),
        sorted_{scratch.take<SortedSlots::Slot>(threads * own_slots_),
                scratch.take<int32_t>(threads * own_slots_),
                scratch.take<SortedSlots::BusyExpert>(threads * own_experts_),
                scratch.take<int32_t>(threads * own_experts_)} {}

  void run(Worker& worker, const Experts& experts, const Heads& input, const Heads& routing,
           const Heads& output, bool accumulate, int64_t tokens,
           const ExpertShare& share = {}) const {
    const int64_t size = experts.hidden_size, width = experts.down.columns;
    const int64_t slots_at = worker.index * own_slots_, experts_at = worker.index * own_experts_;
    SortedSlots sorted{sorted_.slots + slots_at, sorted_.slot_of + slots_at,
                       sorted_.busy + experts_at, sorted_.next_slot + experts_at};
    sorted.sort(experts, share, routing, tokens);
    const Stack gate_up{experts.gate_up, (1 + experts.has_up) * width}, down{experts.down, size};
    // A prompt reads most experts in order, which the system's own read-ahead does more cheaply.
    if (gate_up.all.is_paged && 2 * sorted.busy_count <= experts.count) {
      worker.share(sorted.busy_count, [&](int64_t index) { gate_up.fetch(sorted.busy[index]); });
      const Range own = worker.own(sorted.busy_count);
      for (int64_t index = own.begin; index < own.end; ++index) down.fetch(sorted.busy[index]);
    }
    const auto read_input = [&](int64_t slot, int64_t column, int64_t count,
                                Floats(&values)[kGroupVectors]) {
      input.reader()(sorted.slots[slot].token, column, count, values);
      for (int i = 0; experts.scales_input && i < kGroupVectors; ++i)
        values[i] *= sorted.slots[slot].share;
    };
    project_slots(worker, gate_up, sorted, read_input, wide_, wide_stride_);
    project_slots(worker, down, sorted,
                  ReadGated{wide_, wide_stride_, width, experts.activation, experts.has_up != 0},
                  narrow_, narrow_stride_);
    if (share.link) {
      const int64_t choices = tokens * experts.per_token;
      all_gather(worker, *share.link, choices, size, [&](int64_t choice, auto&& visit) {
        const int64_t slot = sorted.slot_of[choice];
        visit(narrow_ + slot * narrow_stride_, size, slot < sorted.count);
      });
    }

    // In the order of the token's own choices, which no other token can change.
    const RowShape shape{1, size, size * experts.per_token};
    shape.share(worker, tokens, [&](int64_t token, const RowPart& part) {
      for (int64_t at = part.columns.begin; at < std::min(size, part.columns.end); at += kLanes) {
        Floats sum = {};
        for (int rank = 0; rank < experts.per_token; ++rank) {
          const int64_t slot = sorted.slot_of[token * experts.per_token + rank];
          sum += load_first(narrow_ + slot * narrow_stride_ + at, size - at) *
                 (experts.scales_input ? 1 : routing.row(token)[rank]);
        }
        float* to = output.row(token) + at;
        store_first(to, accumulate ? load_first(to, size - at) + sum : sum, size - at);
      }
    });
  }

 private:
  using BusyExpert = SortedSlots::BusyExpert;

  // A matrix of which each expert has `rows` rows.
  struct Stack {
    const Matrix& all;
    int64_t rows;

    int64_t expert_bytes() const {
      return divide_up(rows, kPanelRows) * Geometry(all.format).panel_bytes(group_count(all));
    }
    Matrix of(const BusyExpert& busy) const {
      Matrix matrix = all;
      matrix.rows = rows;
      matrix.panels += busy.expert * expert_bytes();
      if (matrix.bias) matrix.bias += busy.expert * rows;
      return matrix;
    }
    void fetch(const BusyExpert& busy) const { read_ahead(of(busy).panels, expert_bytes()); }
  };

  // output[slot] = the slot's expert times read(slot)
  template <class Read>
  void project_slots(Worker& worker, const Stack& stack, const SortedSlots& sorted,
                     const Read& read, float* output, int64_t stride) const {
    if (sorted.count == 0) return;
    const int64_t groups = group_count(stack.all), tiles = divide_up(stack.rows, kTileRows);
    const int64_t groups_per_expert = groups * sorted.count / sorted.busy_count;
    // With few tokens, whoever multiplies some of an expert's rows rounds its input too.
    const bool repeats = sorted.most_of_one_expert * groups <= OwnInput::kGroups &&
                         worker.is_cheaper_than_barrier(groups_per_expert * kGroupSize);
    OwnInput own;
    const auto input_of = [&](const BusyExpert& busy) {
      return RoundedInput{repeats ? own.groups : buffers_.rounded + busy.first_slot * groups,
                          busy.slots, groups};
    };
    const auto round_slots = [&](const BusyExpert& busy, Range slots, Range own_groups) {
      const auto read_own = [&](int64_t slot, int64_t column, int64_t count,
                                Floats(&values)[kGroupVectors]) {
        read(busy.first_slot + slot, column, count, values);
      };
      round_tokens(stack.all, input_of(busy), read_own, slots, own_groups, buffers_.own(worker));
    };
    if (!repeats) {
      const int64_t parts = std::min(groups, worker.parts_for(sorted.count));
      worker.share(sorted.count * parts, [&](int64_t item) {
        const BusyExpert& busy = sorted.busy[sorted.slots[item / parts].busy_index];
        const int64_t slot = item / parts - busy.first_slot;
        round_slots(busy, {slot, slot + 1}, part_of(groups, item % parts, parts));
      });
    }
    int64_t rounded = -1;
    share_tiles(worker, sorted.busy_count * tiles, groups_per_expert, [&](const Tiles& some) {
      for (int64_t index = some.begin / tiles; index * tiles < some.end; ++index) {
        const BusyExpert& busy = sorted.busy[index];
        if (repeats && std::exchange(rounded, index) != index)
          round_slots(busy, {0, busy.slots}, {0, groups});
        multiply_tiles(stack.of(busy), some.within(index * tiles, tiles), input_of(busy),
                       {output + busy.first_slot * stride, stride, false}, buffers_.own(worker));
      }
    });
  }

  const int64_t wide_stride_, narrow_stride_, own_slots_, own_experts_;
  const MultiplyBuffers buffers_;
  float *const wide_, *const narrow_;  // [slots][stride]: gate and up; the experts' outputs
  const SortedSlots sorted_;           // the first worker's memory
};

inline void run_experts(int threads, const Experts& experts, const float* input, int64_t tokens,
                        const float* routing, float* output) {
  const int64_t pass = std::min(tokens, kPassTokens);
  Scratch scratch;
  const ExpertsRun experts_run(scratch, threads, experts, pass);
  run_team(threads, [&](Worker& worker) {
    for (int64_t first = 0; first < tokens; first += pass) {
      const auto rows = [&](const float* values, int32_t width) {
        return Heads::dense(values + first * width, 1, width);
      };
      experts_run.run(worker, experts, rows(input, experts.hidden_size),
                      rows(routing, 2 * experts.per_token), rows(output, experts.hidden_size),
                      false, std::min(pass, tokens - first));
    }
  });
}
