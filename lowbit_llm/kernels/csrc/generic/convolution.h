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
  int64_t heads = 0;
  for (int i = 0; i < conv.sources_count; ++i) heads += sources[i].count;
  worker.share(batch.count * heads, [&](int64_t item) {
    const int64_t first = batch.first_token(item / heads);
    const Sequence& sequence = batch.sequences[item / heads];
    const Heads* source = sources;
    int64_t head = item % heads, channel = 0;
    for (; head >= source->count; head -= source->count, ++source)
      channel += source->count * source->size;
    channel += head * source->size;
    for (int at = 0; sequence.tokens && at < source->size; at += kLanes) {
      convolve_channels(conv, sequence, channel + at, std::min(kLanes, source->size - at),
                        source->at(first, head) + at, source->token_stride,
                        output.row(first) + channel + at, output.token_stride);
    }
  });
}
