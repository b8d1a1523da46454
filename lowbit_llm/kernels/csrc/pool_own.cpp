// On Windows and macOS, torch brings an OpenMP runtime that aborts or fights beside a second one.
#if !defined(_OPENMP)
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>

#include "pool.h"

#if !defined(_WIN32)
#include <pthread.h>
#endif

namespace {

// Long enough to span the Python between two calls of a decoding loop.
constexpr std::chrono::microseconds kAwake{500};
constexpr int kCountBits = 16;

class Pool {
 public:
  void run(int threads, ThreadBody body, void* context) {
    const std::lock_guard<std::mutex> one_caller(caller_);
    const int count = grow(std::min(threads, (1 << kCountBits) - 1));
    body_ = body;
    context_ = context;
    unfinished_.store(count - 1, std::memory_order_relaxed);
    {
      const std::lock_guard<std::mutex> lock(sleep_);
      job_.store(((job_ >> kCountBits) + 1) << kCountBits | count, std::memory_order_release);
    }
    wake_.notify_all();
    body(context, 0, count);
    for (Backoff backoff; unfinished_.load(std::memory_order_acquire) > 0;) backoff.wait();
  }

 private:
  int grow(int threads) {
    try {
      for (; threads_ < threads; ++threads_)
        std::thread(&Pool::serve, this, threads_, job_.load()).detach();
    } catch (const std::system_error&) {
      // Fewer threads give the same result.
    }
    return std::min(threads, threads_);
  }

  void serve(int index, uint64_t seen) {
    const auto has_job = [&] { return job_.load(std::memory_order_acquire) != seen; };
    for (;;) {
      const auto bedtime = std::chrono::steady_clock::now() + kAwake;
      for (Backoff backoff; !has_job() && std::chrono::steady_clock::now() < bedtime;)
        backoff.wait();
      if (!has_job()) {
        std::unique_lock<std::mutex> lock(sleep_);
        wake_.wait(lock, has_job);
      }
      seen = job_.load(std::memory_order_acquire);
      const int count = static_cast<int>(seen & ((1 << kCountBits) - 1));
      if (index >= count) continue;
      body_(context_, index, count);
      unfinished_.fetch_sub(1, std::memory_order_release);
    }
  }

  std::mutex caller_, sleep_;
  std::condition_variable wake_;
  // The job's number and its thread count, in one word: a thread that sits a job out may read late.
  std::atomic<uint64_t> job_{0};
  std::atomic<int> unfinished_{0};
  ThreadBody body_ = nullptr;
  void* context_ = nullptr;
  int threads_ = 1;
};

// Never destroyed: joining threads while a library unloads deadlocks on Windows.
Pool* pool = new Pool;

#if !defined(_WIN32)
// A forked child has none of the threads.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif

}  // namespace

void run_on_threads(int threads, ThreadBody body, void* context) {
  if (threads <= 1) return body(context, 0, 1);
  pool->run(threads, body, context);
}
#endif
