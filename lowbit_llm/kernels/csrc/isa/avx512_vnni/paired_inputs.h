// Two products for one multiply, by Winograd's identity (1968). For levels w and inputs x,
//
//   w0 x0 + w1 x1 = (x0 + w1 + 128) (x1 + w0) - (x0 + 128) x1 - (w1 + 128) w0
//
// where the second term belongs to the token and the third to the row, so that each is computed
// once. The sums are the same integers as ever. It trades a multiply for two byte additions, which
// pays on CPUs with vector pipes that add but cannot multiply, as Zen 4 and 5 have. Leaving a
// quarter of the quads unpaired loads both kinds of pipe evenly.

// A format that can pair has at most two parts, which leaves the rest of `dot_start` free.
constexpr int kPairedStartsAt = kMostParts / 2;

inline bool can_pair(const Format& format) { return format.headroom > 1; }

LOWBIT_INLINE void prepare_for_many_tokens(const Format& format, InputPlace rounded) {
  if (!can_pair(format)) return;
  const Ints quads = load<Ints>(rounded.values), paired = is_paired(lane_numbers());
  const Ints firsts = (lane_numbers() & 1) == 0 ? (Ints)((Bytes)quads + 128) : Ints{};
  const Ints biases = (Ints)(Bytes{} + kNarrowBound);
  const Ints terms = add_quad_products(Ints{}, (Bytes)(paired ? firsts : biases),
                                       paired ? swap_lanes<1>(quads) : quads);
  Ints runs = terms + swap_lanes<4>(terms);
  runs += swap_lanes<2>(runs);
  runs += swap_lanes<1>(runs);
  int32_t* starts = rounded.scales.dot_start + kPairedStartsAt;
  starts[0] = -runs[0] - (format.parts == 1 ? runs[kRunQuads] : 0);
  starts[1] = -runs[kRunQuads];
}
