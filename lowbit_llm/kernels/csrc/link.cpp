#include "link.h"

#include <chrono>

#include "pool.h"

namespace {

// Longer than ranks that do the same work differ by. After that, `wait` may sleep.
constexpr std::chrono::milliseconds kAwake{2};

}  // namespace

void meet(Link& link, int64_t floats) {
  if (link.has_failed) return;
  const auto wait = reinterpret_cast<void (*)()>(link.wait);
  link.used_floats = floats;
  ++link.round;
  if (!link.arrivals) return wait();
  __atomic_store_n(link.arrivals + link.rank * kArrivalStride, link.round, __ATOMIC_RELEASE);
  const auto bedtime = std::chrono::steady_clock::now() + kAwake;
  Backoff backoff;
  for (int rank = 0; rank < link.ranks; ++rank) {
    const int64_t* arrival = link.arrivals + rank * kArrivalStride;
    while (!link.has_failed && __atomic_load_n(arrival, __ATOMIC_ACQUIRE) < link.round)
      std::chrono::steady_clock::now() < bedtime ? backoff.wait() : wait();
  }
}
