// Pages for attention in integers. Their keys are a packed matrix that multiplies the queries, and
// their values are one that multiplies the weights of the softmax. Both are rotated, so that an
// outlier spreads over its group.

constexpr int kPackedScaleBytes = kPanelRows * sizeof(float);
static_assert(kPageTokens == kGroupSize, "a page's tokens are one group of the values' matrix");

struct UnitScales {
  float values[kMaxHeadSize];
  constexpr UnitScales() : values() {
    for (float& value : values) value = 1;
  }
};
constexpr UnitScales kUnitScales;

// One KV head of one layer, in one sequence's pages. ops.h describes them.
class PackedHead {
 public:
  PackedHead(const Attention& attention, const Sequence& sequence, int64_t kv_head)
      : pages_(sequence.pages[attention.pool]),
        bits_(attention.packed_bits),
        key_size_(attention.head_size),
        value_size_(attention.value_size),
        block_bytes_(kPackedScaleBytes + kPanelRows * kGroupSize * bits_ / 8),
        values_at_(key_size_ / kPanelRows * block_bytes_),
        scales_at_(values_at_ + value_size_ / kPanelRows * block_bytes_),
        offset_((int64_t{attention.cache_layer} * attention.kv_heads + kv_head) * bytes()) {}

  int64_t block_bytes() const { return block_bytes_; }
  // In each page.
  int64_t bytes() const { return scales_at_ + kPageTokens * sizeof(float); }
  uint8_t* keys(int64_t page) const { return pages_[page] + offset_; }
  uint8_t* values(int64_t page) const { return keys(page) + values_at_; }
  float* value_scales(int64_t page) const {
    return reinterpret_cast<float*>(keys(page) + scales_at_);
  }
  // Both are still to be given their panels.
  Matrix key_matrix() const { return matrix(kPageTokens, key_size_, true); }
  Matrix value_matrix() const { return matrix(value_size_, kPageTokens, false); }

  // Returns the largest step of the key's groups.
  float append(int64_t position, const float* key, const float* value) const {
    const int64_t page = position / kPageTokens, slot = position % kPageTokens;
    float rotated[kMaxHeadSize], largest_step = 0;
    int32_t codes[kMaxHeadSize];
    rotate(key, key_size_, rotated);
    for (int first = 0; first < key_size_; first += kGroupSize) {
      uint8_t* block =
          keys(page) + (slot / kPanelRows * key_size_ + first) / kGroupSize * block_bytes_;
      const float step = round_to_codes(rotated + first, kGroupSize, codes);
      store(block + slot % kPanelRows * sizeof(float), step);
      for (int i = 0; i < kGroupSize; ++i) put_code(block, slot % kPanelRows, i, codes[i]);
      largest_step = std::max(largest_step, std::abs(step));
    }
    rotate(value, value_size_, rotated);
    value_scales(page)[slot] = round_to_codes(rotated, value_size_, codes);
    for (int first = 0; first < value_size_; first += kPanelRows) {
      uint8_t* block = values(page) + first / kPanelRows * block_bytes_;
      std::memcpy(block, kUnitScales.values, kPackedScaleBytes);
      for (int row = 0; row < kPanelRows; ++row) put_code(block, row, slot, codes[first + row]);
    }
    return largest_step;
  }

  // The rotation is its own inverse.
  static void rotate(const float* from, int size, float* to) {
    for (int first = 0; first < size; first += kGroupSize) {
      Floats group[kGroupVectors];
      load_group(from + first, kGroupSize, group);
      rotate_group(group);
      std::memcpy(to + first, group, sizeof group);
    }
  }

 private:
  Matrix matrix(int rows, int columns, bool rotates_inputs) const {
    const Format format{bits_,
                        1,
                        ScaleType::kFloat,
                        Minimum::kNone,
                        rotates_inputs,
                        1 << (bits_ - 1),
                        1,
                        {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}};
    return {format, rows, columns, kUnitScales.values, nullptr, nullptr, nullptr, {}, false};
  }

  // The value of largest magnitude becomes the lowest level. Returns the step, or NaN.
  float round_to_codes(const float* values, int size, int32_t* codes) const {
    Floats lowest = {}, highest = {}, poison = {};
    for (int i = 0; i < size; i += kLanes) {
      const Floats some = load<Floats>(values + i);
      lowest = lesser(lowest, some), highest = greater(highest, some), poison += some * 0.f;
    }
    const float below = largest_lane(-lowest), above = largest_lane(highest);
    const int bound = 1 << (bits_ - 1);
    const float step = (below >= above ? below : -above) / static_cast<float>(bound);
    const float inverse = std::abs(step) > 1e-35f ? 1 / step : 0;
    for (int i = 0; i < size; i += kLanes) {
      const Floats levels = clamp(load<Floats>(values + i) * inverse, -bound, bound - 1);
      store(codes + i, (round_to_ints(levels) + bound) & (2 * bound - 1));
    }
    return step + fold_lanes<1>(poison)[0];
  }

  LOWBIT_INLINE void put_code(uint8_t* block, unsigned row, unsigned column, int32_t code) const {
    uint8_t* const lines = block + kPackedScaleBytes + 4 * row + column % 4;
    if (bits_ == 8) return store(lines + column / 4 * kLineBytes, static_cast<uint8_t>(code));
    uint8_t& pair = lines[column / 8 * kLineBytes];
    pair = column / 4 % 2 ? (pair & 15) | code << 4 : (pair & 0xf0) | code;
  }

  uint8_t* const* pages_;
  int bits_, key_size_, value_size_;
  int64_t block_bytes_, values_at_, scales_at_, offset_;
};
