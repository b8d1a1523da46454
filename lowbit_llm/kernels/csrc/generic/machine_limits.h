// Loops that do nothing but read memory or multiply, to show how far the kernels are from either.

inline void read_memory(int threads, const uint8_t* data, int64_t bytes) {
  constexpr int64_t kPieceBytes = 1 << 18, kAhead = 4096;
  const int64_t stream_bytes = kPieceBytes / (kTunedForAmd ? 1 : Prefetcher::kPages);
  run_team(threads, [&](Worker& worker) {
    worker.share(bytes / kPieceBytes, [&](int64_t piece) {
      Ints seen = {};
      for (int64_t step = 0; step < stream_bytes; step += 64) {
        for (int64_t stream = 0; stream < kPieceBytes; stream += stream_bytes) {
          const uint8_t* line = data + piece * kPieceBytes + stream + step;
          prefetch(line, kAhead);
          for (size_t part = 0; part < 64; part += sizeof(Ints)) seen ^= load<Ints>(line + part);
        }
      }
      [[maybe_unused]] volatile int32_t kept = fold_lanes<1>((Words)seen)[0];
    });
  });
}

inline int64_t multiply_peak(int threads, int64_t steps) {
  constexpr int kChains = 12;
  run_team(threads, [&](Worker& worker) {
    worker.share(threads, [&](int64_t) {
      Ints sums[kChains] = {}, quad = {};
      for (int64_t step = 0; step < steps; ++step) {
        LOWBIT_UNROLL
        for (int chain = 0; chain < kChains; ++chain) {
          pin(quad);
          sums[chain] = Dot<true>::add(sums[chain], (Bytes)lane_numbers(), quad);
          pin(sums[chain]);
        }
      }
      LOWBIT_UNROLL
      for (int chain = 0; chain < kChains; ++chain) quad ^= sums[chain];
      [[maybe_unused]] volatile int32_t kept = quad[0];
    });
  });
  return threads * steps * kChains * static_cast<int64_t>(sizeof(Bytes));
}
