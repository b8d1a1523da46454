// The indexer of sparse attention. It keeps a small key for each run of tokens, and chooses for
// each query the runs with the largest sum over its heads of weight * relu(query . key).

class IndexerRun {
 public:
  IndexerRun(Scratch& scratch, int threads, bool is_used, const Batch& batch)
      : most_runs_(is_used ? round_up(batch.longest(), 4096) : 0),
        scores_(scratch.take<float>(threads * 3 * most_runs_)),
        parts_(scratch.take<Part>(is_used ? 2 * threads : 0)) {}

  void run(Worker& worker, const ChooseKeys& op, const Batch& batch, const Heads& queries,
           const Heads& keys, const Heads& head_weights, const Heads& chosen) const {
    const auto query_of = [&](int64_t token, int64_t room) {
      const auto [sequence, index] = batch.locate(token);
      float* const scores = scores_ + room * 3 * most_runs_;
      return Query{op,
                   sequence,
                   (sequence.past + index + 1) / op.run,
                   queries.row(token),
                   head_weights.values ? head_weights.row(token) : nullptr,
                   chosen.row(token),
                   scores,
                   scores + most_runs_,
                   scores + 2 * most_runs_};
    };
    worker.share(batch.tokens, [&](int64_t token) {
      const auto [sequence, index] = batch.locate(token);
      write_key(op, sequence, sequence.past + index, keys.row(token));
      const int64_t runs = (sequence.past + index + 1) / op.run;
      for (int i = 0; runs <= chosen.size && i < chosen.size; ++i)
        chosen.row(token)[i] = i < runs ? i : kInfinity;
    });
    if (batch.longest() / op.run <= chosen.size) return;
    if (batch.tokens < worker.count) return choose_together(worker, batch.tokens, query_of);
    worker.share(batch.tokens, [&](int64_t token) {
      const Query query = query_of(token, worker.index);
      if (!query.has_choice()) return;
      score(query, {0, query.pages()});
      choose(query, query.runs, nullptr);
    });
  }

 private:
  struct Query {
    const ChooseKeys& op;
    const Sequence& sequence;
    int64_t runs;
    const float *heads, *head_weights;
    float* chosen;
    float *scores, *spare, *numbers;  // [runs] each

    bool has_choice() const { return runs > op.destination.size; }
    int64_t pages() const { return divide_up(runs * op.run, kPageTokens); }
    Range runs_ending_in(Range pages) const {
      return {std::min(runs, pages.begin * kPageTokens / op.run),
              std::min(runs, pages.end * kPageTokens / op.run)};
    }
  };

  struct alignas(64) Part {
    float floor;
    Range candidates;
  };

  // Each part of a query's keys finds the score that its fair share of the choices would need. As
  // many scores as are wanted reach the lowest of these floors, so no lower one can be chosen.
  template <class QueryOf>
  void choose_together(Worker& worker, int64_t tokens, const QueryOf& query_of) const {
    const int64_t parts = divide_up(worker.count, tokens);
    worker.share(tokens * parts, [&](int64_t item) {
      const Query query = query_of(item / parts, item / parts);
      if (!query.has_choice()) return;
      const Range pages = part_of(query.pages(), item % parts, parts);
      const Range runs = query.runs_ending_in(pages);
      const int64_t share = divide_up(query.op.destination.size * runs.size(), query.runs);
      score(query, pages);
      parts_[item] = {share ? nth_best(query, runs, share) : kInfinity, runs};
    });
    worker.share(tokens * parts, [&](int64_t item) {
      const Query query = query_of(item / parts, item / parts);
      if (!query.has_choice()) return;
      float floor = kInfinity;
      for (int64_t part = 0; part < parts; ++part)
        floor = std::min(floor, parts_[item / parts * parts + part].floor);
      Range& kept = parts_[item].candidates;
      int64_t to = kept.begin;
      for (int64_t run = kept.begin; run < kept.end; ++run) {
        query.numbers[to] = run;
        query.scores[to] = query.scores[run];
        to += query.scores[run] >= floor;
      }
      kept.end = to;
    });
    worker.share(tokens, [&](int64_t token) {
      const Query query = query_of(token, token);
      if (!query.has_choice()) return;
      int64_t count = 0;
      for (const Part* part = parts_ + token * parts; part < parts_ + (token + 1) * parts; ++part) {
        const Range kept = part->candidates;
        for (float* values : {query.scores, query.numbers})
          std::memmove(values + count, values + kept.begin, kept.size() * sizeof(float));
        count += kept.size();
      }
      choose(query, count, query.numbers);
    });
  }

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

  static void score(const Query& query, Range pages) {
    const ChooseKeys& op = query.op;
    const Sequence& sequence = query.sequence;
    const int size = op.keys.size;
    for (int64_t page = pages.begin; page < pages.end; ++page) {
      const uint16_t* next = page_keys(op, sequence, std::min(page + 1, pages.end - 1));
      float products[kBlockRows][kPageTokens], sums[kPageTokens] = {};
      const LaterRows later = LaterRows::in_order(next, op.slots * sizeof(uint16_t));
      for (int first = 0; first < op.queries.count; first += kBlockRows) {
        const int heads = std::min(kBlockRows, op.queries.count - first);
        LOWBIT_ISA::multiply_floats(
            Product<uint16_t>{query.heads + first * size, size, page_keys(op, sequence, page),
                              op.slots, products[0], kPageTokens, size, false, &later},
            heads, op.slots);
        for (int head = 0; head < heads; ++head) {
          const float weight = query.head_weights ? query.head_weights[first + head] : 1;
          for (int i = 0; i < op.slots; i += kLanes) {
            const Floats positive = greater(Floats{}, load<Floats>(products[head] + i));
            store(sums + i, load<Floats>(sums + i) + positive * weight);
          }
        }
      }
      const Range runs = query.runs_ending_in({page, page + 1});
      for (int64_t run = runs.begin; run < runs.end; ++run) {
        const float sum = sums[((run + 1) * op.run - 1) % kPageTokens / op.run];
        query.scores[run] = std::isnan(sum) ? -kInfinity : sum;  // NaN could not be sorted
      }
    }
  }

  // Leaves the best `n` of these scores at the end of the same places in `spare`.
  static float nth_best(const Query& query, Range places, int64_t n) {
    float *const begin = query.spare + places.begin, *const end = query.spare + places.end;
    std::copy_n(query.scores + places.begin, places.size(), begin);
    std::nth_element(begin, end - n, end);
    return end[-n];
  }

  // Among the first `count` scores, which are those of these runs, or of all. Of equal scores, the
  // first wins.
  static void choose(const Query& query, int64_t count, const float* numbers) {
    const int64_t wanted = query.op.destination.size;
    const float least = nth_best(query, {0, count}, wanted);
    int64_t ties = std::count(query.spare + count - wanted, query.spare + count, least);
    float* to = query.chosen;
    for (int64_t i = 0; i < count; ++i) {
      const float score = query.scores[i];
      if (score > least || (score == least && ties-- > 0)) *to++ = numbers ? numbers[i] : i;
    }
  }

  const int64_t most_runs_;
  float* const scores_;  // a Query's three arrays for each worker, or for each of fewer tokens
  Part* const parts_;
};
