#include "team.h"

#include <algorithm>
#include <vector>

#include "pool.h"

namespace {

constexpr int kMostSharesVisited = 8;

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
  for (Backoff backoff; team_.arrivals.load(std::memory_order_acquire) < everyone;) backoff.wait();
}

void run_team(int threads, void (*body)(Worker&, void*), void* context) {
  TeamState team{std::vector<TeamState::Cursor>(threads)};
  auto run = [&](int index, int count) {
    Worker worker(team, index, count);
    body(worker, context);
  };
  run_on_threads(
      threads,
      [](void* job, int index, int count) { (*static_cast<decltype(run)*>(job))(index, count); },
      &run);
}
