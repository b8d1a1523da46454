#if defined(_OPENMP)
#include <omp.h>
#include <pthread.h>

#include "pool.h"

// libgomp's pool does not survive a fork: the child would wait for threads that it does not have,
// in torch's operations as in ours. Without a pool at the fork, both sides start a new one.
[[maybe_unused]] static const int kForkHandler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_hard); }, nullptr, nullptr);

void run_on_threads(int threads, ThreadBody body, void* context) {
#pragma omp parallel num_threads(threads)
  body(context, omp_get_thread_num(), omp_get_num_threads());
}
#endif
