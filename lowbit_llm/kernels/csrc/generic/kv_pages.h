// Where keys and values lie in the pages of the cache, and how they are rounded on the way in.

enum class Field { kKeys, kValues };

// One KV head of one layer, in one sequence's pages. Element is uint16_t (float16) or int8_t.
template <class Element>
class HeadPages {
 public:
  static constexpr bool kScaled = std::is_same_v<Element, int8_t>;

  HeadPages(const Attention& attention, const Sequence& sequence, int64_t kv_head)
      : pages_(sequence.pages[attention.pool]),
        key_size_(attention.head_size),
        value_size_(attention.value_size),
        offset_((int64_t{attention.cache_layer} * attention.kv_heads + kv_head) * bytes()) {}

  // In each page.
  int64_t bytes() const {
    return kPageTokens *
           ((key_size_ + value_size_) * sizeof(Element) + (kScaled ? 2 * sizeof(float) : 0));
  }
  Element* keys(int64_t page) const { return reinterpret_cast<Element*>(pages_[page] + offset_); }
  Element* values(int64_t page) const { return keys(page) + kPageTokens * key_size_; }
  float* key_scales(int64_t page) const {
    return reinterpret_cast<float*>(values(page) + kPageTokens * value_size_);
  }
  float* value_scales(int64_t page) const { return key_scales(page) + kPageTokens; }

  int size(Field field) const { return field == Field::kKeys ? key_size_ : value_size_; }
  // For values, and for keys that lie by token.
  Element* row(Field field, int64_t position) const {
    const int64_t page = position / kPageTokens;
    return (field == Field::kKeys ? keys(page) : values(page)) +
           position % kPageTokens * size(field);
  }
  float scale(Field field, int64_t position) const {
    const int64_t page = position / kPageTokens;
    if (!kScaled) return 1;
    // Named, because with UBSan GCC computes the index of (a ? b : c)[i % n] in one branch only.
    const float* scales = field == Field::kKeys ? key_scales(page) : value_scales(page);
    return scales[position % kPageTokens];
  }

 private:
  uint8_t* const* pages_;
  int key_size_, value_size_;
  int64_t offset_;
};

template <class Visit>
LOWBIT_INLINE void with_cache_element(const Attention& attention, Visit&& visit) {
  return attention.int8_cache ? visit(int8_t{}) : visit(uint16_t{});
}

// NaN if any value is not finite, so that an int8 cache passes that on through its scale.
inline float largest_magnitude(const float* head, int size) {
  Floats largest = {}, poison = {};
  for (int i = 0; i < size; i += kLanes) {
    largest = greater(largest, magnitude(load<Floats>(head + i)));
    poison += load<Floats>(head + i) * 0.f;
  }
  return largest_lane(largest) + fold_lanes<1>(poison)[0];
}

// Each returns the scale by which the stored values must be multiplied.
inline float round_for_cache(const float* head, int size, uint16_t* stored) {
  for (int i = 0; i < size; i += kLanes) {
    store_halves(stored + i, clamp(load<Floats>(head + i), -65504.f, 65504.f));
  }
  return 1;
}

inline float round_for_cache(const float* head, int size, int8_t* stored) {
  const float scale = largest_magnitude(head, size) / 127, inverse = scale > 1e-35f ? 1 / scale : 0;
  for (int i = 0; i < size; i += kLanes) {
    const Ints rounded = round_to_ints(load<Floats>(head + i) * inverse);
    for (int lane = 0; lane < kLanes; ++lane) stored[i + lane] = static_cast<int8_t>(rounded[lane]);
  }
  return scale;
}

// Below this, float16 keeps fewer than six bits of a head's largest value.
constexpr float kSmallestHalfHead = 0x1p-19f;

inline bool fits_float16(const float* head, int size) {
  const float largest = largest_magnitude(head, size);
  return largest <= 65504.f && (largest >= kSmallestHalfHead || largest == 0);
}

// Whether most values of a head are left with one int8 step or none. Of normally distributed ones,
// 2% are, and it takes an outlier of 60 standard deviations to get here, or 450 in a rotated head.
inline bool has_outliers(const float* head, int size, float step) {
  const float least = 1.5f * step;
  Ints crushed = {};
  for (int i = 0; i < size; i += kLanes) {
    const Floats values = magnitude(load<Floats>(head + i));
    crushed -= (values < least) & (values > 0);
  }
  return 2 * fold_lanes<1>(crushed)[0] > size;
}

