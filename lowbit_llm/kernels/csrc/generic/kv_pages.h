// Where keys and values lie in the pages of the cache, and how they are rounded on the way in.

// One KV head of one layer, in one sequence's pages. Element is uint16_t (float16) or int8_t.
template <class Element>
class HeadPages {
 public:
  static constexpr bool kScaled = std::is_same_v<Element, int8_t>;

  HeadPages(const Attention& attention, const Sequence& sequence, int64_t kv_head)
      : pages_(sequence.pages), elements_(int64_t{kPageTokens} * attention.head_size) {
    const int64_t head_bytes =
        2 * (elements_ * sizeof(Element) + (kScaled ? kPageTokens * sizeof(float) : 0));
    offset_ = (int64_t{attention.cache_layer} * attention.kv_heads + kv_head) * head_bytes;
  }

  Element* keys(int64_t page) const { return reinterpret_cast<Element*>(pages_[page] + offset_); }
  Element* values(int64_t page) const { return keys(page) + elements_; }
  float* key_scales(int64_t page) const {
    return reinterpret_cast<float*>(values(page) + elements_);
  }
  float* value_scales(int64_t page) const { return key_scales(page) + kPageTokens; }

 private:
  uint8_t* const* pages_;
  int64_t elements_, offset_;
};

template <class Visit>
LOWBIT_INLINE void with_cache_element(const Attention& attention, Visit&& visit) {
  return attention.int8_cache ? visit(int8_t{}) : visit(uint16_t{});
}

LOWBIT_INLINE Floats load_cached(const uint16_t* from) { return load_halves(from); }
LOWBIT_INLINE Floats load_cached(const int8_t* from) { return load_int8s(from); }

// Each returns the scale by which the stored values must be multiplied.
inline float round_for_cache(const float* head, int size, uint16_t* stored) {
  for (int i = 0; i < size; i += kLanes) {
    store_halves(stored + i, clamp(load<Floats>(head + i), -65504.f, 65504.f));
  }
  return 1;
}

inline float round_for_cache(const float* head, int size, int8_t* stored) {
  Floats largest = {};
  for (int i = 0; i < size; i += kLanes)
    largest = greater(largest, magnitude(load<Floats>(head + i)));
  const float scale = largest_lane(largest) / 127, inverse = scale > 1e-35f ? 1 / scale : 0;
  for (int i = 0; i < size; i += kLanes) {
    const Ints rounded = round_to_ints(load<Floats>(head + i) * inverse);
    for (int lane = 0; lane < kLanes; ++lane) stored[i + lane] = static_cast<int8_t>(rounded[lane]);
  }
  return scale;
}

inline void append_head(const Attention& attention, const Sequence& sequence, int64_t kv_head,
                        int64_t position, const float* key, const float* value) {
  with_cache_element(attention, [&](auto element) {
    using Element = decltype(element);
    const HeadPages<Element> head(attention, sequence, kv_head);
    const int64_t page = position / kPageTokens, slot = position % kPageTokens;
    const int size = attention.head_size;
    Element stored_key[kMaxHeadSize];
    const float key_scale = round_for_cache(key, size, stored_key);
    Element* keys = head.keys(page) + slot;
    for (int i = 0; i < size; ++i) keys[i * kPageTokens] = stored_key[i];
    const float value_scale = round_for_cache(value, size, head.values(page) + slot * size);
    if (head.kScaled) {
      head.key_scales(page)[slot] = key_scale;
      head.value_scales(page)[slot] = value_scale;
    }
  });
}

// Calls body(sequence, kv_head, position in the sequence, token of the batch) for each new token.
template <class Body>
void for_each_new_head(Worker& worker, const Attention& attention, const Sequence* sequences,
                       int64_t sequence_count, Body&& body) {
  // Tokens of one head share cache lines, so a worker takes a page of them at a time.
  int64_t most_pages = 0;
  for (int64_t i = 0; i < sequence_count; ++i) {
    most_pages = std::max(
        most_pages, divide_up(sequences[i].past % kPageTokens + sequences[i].tokens, kPageTokens));
  }
  worker.share(sequence_count * most_pages * attention.kv_heads, [&](int64_t item) {
    const int64_t kv_head = item % attention.kv_heads, run = item / attention.kv_heads;
    const Sequence& sequence = sequences[run / most_pages];
    int64_t first_token = 0;
    for (const Sequence* earlier = sequences; earlier != &sequence; ++earlier)
      first_token += earlier->tokens;
    const int64_t page_start = (sequence.past / kPageTokens + run % most_pages) * kPageTokens;
    const int64_t end = std::min(page_start + kPageTokens, sequence.past + sequence.tokens);
    for (int64_t position = std::max(page_start, sequence.past); position < end; ++position) {
      body(sequence, kv_head, position, first_token + position - sequence.past);
    }
  });
}

inline void append(int threads, const Attention& attention, const Sequence* sequences,
                   int64_t sequence_count, const float* keys, const float* values) {
  run_team(threads, [&](Worker& worker) {
    for_each_new_head(
        worker, attention, sequences, sequence_count,
        [&](const Sequence& sequence, int64_t kv_head, int64_t position, int64_t token) {
          const int64_t at = (token * attention.kv_heads + kv_head) * attention.head_size;
          append_head(attention, sequence, kv_head, position, keys + at, values + at);
        });
  });
}
