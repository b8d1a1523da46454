// The threads that work on one call.
#pragma once

#include <atomic>
#include <cstdint>

struct TeamState;

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// One of `parts` nearly equal parts of [0, items).
inline Range part_of(int64_t items, int64_t part, int64_t parts) {
  return {items * part / parts, items * (part + 1) / parts};
}

// No barrier costs as much as reading and transforming more floats than these.
constexpr int64_t kMostRepeatedFloats = 8192;

class Worker {
 public:
  Worker(TeamState& team, int index, int count);

  // One phase. All workers call this together. Each walks its own contiguous share of [0, items),
  // which keeps its memory stream long, and then helps slower neighbours. Returns when every item
  // is done.
  template <class Body>
  void share(int64_t items, Body&& body) {
    for (int64_t item = begin_phase(items); item >= 0; item = claim(items)) body(item);
    finish_phase();
  }

  // This worker's share, for work that the barrier of the next phase may wait for.
  Range own(int64_t items) const { return part_of(items, index, count); }

  // Into how many parts each of these items should be cut, so that few workers stand idle.
  int64_t parts_for(int64_t items) const;

  // Whether all workers had better each go through so many floats than share them and then wait.
  bool is_cheaper_than_barrier(int64_t floats) const { return floats <= barrier_floats_; }

  const int index, count;
  // For profiles.
  int64_t phases = 0, fewest_items = INT64_MAX;

 private:
  int64_t begin_phase(int64_t items);
  int64_t claim(int64_t items);
  void finish_phase();

  TeamState& team_;
  const int64_t barrier_floats_;
  int helped_ = 0;  // shares that this worker has seen run empty in this phase
};

// From now on, in this thread's teams of `threads` workers, each stays on the CPUs of its mask.
// `masks` is [threads][mask_bytes], with a bit for each CPU. It does nothing outside Linux.
void pin_workers(int threads, const uint8_t* masks, int64_t mask_bytes);

void run_team(int threads, void (*body)(Worker&, void*), void* context);

// Runs body(worker) on up to `threads` threads. The body must not throw.
template <class Body>
void run_team(int threads, Body body) {
  run_team(
      threads, [](Worker& worker, void* context) { (*static_cast<Body*>(context))(worker); },
      &body);
}
