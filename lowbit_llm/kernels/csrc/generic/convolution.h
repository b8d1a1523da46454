// A causal convolution of each channel by itself.

// A token's inputs lie far from the next one's, so each visit takes several cache lines of them.
constexpr int kConvChannels = 128;

// Up to kConvChannels channels, from `channel`.
inline void convolve_channels(const Conv& conv, const Sequence& sequence, int64_t channel,
                              int count, const float* input, int64_t input_stride, float* output,
                              int64_t output_stride) {
  const Recurrence& recurrence = sequence.recurrence;
  const int taps = conv.taps;
  const int64_t channels = conv.destination.size, reach = (taps - 1) * conv.dilation;
  const int64_t state_at = conv.store.state_at + channel, log_at = conv.store.log_at + channel;
  const int64_t firm = sequence.tokens - recurrence.tentative;
  const bool has_silu = conv.activation == Activation::kSilu;
  const float *weights = conv.weight + channel * taps, *bias = conv.bias;
  float by_tap[kMaxTaps][kConvChannels];
  for (int tap = 0; tap < taps; ++tap) {
    for (int i = 0; i < count; ++i) by_tap[tap][i] = weights[i * taps + tap];
  }
  // Negative tokens lie in the log and, before that, in the state.
  const auto input_of = [&](int64_t token) {
    const int64_t entry = token + recurrence.logged;
    return token >= 0   ? input + token * input_stride
           : entry >= 0 ? recurrence.log + entry * recurrence.log_width + log_at
                        : recurrence.state + state_at + (entry + reach) * channels;
  };
  for (int64_t token = 0; token < sequence.tokens; ++token) {
    const float* inputs[kMaxTaps];
    for (int tap = 0; tap < taps; ++tap)
      inputs[tap] = input_of(token - reach + tap * conv.dilation);
    for (int i = 0; i < count; i += kLanes) {
      prefetch(input + i, (token + 2) * input_stride * sizeof(float));
      Floats sum = bias ? load_first(bias + channel + i, count - i) : Floats{};
      for (int tap = 0; tap < taps; ++tap)
        sum = multiply_add(load_first(by_tap[tap] + i, count - i),
                           load_first(inputs[tap] + i, count - i), sum);
      store_first(output + token * output_stride + i, has_silu ? sum * sigmoid(sum) : sum,
                  count - i);
    }
  }
  // Oldest first, so that a state that is updated in place is read before it is overwritten.
  const auto keep = [&](float* to, int64_t token) {
    std::memmove(to, input_of(token), count * sizeof(float));
  };
  for (int64_t row = 0; row < reach; ++row)
    keep(recurrence.new_state + state_at + row * channels, firm - reach + row);
  for (int64_t entry = 0; entry < recurrence.tentative; ++entry)
    keep(recurrence.new_log + entry * recurrence.log_width + log_at, firm + entry);
}

// The sources' heads, one after the other, are the channels.
inline void convolve(Worker& worker, const Conv& conv, const Batch& batch, const Heads* sources,
                     const Heads& output) {
  constexpr int64_t kBlockChannels = 16, kItemsPerWorker = 4;
  const int64_t blocks = divide_up(output.size, kBlockChannels);
  const int64_t parts = std::min(blocks, divide_up(kItemsPerWorker * worker.count, batch.count));
  worker.share(batch.count * parts, [&](int64_t item) {
    const int64_t first = batch.first_token(item / parts);
    const Sequence& sequence = batch.sequences[item / parts];
    const Range own = part_of(blocks, item % parts, parts);
    const int end = std::min<int64_t>(output.size, own.end * kBlockChannels);
    const Heads* source = sources;
    for (int channel = own.begin * kBlockChannels, start = 0; sequence.tokens && channel < end;) {
      for (; channel - start >= source->count * source->size; ++source)
        start += source->count * source->size;
      const int head = (channel - start) / source->size, at = (channel - start) % source->size;
      const int count = std::min({kConvChannels, source->size - at, end - channel});
      convolve_channels(conv, sequence, channel, count, source->at(first, head) + at,
                        source->token_stride, output.row(first) + channel, output.token_stride);
      channel += count;
    }
  });
}
