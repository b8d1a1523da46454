// The byte layouts of packed weights. A block holds 16 rows by 64 inputs: 16 float16 scales, 16
// float16 minimums if the format has them, and then the codes in lines of 64 bytes. A "quad" is
// four consecutive inputs; bytes 4r..4r+3 of a line belong to row r, so one 32-bit lane is one
// row's quad.

constexpr int kLineBytes = 4 * kPanelRows;
constexpr int kQuads = kGroupSize / 4;

// Levels within +-32 are "narrow": without VNNI their products can be summed in 16 bits.
constexpr int kNarrowBound = 32;

// Kernels see each level plus this, as an unsigned byte.
constexpr int level_bias(bool narrow) { return narrow ? kNarrowBound : 128; }

// Codes<Bits> turns kLines lines into kQuadsPerStep quads of biased levels, and codes into lines.
template <int Bits>
struct Codes;

// The low nibbles hold one quad and the high nibbles the next.
template <>
struct Codes<4> {
  static constexpr int kLines = 1, kQuadsPerStep = 2;
  static LOWBIT_INLINE void unpack(const uint8_t* lines, Bytes table, Bytes* quads) {
    const Bytes line = load<Bytes>(lines);
    quads[0] = look_up(table, line & 15);
    quads[1] = look_up(table, (Bytes)((HalfWords)line >> 4) & 15);
  }
  static LOWBIT_INLINE void pack(const Words* quads, uint8_t* lines) {
    store(lines, quads[0] | quads[1] << 4);
  }
};

// Three lines hold three quads in their low six bits; their top bits, lowest first, form a fourth.
template <>
struct Codes<6> {
  static constexpr int kLines = 3, kQuadsPerStep = 4;
  static LOWBIT_INLINE void unpack(const uint8_t* lines, Bytes, Bytes* quads) {
    quads[3] = Bytes{};
    LOWBIT_UNROLL
    for (int i = 0; i < 3; ++i) {
      const Bytes line = load<Bytes>(lines + i * kLineBytes);
      quads[i] = line & 63;
      quads[3] |= (Bytes)((HalfWords)(line ^ quads[i]) >> (6 - 2 * i));
    }
  }
  static LOWBIT_INLINE void pack(const Words* quads, uint8_t* lines) {
    for (int i = 0; i < 3; ++i) {
      store(lines + i * kLineBytes, quads[i] | ((quads[3] << (6 - 2 * i)) & 0xc0c0c0c0));
    }
  }
};

template <>
struct Codes<8> {
  static constexpr int kLines = 1, kQuadsPerStep = 1;
  static LOWBIT_INLINE void unpack(const uint8_t* lines, Bytes, Bytes* quads) {
    quads[0] = load<Bytes>(lines);
  }
  static LOWBIT_INLINE void pack(const Words* quads, uint8_t* lines) { store(lines, quads[0]); }
};

template <int Bits, bool Narrow, bool HasMinimum, class ScaleType = uint16_t>
struct Layout : Codes<Bits> {
  using Scale = ScaleType;
  // What prefill unpacks this layout to, once for all its tokens.
  using Unpacked = Layout<8, Narrow, HasMinimum, float>;

  static constexpr int kBits = Bits;
  static constexpr bool kNarrow = Narrow, kHasMinimum = HasMinimum;
  static constexpr int kMinimumsAt = kPanelRows * sizeof(Scale);
  static constexpr int kCodesAt = kMinimumsAt * (HasMinimum ? 2 : 1);
  static constexpr int kBlockBytes = kCodesAt + kPanelRows * kGroupSize * Bits / 8;
  static constexpr int kSteps = kQuads / Codes<Bits>::kQuadsPerStep;

  // `row` counts within the panel; vectors cover kLanes rows from there.
  static constexpr int scales_at(int row) { return row * sizeof(Scale); }
  static constexpr int lines_at(int step, int row) {
    return kCodesAt + step * Codes<Bits>::kLines * kLineBytes + 4 * row;
  }
  static LOWBIT_INLINE Floats load_scales(const uint8_t* from) {
    if constexpr (std::is_same_v<Scale, float>) {
      return load<Floats>(from);
    } else {
      return load_halves(from);
    }
  }
};

constexpr int kLargestBlockBytes = Layout<8, true, true, float>::kBlockBytes;

inline bool is_narrow(const Format& format) { return format.level_bound <= kNarrowBound; }
inline int64_t group_count(const Matrix& matrix) { return divide_up(matrix.columns, kGroupSize); }

// Calls visit(Layout{}) with the layout of `format`.
template <class Visit>
LOWBIT_INLINE void with_layout(const Format& format, Visit&& visit) {
  if (format.bits == 8) return visit(Layout<8, false, false>{});
  if (format.bits == 6) return visit(Layout<6, true, false>{});
  if (format.has_minimum) return visit(Layout<4, true, true>{});
  if (is_narrow(format)) return visit(Layout<4, true, false>{});
  return visit(Layout<4, false, false>{});
}

// For look_up: the 16 bytes repeated across a vector.
LOWBIT_INLINE Bytes repeat_table(const uint8_t* entries) {
  uint8_t repeated[sizeof(Bytes)];
  for (size_t at = 0; at < sizeof repeated; at += 16) std::memcpy(repeated + at, entries, 16);
  return load<Bytes>(repeated);
}

LOWBIT_INLINE Bytes biased_levels(const Format& format) {
  return repeat_table(reinterpret_cast<const uint8_t*>(format.levels)) +
         static_cast<uint8_t>(level_bias(is_narrow(format)));
}
