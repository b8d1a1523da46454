#include "team.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <thread>
#include <vector>

namespace {

constexpr int kMostSharesVisited = 8;
// A few microseconds. Past that the missing worker is probably waiting for this very CPU.
constexpr int kSpinsBeforeYield = 200;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// libgomp's pool does not survive a fork: the child would wait for threads that it does not have,
// in torch's operations as in ours. Without a pool at the fork, both sides start a new one.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_hard); }, nullptr, nullptr);

}  // namespace

struct TeamState {
  // Items claimed from one worker's share. Phases alternate between the two counters, so that one
  // can be cleared while the other is in use.
  struct alignas(128) Cursor {
    std::atomic<int64_t> claimed[2] = {};
  };
  std::vector<Cursor> cursors;
  alignas(128) std::atomic<int64_t> arrivals{0};
};

int64_t Worker::claim(int64_t items) {
  for (; helped_ < std::min(count, kMostSharesVisited); ++helped_) {
    const int owner = (index + helped_) % count;
    const int64_t begin = items * owner / count, size = items * (owner + 1) / count - begin;
    std::atomic<int64_t>& claimed = team_.cursors[owner].claimed[phase_ & 1];
    if (claimed.load(std::memory_order_relaxed) >= size) continue;
    const int64_t offset = claimed.fetch_add(1, std::memory_order_relaxed);
    if (offset < size) return begin + offset;
  }
  return -1;
}

void Worker::finish_phase() {
  ++phase_;
  helped_ = 0;
  team_.cursors[index].claimed[phase_ & 1].store(0, std::memory_order_relaxed);
  team_.arrivals.fetch_add(1, std::memory_order_acq_rel);
  const int64_t everyone = int64_t{phase_} * count;
  for (int spins = 0; team_.arrivals.load(std::memory_order_acquire) < everyone;) {
    if (spins < kSpinsBeforeYield) {
      ++spins;
      relax();
    } else {
      std::this_thread::yield();
    }
  }
}

void run_team(int threads, void (*body)(Worker&, void*), void* context) {
  TeamState team{std::vector<TeamState::Cursor>(threads)};
#pragma omp parallel num_threads(threads)
  {
    Worker worker(team, omp_get_thread_num(), omp_get_num_threads());
    body(worker, context);
  }
}
