// Where scales and codes lie in a panel of 16 rows. Each block has scales [part][row], minimums
// likewise if the format has them, and then its codes. docs/formats.md is the specification.

inline int64_t group_count(const Matrix& matrix) { return divide_up(matrix.columns, kGroupSize); }

// The part of a format that changes no inner loop, and so is read at run time.
class Geometry {
 public:
  explicit Geometry(const Format& format)
      : scale_type_(format.scale_type),
        minimum_(format.minimum),
        entry_bytes_(scale_type_ == ScaleType::kFloat  ? 4
                     : scale_type_ == ScaleType::kHalf ? 2
                                                       : 1),
        minimums_at_(format.parts * kPanelRows * entry_bytes_),
        codes_at_(minimums_at_ * (has_minimum() ? 2 : 1)),
        block_bytes_(codes_at_ + kPanelRows * kGroupSize * format.bits / 8),
        factor_bytes_(scale_type_ == ScaleType::kByte ? kPanelRows * (has_minimum() ? 4 : 2) : 0) {}

  LOWBIT_INLINE bool has_minimum() const { return minimum_ != Minimum::kNone; }
  LOWBIT_INLINE int64_t panel_bytes(int64_t groups) const {
    return groups * block_bytes_ + divide_up(groups, kGroupsPerFactor) * factor_bytes_;
  }
  // From the start of a panel.
  LOWBIT_INLINE int64_t block_at(int64_t group) const {
    return group * block_bytes_ +
           (static_cast<uint64_t>(group) / kGroupsPerFactor + 1) * factor_bytes_;
  }
  // From the start of a block.
  LOWBIT_INLINE int codes_at() const { return codes_at_; }
  LOWBIT_INLINE int minimums_at() const { return minimums_at_; }

  // `row` counts within the panel; a vector covers kLanes rows from there.
  LOWBIT_INLINE Floats scales(const uint8_t* block, int64_t group, int part, int row) const {
    return read(block, group, part, row, 0);
  }
  LOWBIT_INLINE Floats minimums(const uint8_t* block, int64_t group, int part, int row,
                                Floats scales) const {
    const Floats stored = read(block, group, part, row, 1);
    return minimum_ == Minimum::kInSteps ? stored * scales : stored;
  }

 private:
  LOWBIT_INLINE Floats read(const uint8_t* block, int64_t group, int part, int row,
                            int field) const {
    const uint8_t* entries = block + field * minimums_at_;
    const int entry = part * kPanelRows + row;
    if (scale_type_ == ScaleType::kHalf) return load_halves(entries + 2 * entry);
    if (scale_type_ == ScaleType::kFloat) return load<Floats>(entries + 4 * entry);
    const Floats bytes = load_int8s(reinterpret_cast<const int8_t*>(entries) + entry);
    if (scale_type_ == ScaleType::kExponent) {
      // In two steps, since the lowest powers are not normal numbers.
      const Ints exponent = round_to_ints(bytes), half = exponent >> 1;
      return (Floats)((half + 127) << 23) * (Floats)((exponent - half + 127) << 23);
    }
    const uint8_t* factors =
        block - (group & (kGroupsPerFactor - 1)) * block_bytes_ - factor_bytes_;
    return load_halves(factors + 2 * (field * kPanelRows + row)) * bytes;
  }

  ScaleType scale_type_;
  Minimum minimum_;
  int entry_bytes_, minimums_at_, codes_at_, block_bytes_, factor_bytes_;
};

// What prefill unpacks weights to, once for all its tokens: a byte per level, and float scales.
// An instruction set may keep a start for each row's sums beside them.
template <int Parts>
struct UnpackedGeometry {
  static constexpr int kMinimumsAt = Parts * kPanelRows * sizeof(float);
  static constexpr int kStartsAt = 2 * kMinimumsAt;
  static constexpr int kBlockBytes = 3 * kMinimumsAt + kPanelRows * kGroupSize;
  bool with_minimum;