// Returns the step that the key has, or would have, in 8 bits.
inline float append_head(const Attention& attention, const Sequence& sequence, int64_t kv_head,
                         int64_t position, const float* key, const float* value) {
  if (attention.packed_bits) {
    const float step = PackedHead(attention, sequence, kv_head).append(position, key, value);
    return step / static_cast<float>(1 << (8 - attention.packed_bits));
  }
  float key_scale = 1;
  with_cache_element(attention, [&](auto element) {
    using Element = decltype(element);
    const HeadPages<Element> head(attention, sequence, kv_head);
    const int64_t page = position / kPageTokens, slot = position % kPageTokens;
    const int size = attention.head_size;
    Element stored_key[kMaxHeadSize];
    key_scale = round_for_cache(key, size, stored_key);
    if (attention.keys_by_token) {
      std::copy_n(stored_key, size, head.row(Field::kKeys, position));
    } else {
      Element* keys = head.keys(page) + slot;
      for (int i = 0; i < size; ++i) keys[i * kPageTokens] = stored_key[i];
    }
    const float value_scale =
        round_for_cache(value, attention.value_size, head.row(Field::kValues, position));
    if (head.kScaled) {
      head.key_scales(page)[slot] = key_scale;
      head.value_scales(page)[slot] = value_scale;
    }
  });
  return key_scale;
}

struct KeyAndValue {
  const float *key, *value;
};

// Caches what prepare(kv_head, token of the batch, its row of the step) gives for each new token,
// and adds to `status` the flags for what the cache cannot hold well.
template <class Prepare>
void append_new_heads(Worker& worker, const Attention& attention, const Batch& batch,
                      std::atomic<int>& status, Prepare&& prepare) {
  // Healthy models give single tokens extreme keys. Outliers do harm when most tokens have them.
  constexpr int kTokensToJudge = 8;
  // Tokens of one head share cache lines, so a worker takes a page of them at a time.
  const Sequence* sequences = batch.sequences;
  int64_t most_pages = 0;
  for (int64_t i = 0; i < batch.count; ++i) {
    most_pages = std::max(
        most_pages, divide_up(sequences[i].past % kPageTokens + sequences[i].tokens, kPageTokens));
  }
  worker.share(batch.count * most_pages * attention.kv_heads, [&](int64_t item) {
    const int64_t kv_head = item % attention.kv_heads, run = item / attention.kv_heads;
    const Sequence& sequence = sequences[run / most_pages];
    const int64_t first_token = batch.first_token(run / most_pages);
    const int64_t page_start = (sequence.past / kPageTokens + run % most_pages) * kPageTokens;
    const int64_t begin = std::max(page_start, sequence.past);
    const int64_t end = std::min(page_start + kPageTokens, sequence.past + sequence.tokens);
    int with_outliers = 0;
    for (int64_t position = begin; position < end; ++position) {
      const int64_t index = position - sequence.past;
      const KeyAndValue head = prepare(kv_head, first_token + index, sequence.first_row + index);
      const float step = append_head(attention, sequence, kv_head, position, head.key, head.value);
      if (attention.int8_cache || attention.packed_bits) {
        with_outliers += has_outliers(head.key, attention.head_size, step);
      } else if (!fits_float16(head.key, attention.head_size) ||
                 !fits_float16(head.value, attention.value_size)) {
        status |= kOutsideFloat16;
      }
    }
    if (end - begin >= kTokensToJudge && 2 * with_outliers > end - begin) status |= kKeyOutliers;
  });
}

inline int append(int threads, const Attention& attention, const Sequence* sequences,
                  int64_t sequence_count, const float* keys, const float* values) {
  std::atomic<int> status{kOk};
  run_team(threads, [&](Worker& worker) {
    append_new_heads(worker, attention, Batch(sequences, sequence_count), status,
                     [&](int64_t kv_head, int64_t token, int64_t) {
                       const int64_t at = token * attention.kv_heads + kv_head;
                       return KeyAndValue{keys + at * attention.head_size,
                                          values + at * attention.value_size};
                     });
  });
  return status;
}
