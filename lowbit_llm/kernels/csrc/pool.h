// Where threads come from: torch's own OpenMP pool on Linux, and a pool of ours elsewhere.
#pragma once

#include <thread>

using ThreadBody = void (*)(void* context, int index, int count);

// Runs `body` on up to `threads` threads, the caller's among them, and waits for all.
void run_on_threads(int threads, ThreadBody body, void* context);

// For a loop that waits for another thread.
class Backoff {
 public:
  void wait() {
    if (spins_ == kSpinsBeforeYield) return std::this_thread::yield();
    ++spins_;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

 private:
  // A few microseconds. Past that the other thread is probably waiting for this very CPU.
  static constexpr int kSpinsBeforeYield = 200;
  int spins_ = 0;
};
