// The indexer of sparse attention. It keeps a small key for each run of tokens, and chooses for
// each query the runs with the largest sum over its heads of weight * relu(query . key).

class IndexerRun {
 public:
  IndexerRun(Scratch& scratch, int threads, bool is_used, const Batch& batch)
      : most_runs_(is_used ? round_up(batch.longest(), 4096) : 0),
        scores_(scratch.take<float>(threads * 2 * most_runs_)) {}

  void run(Worker& worker, const ChooseKeys& op, const Batch& batch, const Heads& queries,
           const Heads& keys, const Heads& head_weights, const Heads& chosen) const {
    worker.share(batch.count, [&](int64_t index) {
      const Sequence& sequence = batch.sequences[index];
      for (int64_t token = 0; token < sequence.tokens; ++token)
        write_key(op, sequence, sequence.past + token, keys.row(batch.first_token(index) + token));
    });
    worker.share(batch.tokens, [&](int64_t token) {
      const auto [sequence, index] = batch.locate(token);
      const int64_t runs = (sequence.past + index + 1) / op.run;
      float *numbers = chosen.row(token), *scores = scores_ + worker.index * 2 * most_runs_;
      if (runs <= chosen.size) {
        for (int i = 0; i < chosen.size; ++i) numbers[i] = i < runs ? i : kInfinity;
        return;
      }
      score(op, sequence, runs, queries.row(token),
            head_weights.values ? head_weights.row(token) : nullptr, scores);
      choose(scores, runs, scores + most_runs_, numbers, chosen.size);
    });
  }

 private:
  static uint16_t* page_keys(const ChooseKeys& op, const Sequence& sequence, int64_t page) {
    return reinterpret_cast<uint16_t*>(sequence.pages[op.pool][page]) +
           int64_t{op.cache_layer} * op.keys.size * op.slots;
  }

  static void write_key(const ChooseKeys& op, const Sequence& sequence, int64_t position,
                        const float* key) {
    if ((position + 1) % op.run) return;
    uint16_t rounded[kMaxHeadSize];
    round_for_cache(key, op.keys.size, rounded);
    uint16_t* to =
        page_keys(op, sequence, position / kPageTokens) + position % kPageTokens / op.run;
    for (int i = 0; i < op.keys.size; ++i) to[i * op.slots] = rounded[i];
  }

  static void score(const ChooseKeys& op, const Sequence& sequence, int64_t runs,
                    const float* queries, const float* head_weights, float* scores) {
    const int size = op.keys.size;
    const int64_t pages = divide_up(runs * op.run, kPageTokens);
    for (int64_t page = 0; page < pages; ++page) {
      const uint16_t* next = page_keys(op, sequence, std::min(page + 1, pages - 1));
      float products[kBlockRows][kPageTokens], sums[kPageTokens] = {};
      for (int first = 0; first < op.queries.count; first += kBlockRows) {
        const int heads = std::min(kBlockRows, op.queries.count - first);
        LOWBIT_ISA::multiply_floats(
            Product<uint16_t>{queries + first * size, size, page_keys(op, sequence, page), op.slots,
                              products[0], kPageTokens, size, false, next},
            heads, op.slots);
        for (int head = 0; head < heads; ++head) {
          const float weight = head_weights ? head_weights[first + head] : 1;
          for (int i = 0; i < op.slots; i += kLanes) {
            const Floats positive = greater(Floats{}, load<Floats>(products[head] + i));
            store(sums + i, load<Floats>(sums + i) + positive * weight);
          }
        }
      }
      // These runs end in this page. NaN could not be sorted.
      const int64_t begin = page * kPageTokens / op.run;
      const int64_t end = std::min(runs, (page + 1) * kPageTokens / op.run);
      for (int64_t run = begin; run < end; ++run) {
        const float sum = sums[((run + 1) * op.run - 1) % kPageTokens / op.run];
        scores[run] = std::isnan(sum) ? -kInfinity : sum;
      }
    }
  }

  // Of equal scores, the first wins.
  static void choose(const float* scores, int64_t runs, float* spare, float* numbers, int count) {
    std::copy_n(scores, runs, spare);
    std::nth_element(spare, spare + runs - count, spare + runs);
    const float least = spare[runs - count];
    int64_t ties = std::count(spare + runs - count, spare + runs, least);
    for (int64_t run = 0; run < runs; ++run) {
      if (scores[run] > least || (scores[run] == least && ties-- > 0)) *numbers++ = run;
    }
  }

  const int64_t most_runs_;
  float* const scores_;  // per worker: the scores, and a copy to reorder
};
