// The tiles for prompts, which need every register.

#include "ordered.h"

// Sums and totals are [token][vector].
constexpr int slot(int token, int vector) { return token * kTileVectors + vector; }

// One group of weights times `Tokens` inputs.
template <int Parts, int Tokens>
struct TileGroup {
  using Places = UnpackedGeometry<Parts>;
  static constexpr int kParts = Parts, kSums = Tokens * kTileVectors;

  const uint8_t* blocks[kTileVectors];
  const InputGroup* inputs;

  LOWBIT_INLINE void add_single(Ints (&sums)[kSums], int quad) const {
    const Ints singles[] = {levels(0, quad), levels(1, quad)};
    unrolled<Tokens>([&](auto token) LOWBIT_STEP {
      const Ints single = input(token, quad);
      unrolled<kTileVectors>([&](auto vector) LOWBIT_STEP {
        sums[slot(token, vector)] =
            ordered::add_products(sums[slot(token, vector)], singles[vector], single);
      });
    });
  }

  LOWBIT_INLINE Floats plus_minimum(Floats total, int token, int vector, int part) const {
    return fused_multiply_add(Places::minimums(blocks[vector], 0, part, 0, Floats{}),
                              input_total<Parts>(inputs[token], part), total);
  }

  LOWBIT_INLINE Floats scales(int vector, int part) const {
    return (Floats)ordered::load_line(blocks[vector] + Places::scales_at(part, 0));
  }
  LOWBIT_INLINE Ints levels(int vector, int quad) const {
    return ordered::load_line(blocks[vector] + Places::codes_at() + quad * kLineBytes);
  }
  LOWBIT_INLINE Ints input(int token, int quad) const {
    return ordered::repeat_word(inputs[token].values + 4 * quad);
  }
};

// A multiply for each product. Intel's CPUs run short of loads before multiplies here, so each
// value is loaded once.
template <int Parts, int Tokens>
struct PlainGroup : TileGroup<Parts, Tokens> {
  using TileGroup<Parts, Tokens>::kSums;

  LOWBIT_INLINE void sum(Ints (&sums)[kSums], int part) const {
    constexpr int kInputLines = Tokens * sizeof(InputGroup) / kLineBytes, kGroupsAhead = 3;
    unrolled<Tokens>([&](auto token) LOWBIT_STEP {
      sums[slot(token, 0)] = sums[slot(token, 1)] =
          ordered::repeat_word(this->inputs[token].dot_start + part);
    });
    unrolled<kQuads / Parts>([&](auto step) LOWBIT_STEP {
      const int quad = part * kQuads / Parts + step;
      if (quad < kInputLines)
        prefetch<true>(this->inputs, (kGroupsAhead * kInputLines + quad) * kLineBytes);
      this->add_single(sums, quad);
    });
  }

  template <bool HasMinimum>
  LOWBIT_INLINE void add_scaled(Floats (&totals)[kSums], const Ints (&sums)[kSums],
                                int part) const {
    const Floats scales[] = {this->scales(0, part), this->scales(1, part)};
    unrolled<Tokens>([&](auto token) LOWBIT_STEP {
      const Floats input_scale = (Floats)ordered::repeat_word(&this->inputs[token].scale);
      unrolled<kTileVectors>([&](auto vector) LOWBIT_STEP {
        Floats& total = totals[slot(token, vector)];
        total = fused_multiply_add(to_floats(sums[slot(token, vector)]),
                                   scales[vector] * input_scale, total);
        if (HasMinimum) total = this->plus_minimum(total, token, vector, part);
      });
    });
  }
};

// For blocks that pair_block has rewritten.
template <int Parts, int Tokens>
struct PairedGroup : TileGroup<Parts, Tokens> {
  using TileGroup<Parts, Tokens>::kSums;
  using Places = UnpackedGeometry<Parts>;

  LOWBIT_INLINE void sum(Ints (&sums)[kSums], int part) const {
    constexpr int kRuns = kQuads / Parts / kRunQuads;
    start(sums, part);
    // Singles go between the pairs, so that the pipes see an even mix.
    unrolled<kRuns * kRunPairs>([&](auto step) LOWBIT_STEP {
      const int run = (part * kRuns + step / kRunPairs) * kRunQuads, pair = step % kRunPairs;
      add_pair(sums, run + 2 * pair);
      if (pair < kRunPairs - 1) this->add_single(sums, run + 2 * kRunPairs + pair);
    });
  }