  LOWBIT_INLINE bool has_minimum() const { return with_minimum; }
  static constexpr int64_t panel_bytes(int64_t groups) { return groups * kBlockBytes; }
  static constexpr int64_t block_at(int64_t group) { return group * kBlockBytes; }
  static constexpr int codes_at() { return 3 * kMinimumsAt; }
  static constexpr int scales_at(int part, int row) { return (part * kPanelRows + row) * 4; }
  static LOWBIT_INLINE Floats scales(const uint8_t* block, int64_t, int part, int row) {
    return load<Floats>(block + scales_at(part, row));
  }
  static LOWBIT_INLINE Floats minimums(const uint8_t* block, int64_t, int part, int row, Floats) {
    return load<Floats>(block + kMinimumsAt + scales_at(part, row));
  }
};

// The part of a format that the inner loops are compiled for.
template <int Bits, bool Narrow, int Parts, class GeometryType = Geometry>
struct Layout : Codes<Bits> {
  using Places = GeometryType;
  using Unpacked = Layout<8, Narrow, Parts, UnpackedGeometry<Parts>>;
  using Codes<Bits>::kLines;
  using Codes<Bits>::kQuadsPerStep;

  static constexpr int kBits = Bits, kParts = Parts, kQuadsPerPart = kQuads / Parts;
  static constexpr bool kNarrow = Narrow, kPacked = std::is_same_v<Places, Geometry>;
  static constexpr bool kMayHaveMinimum = Parts <= 2 || Bits == 2 || !kPacked;

  // From the start of a block's codes, to the step that holds `quad`.
  static constexpr int lines_at(int quad, int row) {
    return quad / kQuadsPerStep * kLines * kLineBytes + 4 * row;
  }

  // Gives the levels of a block's quads, which must be asked for in order.
  class Reader {
   public:
    LOWBIT_INLINE Bytes levels(const uint8_t* codes, int quad, int row, Bytes table) {
      LOWBIT_UNROLL
      for (int i = 0; i < kLines; ++i) {
        if (quad % kQuadsPerStep != 0) break;
        Ints line = load<Ints>(codes + lines_at(quad, row) + i * kLineBytes);
        // Or the compiler would load the line again for each use, across two cache lines.
        if (kQuadsPerStep > 1) pin(line);
        lines_[i] = (Bytes)line;
      }
      return Codes<Bits>::unpack(lines_, quad % kQuadsPerStep, table);
    }

   private:
    Bytes lines_[kLines];
  };
};

// Calls visit(Layout{}) with the layout of a format that has one scale per group.
template <class Visit>
LOWBIT_INLINE void with_undivided_layout(const Format& format, Visit&& visit) {
  if (format.bits == 2) return visit(Layout<2, true, 1>{});
  if (format.bits == 3) return visit(Layout<3, true, 1>{});
  if (format.bits == 5) return visit(Layout<5, true, 1>{});
  if (format.bits == 6) return visit(Layout<6, true, 1>{});
  if (format.bits == 8) return visit(Layout<8, false, 1>{});
  return is_narrow(format) ? visit(Layout<4, true, 1>{}) : visit(Layout<4, false, 1>{});
}

// The same for a format that has several.
template <class Visit>
LOWBIT_INLINE void with_divided_layout(const Format& format, Visit&& visit) {
  if (format.parts == 4) {
    if (format.bits == 2) return visit(Layout<2, true, 4>{});
    if (format.bits == 3)
      return is_narrow(format) ? visit(Layout<3, true, 4>{}) : visit(Layout<3, false, 4>{});
    return format.bits == 6 ? visit(Layout<6, true, 4>{}) : visit(Layout<4, true, 4>{});
  }
  if (format.bits == 5) return visit(Layout<5, true, 2>{});
  if (format.bits == 8) return visit(Layout<8, false, 2>{});
  return is_narrow(format) ? visit(Layout<4, true, 2>{}) : visit(Layout<4, false, 2>{});
}

// The same for any format. formats/table.py lists the layouts too, and refuses others.
template <class Visit>
LOWBIT_INLINE void with_layout(const Format& format, Visit&& visit) {
  format.parts == 1 ? with_undivided_layout(format, visit) : with_divided_layout(format, visit);
}
