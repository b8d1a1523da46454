// A causal convolution of each channel by itself.

// Up to kLanes channels, from `channel`.
inline void convolve_channels(const Conv& conv, const Sequence& sequence, int64_t channel,
                              int lanes, const float* input, int64_t input_stride, float* output,
                              int64_t output_stride) {
  const Recurrence& recurrence = sequence.recurrence;
  const int64_t channels = conv.destination.size, reach = (conv.taps - 1) * conv.dilation;
  const int64_t state_at = conv.store.state_at + channel, log_at = conv.store.log_at + channel;
  const int64_t firm = sequence.tokens - recurrence.tentative;
  Floats by_tap[kMaxTaps];
  for (int tap = 0; tap < conv.taps; ++tap) {
    float weights[kLanes] = {};
    for (int lane = 0; lane < lanes; ++lane)
      weights[lane] = conv.weight[(channel + lane) * conv.taps + tap];
    by_tap[tap] = load<Floats>(weights);
  }
  const Floats bias = conv.bias ? load_first(conv.bias + channel, lanes) : Floats{};
  // Negative tokens lie in the log and, before that, in the state.
  const auto input_of = [&](int64_t token) {
    const int64_t entry = token + recurrence.logged;
    return load_first(token >= 0   ? input + token * input_stride
                      : entry >= 0 ? recurrence.log + entry * recurrence.log_width + log_at
                                   : recurrence.state + state_at + (entry + reach) * channels,
                      lanes);
  };
  for (int64_t token = 0; token < sequence.tokens; ++token) {
    Floats sum = bias;
    for (int tap = 0; tap < conv.taps; ++tap)
      sum = multiply_add(by_tap[tap], input_of(token - reach + tap * conv.dilation), sum);
    store_first(output + token * output_stride,
                conv.activation == Activation::kSilu ? sum * sigmoid(sum) : sum, lanes);
  }
  // Oldest first, so that a state that is updated in place is read before it is overwritten.
  for (int64_t row = 0; row < reach; ++row)
    store_first(recurrence.new_state + state_at + row * channels, input_of(firm - reach + row),
                lanes);
  for (int64_t entry = 0; entry < recurrence.tentative; ++entry)
    store_first(recurrence.new_log + entry * recurrence.log_width + log_at, input_of(firm + entry),
                lanes);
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
      const int lanes = std::min({kLanes, source->size - at, end - channel});
      convolve_channels(conv, sequence, channel, lanes, source->at(first, head) + at,
                        source->token_stride, output.row(first) + channel, output.token_stride);
      channel += lanes;
    }
  });
}
