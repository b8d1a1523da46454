// Fetching weights before the multiplies need them.

// The second-level cache can wait for many more lines at once than the first.
template <bool IntoFirstLevel = false>
LOWBIT_INLINE void prefetch(const void* base, int64_t offset) {
  // Computed as an integer: the address may lie past the end of the array.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0,
                     IntoFirstLevel ? 3 : 2);
}

// Fetches a range of memory into the second-level cache, at the pace of the loop that calls it.
// `in_windows`, it takes each window of eight pages a line of every page at a time.
class Prefetcher {
 public:
  static constexpr uint64_t kPageBytes = 4096, kPages = 8, kWindowBytes = kPages * kPageBytes;

  // One that fetches nothing.
  Prefetcher() = default;
  // Of `bytes` bytes from `start`, the first `due` should be on their way. Each call of `advance`
  // adds `pace` to that. Windows catch up from the first `done`, which already are.
  Prefetcher(const uint8_t* start, int64_t bytes, int64_t due, int64_t pace,
             bool in_windows = false, int64_t done = 0)
      : in_windows_(in_windows),
        begin_(reinterpret_cast<uintptr_t>(start)),
        last_(begin_ + bytes - 1),
        stop_((last_ | (kWindowBytes - 1)) + 1),
        done_((begin_ + done) & -(done == 0 ? kWindowBytes : kStepBytes)),
        due_(begin_ + due),
        pace_(pace) {}

  LOWBIT_INLINE void advance() {
    // The first condition spares the other instruction sets the code.
    if (kLanes < 16 || !in_windows_) return advance_in_order();
    const uint64_t until = std::min(due_ += pace_, stop_);
    uint64_t at = done_;
    for (; at < until; at += kStepBytes) fetch_across(at);
    done_ = at;
  }

  // The same count every time. Asking for a line twice is cheaper than a mispredicted branch.
  LOWBIT_INLINE void advance_in_order() {
    if (due_ >= last_) return;
    uint64_t at = due_;
    due_ += pace_;
    do prefetch(nullptr, at);
    while ((at += kLineBytes) < due_);
  }

 private:
  static constexpr uint64_t kStepBytes = kPages * kLineBytes;

  LOWBIT_INLINE void fetch_across(uint64_t at) const {
    const uint64_t first = (at & -kWindowBytes) + at % kWindowBytes / kPages;
    if (first >= begin_ && first + (kPages - 1) * kPageBytes <= last_) {
      LOWBIT_UNROLL
      for (uint64_t page = 0; page < kPages; ++page) prefetch(nullptr, first + page * kPageBytes);
      return;
    }
    for (uint64_t line = first; line < first + kWindowBytes; line += kPageBytes)
      if (line >= begin_ && line <= last_) prefetch(nullptr, line);
  }

  bool in_windows_ = false;
  uint64_t begin_ = 0, last_ = 0, stop_ = 0, done_ = 0, due_ = 0, pace_ = 0;  // addresses
};