  LOWBIT_INLINE void start(Ints (&sums)[kSums], int part) const {
    unrolled<kTileVectors>([&](auto vector) LOWBIT_STEP {
      const Ints of_rows =
          ordered::load_line(this->blocks[vector] + Places::kStartsAt + Places::scales_at(part, 0));
      unrolled<Tokens>([&](auto token) LOWBIT_STEP {
        sums[slot(token, vector)] =
            ordered::add_to_each(of_rows, this->inputs[token].dot_start[kPairedStartsAt + part]);
      });
    });
  }

  LOWBIT_INLINE void add_pair(Ints (&sums)[kSums], int quad) const {
    const Ints firsts[] = {this->levels(0, quad), this->levels(1, quad)};
    const Ints seconds[] = {this->levels(0, quad + 1), this->levels(1, quad + 1)};
    unrolled<Tokens>([&](auto token) LOWBIT_STEP {
      const Ints first = this->input(token, quad), second = this->input(token, quad + 1);
      unrolled<kTileVectors>([&](auto vector) LOWBIT_STEP {
        const Ints left = ordered::add_bytes(first, seconds[vector]);
        const Ints right = ordered::add_bytes(second, firsts[vector]);
        sums[slot(token, vector)] = ordered::add_products(sums[slot(token, vector)], left, right);
      });
    });
  }

  template <bool HasMinimum>
  LOWBIT_INLINE void add_scaled(Floats (&totals)[kSums], const Ints (&sums)[kSums],
                                int part) const {
    unrolled<kTileVectors>([&](auto vector) LOWBIT_STEP {
      const Floats scales = this->scales(vector, part);
      unrolled<Tokens>([&](auto token) LOWBIT_STEP {
        Floats& total = totals[slot(token, vector)];
        total =
            fused_multiply_add(to_floats(sums[slot(token, vector)]),
                               ordered::multiply_each(scales, this->inputs[token].scale), total);
        if (HasMinimum) total = this->plus_minimum(total, token, vector, part);
      });
    });
  }
};

// `tokens` may be one short of the group's. The tile then reads one input too many, and drops its
// sums.
template <class Group, bool HasMinimum>
__attribute__((noinline)) void multiply_ordered_tile(int tokens, const uint8_t* panels,
                                                     const InputGroup* inputs, int64_t groups,
                                                     const TileOutput& output, Upcoming& upcoming) {
  using Places = typename Group::Places;
  constexpr int kSums = Group::kSums;
  Group group{{{panels, panels + Places::panel_bytes(groups)}, inputs}};
  Prefetcher prefetcher = upcoming.prefetcher;  // a copy stays in registers
  Floats totals[kSums];
  unrolled<kSums>([&](auto at) LOWBIT_STEP { totals[at] = Floats{}; });
  for (int64_t index = 0; index < groups; ++index) {
    prefetcher.advance_in_order();
    // A line of the outputs per group: all at once would hold up the first loads.
    if (index < kSums) prefetch(output.values + index / 2 * output.stride, index % 2 * kLineBytes);
    unrolled<Group::kParts>([&](auto part) LOWBIT_STEP {
      Ints sums[kSums];
      group.sum(sums, part);
      group.template add_scaled<HasMinimum>(totals, sums, part);
    });
    group.blocks[0] += Places::kBlockBytes;
    group.blocks[1] += Places::kBlockBytes;
    group.inputs += tokens;
  }
  upcoming.prefetcher = prefetcher;
  // A copy, since a loop over `totals` would put them in memory for the whole tile.
  Floats results[kSums];
  unrolled<kSums>([&](auto at) LOWBIT_STEP { results[at] = totals[at]; });
  write_outputs<kTileVectors>(results, tokens, 0, output);
}

// The paired tile for a token count, at most `Most`, that is known only at run time.
template <int Parts, bool HasMinimum, int Most = kTileTokens, class... Arguments>
LOWBIT_INLINE void multiply_paired(int tokens, Arguments&&... arguments) {
  if constexpr (Most > 2) {
    if (tokens <= Most - 2)
      return multiply_paired<Parts, HasMinimum, Most - 2>(tokens, arguments...);
  }
  multiply_ordered_tile<PairedGroup<Parts, Most>, HasMinimum>(tokens, arguments...);
}
