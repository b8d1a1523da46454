// Multiplies for a few tokens, which unpack the weights in registers. Compiled twice, with
// LOWBIT_WHOLE_GROUPS 1 and 0, so that two cores can share the work.
#define LOWBIT_TILE_UNIT
#include "unit.h"

namespace {

template <class L>
void multiply_packed(const TileRun& run) {
  const Geometry places(run.matrix.format);
  const Bytes table = biased_levels(run.matrix.format);
  for_each_tile(
      run, 0, [](const TileWeights& packed, Upcoming&) { return packed; },
      [&](int tokens, const TileWeights& weights, const InputGroup* inputs, int64_t groups,
          const TileOutput& output, Upcoming& upcoming) {
        multiply_tile_of<L, std::min(kDirectTokens, kTileTokens)>(tokens, weights, places, table,
                                                                  inputs, groups, output, upcoming);
      });
}

}  // namespace

#if LOWBIT_WHOLE_GROUPS
void LOWBIT_ISA::multiply_packed_whole(const TileRun& run) {
  with_undivided_layout(run.matrix.format,
                        [&](auto layout) { multiply_packed<decltype(layout)>(run); });
}
#else
void LOWBIT_ISA::multiply_packed_parts(const TileRun& run) {
  with_divided_layout(run.matrix.format,
                      [&](auto layout) { multiply_packed<decltype(layout)>(run); });
}
#endif

LOWBIT_END_TARGET
