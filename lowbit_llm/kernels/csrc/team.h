// The threads that work on one call.
#pragma once

#include <atomic>
#include <cstdint>

struct TeamState;

class Worker {
 public:
  Worker(TeamState& team, int index, int count) : index(index), count(count), team_(team) {}

  // All workers call this together. Each walks its own contiguous share of [0, items), which keeps
  // its memory stream long, and then helps slower neighbours. Returns when every item is done.
  template <class Body>
  void share(int64_t items, Body&& body) {
    for (int64_t item; (item = claim(items)) >= 0;) body(item);
    finish_phase();
  }

  const int index, count;

 private:
  int64_t claim(int64_t items);
  void finish_phase();

  TeamState& team_;
  uint32_t phase_ = 0;
  int helped_ = 0;  // shares that this worker has seen run empty in this phase
};

void run_team(int threads, void (*body)(Worker&, void*), void* context);

// Runs body(worker) on up to `threads` threads. The body must not throw.
template <class Body>
void run_team(int threads, Body body) {
  run_team(
      threads, [](Worker& worker, void* context) { (*static_cast<Body*>(context))(worker); },
      &body);
}
