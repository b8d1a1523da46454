// Drives the team's barrier and our own thread pool, for ThreadSanitizer. In each phase, every item
// reads plain memory that another worker wrote in the phase before.
#include <algorithm>
#include <cstdio>
#include <thread>
#include <vector>

#include "team.h"

constexpr int kPhases = 12;

bool counts_every_phase(int threads, int items) {
  std::vector<int> counts[2] = {std::vector<int>(items), std::vector<int>(items)};
  run_team(threads, [&](Worker& worker) {
    for (int phase = 0; phase < kPhases; ++phase) {
      worker.share(items, [&](int64_t item) {
        counts[(phase + 1) % 2][item] = counts[phase % 2][(item + items / 2 + 1) % items] + 1;
        if (item % 3 == 0) std::this_thread::yield();
      });
    }
  });
  return std::count(counts[0].begin(), counts[0].end(), kPhases) == items;
}

int main() {
  std::atomic<int> wrong{0};
  const auto call_repeatedly = [&] {
    for (int call = 0; call < 40; ++call) {
      wrong += !counts_every_phase(call % 5 ? 1 + call * 3 % 7 : 19, 1 + call * 11 % 50);
      // Long enough for the pool's threads to fall asleep.
      if (call % 8 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  };
  std::thread second_caller(call_repeatedly);
  call_repeatedly();
  second_caller.join();
  std::printf("%d wrong\n", wrong.load());
}
