// A mixture of experts. Each choice of an expert by a token is a "slot". Slots are sorted by
// expert, so that an expert's weights are read once for all its tokens.

class ExpertsRun {
 public:
  // Takes memory for any experts that are no larger than these.
  ExpertsRun(Scratch& scratch, int threads, const Experts& experts, int64_t tokens)
      : wide_stride_(spread_stride(2 * experts.down.columns)),
        narrow_stride_(spread_stride(experts.hidden_size)),
        buffers_(scratch, threads, tokens * experts.per_token,
                 std::max<int64_t>(experts.hidden_size, experts.down.columns)),
        wide_(scratch.take<float>(tokens * experts.per_token * wide_stride_)),
        narrow_(scratch.take<float>(tokens * experts.per_token * narrow_stride_)),
        slot_of_(scratch.take<int64_t>(tokens * experts.per_token)),
        slots_(scratch.take<Slot>(tokens * experts.per_token)),
        busy_(scratch.take<BusyExpert>(experts.count + 1)),
        next_slot_(scratch.take<int64_t>(experts.count + 1)) {}

  void run(Worker& worker, const Experts& experts, const Heads& input, const Heads& routing,
           const Heads& output, bool accumulate, int64_t tokens) const {
    const int64_t size = experts.hidden_size, width = experts.down.columns,
                  slots = tokens * experts.per_token;
    worker.share(1, [&](int64_t) { sort_slots(experts, routing, slots); });
    const auto read_input = [&](int64_t slot, int64_t column, int64_t count,
                                Floats(&values)[kGroupVectors]) {
      input.reader()(slots_[slot].token, column, count, values);
      for (int i = 0; experts.scales_input && i < kGroupVectors; ++i)
        values[i] *= slots_[slot].share;
    };
    project_slots(worker, experts.gate_up, (1 + experts.has_up) * width, slots, read_input, wide_,
                  wide_stride_);
    project_slots(worker, experts.down, size, slots,
                  ReadGated{wide_, wide_stride_, width, experts.activation, experts.has_up != 0},
                  narrow_, narrow_stride_);

    // In the order of the token's own choices, which no other token can change.
    worker.share(tokens, [&](int64_t token) {
      for (int64_t at = 0; at < size; at += kLanes) {
        Floats sum = {};
        for (int rank = 0; rank < experts.per_token; ++rank) {
          const float* own = narrow_ + slot_of_[token * experts.per_token + rank] * narrow_stride_;
          sum += load_first(own + at, size - at) *
                 (experts.scales_input ? 1 : routing.row(token)[rank]);
        }
        float* to = output.row(token) + at;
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
    float share;
  };

  void sort_slots(const Experts& experts, const Heads& routing, int64_t slots) const {
    const auto chosen = [&](int64_t i) {
      const int per_token = experts.per_token;
      return static_cast<int64_t>(routing.row(i / per_token)[per_token + i % per_token]);
    };
    std::fill_n(next_slot_, experts.count, 0);
    for (int64_t i = 0; i < slots; ++i) ++next_slot_[chosen(i)];
    for (int64_t expert = 0, first = 0, busy = 0; expert < experts.count; ++expert) {
      const int64_t count = std::exchange(next_slot_[expert], first);
      if (count == 0) continue;
      busy_[busy] = {expert, first, count};
      for (; first < busy_[busy].first_slot + count; ++first) slots_[first].busy_index = busy;
      ++busy;
    }
    for (int64_t i = 0; i < slots; ++i) {
      slot_of_[i] = next_slot_[chosen(i)]++;
      slots_[slot_of_[i]].token = i / experts.per_token;
      slots_[slot_of_[i]].share = routing.row(i / experts.per_token)[i % experts.per_token];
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
  int64_t* const slot_of_;             // [tokens][per_token]
  Slot* const slots_;
  BusyExpert* const busy_;
  int64_t* const next_slot_;  // [experts]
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
