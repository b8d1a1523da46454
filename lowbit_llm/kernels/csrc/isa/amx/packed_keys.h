// Attention over packed pages on the matrix unit.
//
// Its sums are dear to scale and cheap to lengthen. So a row's softmax weights share one step for a
// whole segment, and have 16 bits to make up for that. Their high and low bytes are multiplied
// apart. Every count of rows takes this path, which gives them the same bits.

constexpr int kSegmentPages = kSegmentKeys / kPageTokens;
constexpr int kSegmentVectors = kSegmentKeys / kLanes;
constexpr int kMostHeadGroups = kMaxHeadSize / kGroupSize;

struct PackedWorkspace {
  using Tile = Bytes[kQuads];  // the signed levels of 16 rows by 64 inputs

  // One spare tile of tokens, since whole ones are read.
  alignas(64) InputGroup rounded_queries[kBlockRows * kMostHeadGroups + kTileTokens];
  Tile keys[kMostHeadGroups][kSegmentVectors];
  Tile values[kMaxHeadSize / kPanelRows][kSegmentPages];
  Floats key_scales[kMostHeadGroups][kSegmentVectors], value_scales[kSegmentVectors];
  Ints score_sums[kMostHeadGroups][kSegmentVectors][kUnitRows];
  Bytes high_weights[kSegmentPages][kUnitRows], low_weights[kSegmentPages][kUnitRows];
  Ints value_sums[2][2][kUnitRows];  // [panel][high, low][row]
};

// Fetches the segment that is read next, from both halves of all its pages at once. After a head's
// last segment comes the first of the next head, which lies beside its own.
class SegmentFetcher {
 public:
  SegmentFetcher(const PackedHead& head, KeyRange all_keys, int64_t segment)
      : half_(divide_up(head.bytes(), 2)) {
    const bool is_last = (segment + 1) * kSegmentKeys >= all_keys.end;
    const KeyRange keys = all_keys.within(
        (is_last ? all_keys.begin / kSegmentKeys : segment + 1) * kSegmentKeys, kSegmentKeys);
    for (int i = 0; i < kSegmentPages; ++i) {
      const int64_t key = std::min(keys.begin + i * kPageTokens, keys.end - 1);
      pages_[i] =
          reinterpret_cast<uintptr_t>(head.keys(key / kPageTokens)) + is_last * head.bytes();
    }
  }

  // Each step is eight lines.
  LOWBIT_INLINE void advance(int steps) {
    for (; steps > 0 && at_ < half_; --steps, at_ += kLineBytes) {
      LOWBIT_UNROLL
      for (int i = 0; i < 2 * kSegmentPages; ++i)
        prefetch(nullptr, pages_[i / 2] + i % 2 * half_ + at_);
    }
  }

 private:
  uintptr_t pages_[kSegmentPages];
  int64_t half_, at_ = 0;
};

// 2^x within 1e-4, relatively, for x from -60 to 0. Lower ones count as -60.
LOWBIT_INLINE Floats power_of_two(Floats x) {
  x = greater(splat(-60.f), x);
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Floats series = splat(0.0770683f);
  for (const float term : {0.2276436f, 0.6951171f, 1.f})
    series = multiply_add(series, fraction, splat(term));
  return _mm512_scalef_ps(series, x);
}

// One segment of a head. Ranges of keys and pages count from its start.
class TiledSegment {
 public:
  TiledSegment(const QueryBlock& block, int64_t segment, PackedWorkspace& workspace)
      : block_(block),
        workspace_(workspace),
        head_(block.call.attention, block.sequence, block.kv_head),
        start_(segment * kSegmentKeys),
        groups_(block.call.attention.head_size / kGroupSize),
        value_panels_(block.call.attention.value_size / kPanelRows),
        held_(own(block.visible_to_any())),
        pages_{held_.begin / kPageTokens, divide_up(held_.end, kPageTokens)},
        next_(head_, block.visible_to_any(), segment) {}

  void attend(const RoundedInput& queries, Partial* partials) {
    if (block_.call.attention.packed_bits == 8) unpack<Layout<8, false, 1>>();
    if (block_.call.attention.packed_bits == 4) unpack<Layout<4, true, 1>>();
    // Tiles 0 to 3 hold sums, 4 and 5 queries or weights, 6 and 7 keys or values.
    const TileShape rows{queries.tile_tokens(0), kLineBytes}, levels{kQuads, kLineBytes};
    const TileRegisters registers{rows, rows, rows, rows, rows, rows, levels, levels};
    KeyRange scaled{0, 0};
    ValueFactors factors;
    for (int64_t first = 0; first < block_.rows; first += kUnitRows) {
      const int count = queries.tile_tokens(first);
      float steps[kUnitRows] = {};
      multiply_keys(queries, first);
      for (int row = 0; row < count; ++row) {
        const KeyRange visible = own(block_.visible(first + row));
        Partial& partial = partials[first + row];
        partial.total = 0;
        if (visible.empty()) continue;
        if (visible.begin != scaled.begin || visible.end != scaled.end)
          factors.choose(workspace_.value_scales, scaled = visible);
        weigh(queries, first, row, visible, factors, partial);
        steps[row] = factors.step;
        next_.advance(3);
      }
      multiply_values(steps, count, partials + first);
    }
  }

