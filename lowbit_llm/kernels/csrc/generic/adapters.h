// Low-rank adapters: output += up * (down * input), from the input before it is rounded.

// The input is summed in fixed segments, so that workers can share a single token.
constexpr int kSegmentColumns = 512;
constexpr int kPanelVectors = kPanelRows / kLanes;

// sums += values[i] * panel[i][16] over i < depth, a multiple of four, in four chains.
LOWBIT_INLINE void add_half_products(Floats (&sums)[4][kPanelVectors], const float* values,
                                     const uint16_t* panel, int64_t depth) {
  for (int64_t i = 0; i < depth; i += 4) {
    prefetch(panel + i * kPanelRows, kPrefetchBytes);
    prefetch(panel + i * kPanelRows, kPrefetchBytes + kLineBytes);
    LOWBIT_UNROLL
    for (int chain = 0; chain < 4; ++chain) {
      LOWBIT_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        const Floats weights = load_halves(panel + (i + chain) * kPanelRows + vector * kLanes);
        sums[chain][vector] =
            fused_multiply_add(splat(values[i + chain]), weights, sums[chain][vector]);
      }
    }
  }
}

LOWBIT_INLINE Floats chain_total(const Floats (&sums)[4][kPanelVectors], int vector) {
  return (sums[0][vector] + sums[1][vector]) + (sums[2][vector] + sums[3][vector]);
}

class AdapterRun {
 public:
  // The matrices of one call have at most `most_ranks` ranks together.
  AdapterRun(Scratch& scratch, int64_t tokens, int64_t most_columns, int64_t most_ranks)
      : partials_(
            scratch.take<float>(tokens * most_ranks * divide_up(most_columns, kSegmentColumns))) {}

  // For matrices that take the same input, and whose outputs lie side by side.
  template <class Read>
  void add(Worker& worker, const Matrix* matrices, int count, int64_t tokens, const Read& read,
           Destination destination) const {
    int64_t ranks = 0;
    for (int i = 0; i < count; ++i) ranks += matrices[i].adapter.rank;
    if (ranks == 0) return;
    const int64_t segments = divide_up(matrices[0].columns, kSegmentColumns);
    worker.share(segments * tokens, [&](int64_t item) {
      const int64_t segment = item / tokens, token = item % tokens;
      reduce(matrices, count, read, token, segment,
             partials_ + (token * segments + segment) * ranks);
    });
    const int64_t shares = divide_up(worker.count, tokens);
    worker.share(shares * tokens, [&](int64_t item) {
      const int64_t share = item / tokens, token = item % tokens;
      const float* partials = partials_ + token * segments * ranks;
      float* output = destination.values + token * destination.stride;
      for (const Matrix* matrix = matrices; matrix < matrices + count; ++matrix) {
        float reduced[kMaxAdapterRank] = {};
        for (int64_t segment = 0; segment < segments; ++segment) {
          for (int i = 0; i < matrix->adapter.rank; ++i)
            reduced[i] += partials[segment * ranks + i];
        }
        const int64_t panels = matrix->adapter.rank ? divide_up(matrix->rows, kPanelRows) : 0;
        expand(*matrix, reduced, panels * share / shares, panels * (share + 1) / shares, output);
        partials += matrix->adapter.rank;
        output += matrix->rows;
      }
    });
  }

 private:
  template <class Read>
  static void reduce(const Matrix* matrices, int count, const Read& read, int64_t token,
                     int64_t segment, float* partials) {
    const int64_t columns = matrices[0].columns, padded = round_up(columns, kGroupSize);
    const int64_t first = segment * kSegmentColumns;
    const int64_t depth = std::min<int64_t>(kSegmentColumns, padded - first);
    float input[kSegmentColumns];
    for (int64_t at = 0; at < depth; at += kGroupSize) {
      Floats values[kGroupVectors];
      read(token, first + at, columns - first - at, values);
      std::memcpy(input + at, values, sizeof values);
    }
    for (const Matrix* matrix = matrices; matrix < matrices + count; ++matrix) {
      for (int rank = 0; rank < matrix->adapter.rank; rank += kPanelRows, partials += kPanelRows) {
        Floats sums[4][kPanelVectors] = {};
        add_half_products(sums, input, matrix->adapter.down + rank * padded + first * kPanelRows,
                          depth);
        for (int vector = 0; vector < kPanelVectors; ++vector)
          store(partials + vector * kLanes, chain_total(sums, vector));
      }
    }
  }

  static void expand(const Matrix& matrix, const float* reduced, int64_t first_panel,
                     int64_t end_panel, float* output) {
    const Adapter& adapter = matrix.adapter;
    for (int64_t row = first_panel * kPanelRows; row < end_panel * kPanelRows; row += kPanelRows) {
      Floats sums[4][kPanelVectors] = {};
      add_half_products(sums, reduced, adapter.up + row * adapter.rank, adapter.rank);
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        const int64_t at = row + vector * kLanes, left = matrix.rows - at;
        if (left <= 0) break;
        const Floats change = chain_total(sums, vector) * adapter.scale;
        store_first(output + at, load_first(output + at, left) + change, left);
      }
    }
  }

  float* const partials_;  // [token][segment][the ranks of all matrices]
};
