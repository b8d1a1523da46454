#include "team.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "pool.h"

#if defined(__linux__)
#include <sched.h>
#endif

namespace {

// So many neighbours help each other, and meet before one of them reports to the whole team.
constexpr int kNeighbours = 8;

// A barrier's cost grows with the logarithm of the team. Sharing saves all but one's own part.
int64_t barrier_floats(int count) {
  int levels = 0;
  while (1 << levels < count) ++levels;
  return std::min(kMostRepeatedFloats, int64_t{1024} * levels * count / std::max(count - 1, 1));
}

#if defined(__linux__)
struct Pinning {
  std::vector<cpu_set_t> masks;

  void apply(int index) const {
    const cpu_set_t& mask = masks[index];
    thread_local cpu_set_t applied = {};
    if (index > 0) {
      if (!CPU_EQUAL(&applied, &mask)) sched_setaffinity(0, sizeof mask, &(applied = mask));
      return;
    }
    // The caller is only moved, since its threads and processes would inherit a narrower mask.
    cpu_set_t own;
    if (CPU_ISSET(sched_getcpu(), &mask) || sched_getaffinity(0, sizeof own, &own)) return;
    sched_setaffinity(0, sizeof mask, &mask);
    sched_setaffinity(0, sizeof own, &own);
  }
};
#else
struct Pinning {
  struct Mask {};
  std::vector<Mask> masks;

  void apply(int) const {}
};
#endif

thread_local Pinning callers_pinning;

}  // namespace

// Each counter has cache lines of its own.
struct TeamState {
  // Items claimed from one worker's share. Phases alternate between the two counters, so that one
  // can be cleared while the other is in use.
  struct alignas(128) Cursor {
    std::atomic<int64_t> claimed[2] = {};
  };
  struct alignas(128) Counter {
    std::atomic<int64_t> value{0};
  };
  std::vector<Cursor> cursors;
  std::vector<Counter> arrived_neighbours;
  Counter arrived, finished_phases;
};

Worker::Worker(TeamState& team, int index, int count)
    : index(index), count(count), team_(team), barrier_floats_(barrier_floats(count)) {}

int64_t Worker::parts_for(int64_t items) const {
  constexpr int kItemsPerWorker = 4;
  if (items % count == 0) return 1;
  return 2 * items <= count ? count / items : (kItemsPerWorker * count + items - 1) / items;
}

// A share's first item is its owner's, so a phase with few items touches no cursor.
int64_t Worker::begin_phase(int64_t items) {
  fewest_items = std::min(fewest_items, items);
  helped_ = items > count ? 0 : kNeighbours;
  const Range mine = own(items);
  return mine.size() > 0 ? mine.begin : -1;
}

int64_t Worker::claim(int64_t items) {
  for (; helped_ < std::min(count, kNeighbours); ++helped_) {
    const int owner = (index + helped_) % count;
    const Range theirs = part_of(items, owner, count);
    std::atomic<int64_t>& claimed = team_.cursors[owner].claimed[phases & 1];
    if (theirs.size() == 1 || 1 + claimed.load(std::memory_order_relaxed) >= theirs.size())
      continue;
    const int64_t offset = 1 + claimed.fetch_add(1, std::memory_order_relaxed);
    if (offset < theirs.size()) return theirs.begin + offset;
  }
  return -1;
}

void Worker::finish_phase() {
  ++phases;
  team_.cursors[index].claimed[phases & 1].store(0, std::memory_order_relaxed);
  const auto arrives_last = [&](TeamState::Counter& counter, int expected) {
    return counter.value.fetch_add(1, std::memory_order_acq_rel) + 1 == phases * expected;
  };
  const auto wait_until = [](const TeamState::Counter& counter, int64_t least) {
    for (Backoff backoff; counter.value.load(std::memory_order_acquire) < least;) backoff.wait();
  };
  if (count <= kNeighbours) {
    if (!arrives_last(team_.arrived, count)) wait_until(team_.arrived, phases * count);
    return;
  }
  // Each arrival takes its counter's line from all who read it. So a large team arrives in groups,
  // and waits on a line that is written once.
  const int group = index / kNeighbours, groups = (count + kNeighbours - 1) / kNeighbours;
  const int members = std::min(kNeighbours, count - group * kNeighbours);
  if (arrives_last(team_.arrived_neighbours[group], members) && arrives_last(team_.arrived, groups))
    return team_.finished_phases.value.store(phases, std::memory_order_release);
  wait_until(team_.finished_phases, phases);
}

void pin_workers(int threads, const uint8_t* masks, int64_t mask_bytes) {
  callers_pinning.masks.assign(threads, {});
  for (auto& mask : callers_pinning.masks) {
    std::memcpy(&mask, masks, std::min<size_t>(sizeof mask, mask_bytes));
    masks += mask_bytes;
  }
}

void run_team(int threads, void (*body)(Worker&, void*), void* context) {
  TeamState team{std::vector<TeamState::Cursor>(threads),
                 std::vector<TeamState::Counter>((threads + kNeighbours - 1) / kNeighbours)};
  const Pinning& pinning = callers_pinning;
  auto run = [&](int index, int count) {
    if (static_cast<int>(pinning.masks.size()) == threads) pinning.apply(index);
    Worker worker(team, index, count);
    body(worker, context);
  };
  run_on_threads(
      threads,
      [](void* job, int index, int count) { (*static_cast<decltype(run)*>(job))(index, count); },
      &run);
}
