// Multiplies for many tokens, which unpack each tile of weights once.
#define LOWBIT_TILE_UNIT
#include "unit.h"

#ifndef LOWBIT_MANY_TOKENS
#define LOWBIT_MANY_TOKENS "../generic/many_tokens.h"
#endif

namespace {

#include LOWBIT_MANY_TOKENS

template <class L, class Many>
TileWeights unpack_tile(const TileWeights& packed, const Geometry places, Bytes table,
                        int64_t groups, uint8_t* buffer, const Many& many_tokens,
                        Prefetcher& prefetcher) {
  using Unpacked = typename L::Unpacked;
  using To = typename Unpacked::Places;
  constexpr uint8_t kUnwantedBias = Many::kSignedLevels ? level_bias(L::kNarrow) : 0;
  const TileWeights unpacked(buffer, To::panel_bytes(groups), 0, kTileRows);
  for (int64_t group = 0; group < groups; ++group) {
    prefetcher.advance();
    LOWBIT_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      const uint8_t* from = packed.start(vector) + places.block_at(group);
      uint8_t* to = buffer + (unpacked.start(vector) - buffer) + To::block_at(group);
      typename L::Reader reader;
      const int from_row = packed.row(vector), to_row = unpacked.row(vector);
      for (int part = 0; part < L::kParts; ++part) {
        const Floats scales = places.scales(from, group, part, from_row);
        store(to + To::scales_at(part, to_row), scales);
        if (!places.has_minimum()) continue;
        store(to + To::kMinimumsAt + To::scales_at(part, to_row),
              places.minimums(from, group, part, from_row, scales));
      }
      LOWBIT_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        store(to + To::codes_at() + Unpacked::lines_at(quad, to_row),
              reader.levels(from + places.codes_at(), quad, from_row, table) - kUnwantedBias);
      }
      many_tokens.prepare_block(to);
    }
  }
  return unpacked;
}

template <class L>
void unpack_and_multiply(const TileRun& run, uint8_t* buffer) {
  const Geometry places(run.matrix.format);
  const typename L::Unpacked::Places unpacked_places{places.has_minimum()};
  const Bytes table = biased_levels(run.matrix.format);
  const ManyTokens<typename L::Unpacked> many_tokens(run.matrix.format);
  for_each_tile(
      run, 1,
      [&](const TileWeights& packed, Upcoming& upcoming) {
        return unpack_tile<L>(packed, places, table, group_count(run.matrix), buffer, many_tokens,
                              upcoming.prefetcher);
      },
      [&](int tokens, const TileWeights& weights, const InputGroup* inputs, int64_t groups,
          const TileOutput& output, Upcoming& upcoming) {
        many_tokens.multiply(tokens, weights, unpacked_places, inputs, groups, output, upcoming);
      });
}

}  // namespace

void LOWBIT_ISA::multiply_unpacked(const TileRun& run, uint8_t* buffer) {
  with_layout(run.matrix.format,
              [&](auto layout) { unpack_and_multiply<decltype(layout)>(run, buffer); });
}

LOWBIT_END_TARGET