 private:
  static constexpr float kLog2OfE = 1.44269504f;

  static LOWBIT_INLINE Ints is_seen(int vector, KeyRange visible) {
    const Ints keys = lane_numbers() + vector * kLanes;
    return (keys >= static_cast<int32_t>(visible.begin)) &
           (keys < static_cast<int32_t>(visible.end));
  }

  // The values' scales in units of `step`, such that a weight of at most 1 times any fits 16 bits.
  // They are zero for keys that the row does not see, whose slots hold anything.
  struct ValueFactors {
    Floats of_keys[kSegmentVectors];
    float step;

    void choose(const Floats* scales, KeyRange visible) {
      for (int i = 0; i < kSegmentVectors; ++i)
        of_keys[i] = is_seen(i, visible) != 0 ? scales[i] : Floats{};
      step = largest_magnitude(reinterpret_cast<const float*>(of_keys), kSegmentKeys) / 32760;
      for (Floats& factor : of_keys) factor *= step > 1e-35f ? 1 / step : 0;
    }
  };

  KeyRange own(KeyRange keys) const {
    keys = keys.within(start_, kSegmentKeys);
    return {keys.begin - start_, keys.end - start_};
  }

  template <class L>
  void unpack() {
    const Bytes table = biased_levels(head_.key_matrix().format);
    const auto unpack_block = [&](const uint8_t* block, PackedWorkspace::Tile& to) {
      typename L::Reader reader;
      LOWBIT_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        to[quad] = reader.levels(block + kPackedScaleBytes, quad, 0, table) -
                   static_cast<uint8_t>(level_bias(L::kNarrow));
      }
      next_.advance(1);
    };
    constexpr int kPagePanels = kPageTokens / kPanelRows;
    for (int64_t page = 0; page < kSegmentPages; ++page) {
      const int64_t first = page * kPagePanels, stored = start_ / kPageTokens + page;
      if (page < pages_.begin || page >= pages_.end) {
        // These are masked, but stale denormals would be slow.
        for (int group = 0; group < groups_; ++group)
          std::fill_n(workspace_.key_scales[group] + first, kPagePanels, Floats{});
        continue;
      }
      const uint8_t* block = head_.keys(stored);
      for (int64_t panel = first; panel < first + kPagePanels; ++panel) {
        for (int group = 0; group < groups_; ++group, block += head_.block_bytes()) {
          workspace_.key_scales[group][panel] = load<Floats>(block);
          unpack_block(block, workspace_.keys[group][panel]);
        }
      }
      for (int panel = 0; panel < value_panels_; ++panel, block += head_.block_bytes())
        unpack_block(block, workspace_.values[panel][page]);
      std::memcpy(workspace_.value_scales + first, head_.value_scales(stored),
                  kPageTokens * sizeof(float));
    }
  }

  void multiply_keys(const RoundedInput& queries, int64_t first) {
    publish(&workspace_);
    for (int group = 0; group < groups_; ++group) {
      _tile_loadd(4, queries.at(first, group).values, queries.values_stride());
      for (int64_t page = pages_.begin; page < pages_.end; ++page) {
        const auto* keys = workspace_.keys[group] + 4 * page;
        auto* sums = workspace_.score_sums[group] + 4 * page;
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
        _tile_stream_loadd(6, keys[0], kLineBytes);
        _tile_dpbssd(0, 4, 6);
        _tile_stream_loadd(7, keys[1], kLineBytes);
        _tile_dpbssd(1, 4, 7);
        _tile_stream_loadd(6, keys[2], kLineBytes);
        _tile_dpbssd(2, 4, 6);
        _tile_stream_loadd(7, keys[3], kLineBytes);
        _tile_dpbssd(3, 4, 7);
        next_.advance(2);
        _tile_stored(0, sums[0], kLineBytes);
        _tile_stored(1, sums[1], kLineBytes);
        _tile_stored(2, sums[2], kLineBytes);
        _tile_stored(3, sums[3], kLineBytes);
      }
    }
    publish(&workspace_);
  }

  // From a row's sums to its rounded weights. Its scores stay in registers, as powers of two.
  LOWBIT_INLINE void weigh(const RoundedInput& queries, int64_t first, int row, KeyRange visible,
                           const ValueFactors& factors, Partial& partial) {
    Floats scores[kSegmentVectors];
    const auto for_each_vector = [](auto&& body) LOWBIT_STEP { unrolled<kSegmentVectors>(body); };
    for_each_vector([&](auto i) LOWBIT_STEP { scores[i] = Floats{}; });
    for (int group = 0; group < groups_; ++group) {
      const float scale = queries.at(first + row, group).scales.scale * kLog2OfE;
      for_each_vector([&](auto i) LOWBIT_STEP {
        scores[i] = multiply_add(to_floats(workspace_.score_sums[group][i][row]),
                                 workspace_.key_scales[group][i] * scale, scores[i]);
      });
    }
    if (const float cap = block_.call.attention.soft_cap * kLog2OfE; cap != 0) {
      for_each_vector([&](auto i)
                          LOWBIT_STEP { scores[i] = hyperbolic_tangent(scores[i] / cap) * cap; });
    }
    if (visible.end - visible.begin < kSegmentKeys) {
      for_each_vector([&](auto i) LOWBIT_STEP {
        scores[i] = is_seen(i, visible) != 0 ? scores[i] : splat(-kInfinity);
      });
    }
    Floats maxima[4] = {scores[0], scores[1], scores[2], scores[3]}, totals[2] = {};
    for_each_vector([&](auto i) LOWBIT_STEP {
      if (i >= 4) maxima[i % 4] = greater(maxima[i % 4], scores[i]);
    });
    const float largest =
        largest_lane(greater(greater(maxima[0], maxima[1]), greater(maxima[2], maxima[3])));
    unrolled<kSegmentPages>([&](auto page) LOWBIT_STEP {
      Ints rounded[4];
      unrolled<4>([&](auto i) LOWBIT_STEP {
        const Floats weight = power_of_two(scores[4 * page + i] - largest);
        totals[i % 2] += weight;
        rounded[i] = (Ints)multiply_add(weight, factors.of_keys[4 * page + i], splat(kRounder));
      });
      split_bytes(rounded, workspace_.high_weights[page][row], workspace_.low_weights[page][row]);
    });
    partial.largest = largest / kLog2OfE;
    partial.total = fold<1>(totals)[0];
  }

  // The second and the first byte of every lane, in order.
  static LOWBIT_INLINE void split_bytes(const Ints (&four)[4], Bytes& high, Bytes& low) {
    // `both` gives the first bytes of two vectors, and then their second bytes.
    const Ints quads = lane_numbers();
    const Ints sources = (quads & 7) * 0x10101010 + (quads >> 3) * 0x01010101 + 0x0c080400;
    const auto both = [&](Ints first, Ints second) LOWBIT_STEP {
      return _mm512_permutex2var_epi8((__m512i)first, (__m512i)sources, (__m512i)second);
    };
    const __m512i front = both(four[0], four[1]), back = both(four[2], four[3]);
    low = (Bytes)_mm512_shuffle_i32x4(front, back, 0x44);
    high = (Bytes)_mm512_shuffle_i32x4(front, back, 0xee);
  }

  void multiply_values(const float* steps, int count, Partial* partials) {
    auto& sums = workspace_.value_sums;
    for (int panel = 0; panel < value_panels_; panel += 2) {
      publish(&workspace_);
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      for (int64_t page = pages_.begin; page < pages_.end; ++page) {
        _tile_loadd(4, workspace_.high_weights[page], kLineBytes);
        _tile_stream_loadd(6, workspace_.values[panel][page], kLineBytes);
        _tile_dpbssd(0, 4, 6);
        _tile_loadd(5, workspace_.low_weights[page], kLineBytes);
        _tile_dpbusd(1, 5, 6);
        _tile_stream_loadd(7, workspace_.values[panel + 1][page], kLineBytes);
        _tile_dpbssd(2, 4, 7);
        _tile_dpbusd(3, 5, 7);
        next_.advance(2);
      }
      _tile_stored(0, sums[0][0], kLineBytes);
      _tile_stored(1, sums[0][1], kLineBytes);
      _tile_stored(2, sums[1][0], kLineBytes);
      _tile_stored(3, sums[1][1], kLineBytes);
      publish(&workspace_);
      for (int row = 0; row < count; ++row) {
        for (int i = 0; i < 2; ++i) {
          // At most 2^15 times 2^7 for each of 2^8 keys, except in rows that are not used.
          const Words sum = ((Words)sums[i][0][row] << 8) + (Words)sums[i][1][row];
          store(partials[row].weighted + (panel + i) * kLanes, to_floats((Ints)sum) * steps[row]);
        }
      }
    }
  }

  const QueryBlock& block_;
  PackedWorkspace& workspace_;
  const PackedHead head_;
  const int64_t start_;
  const int groups_, value_panels_;
  const KeyRange held_;
  const Range pages_;
  SegmentFetcher next_;
};

inline void attend_packed(const QueryBlock& block, int64_t segment, const RoundedInput& queries,
                          AttentionWorkspace&, PackedWorkspace& packed, Partial* partials) {
  TiledSegment(block, segment, packed).attend(queries, partials);
}
