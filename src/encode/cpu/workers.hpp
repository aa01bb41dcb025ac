#pragma once

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace gradwire {

/// `threads`, or OpenMP's default for 0, but no more than can each have `min_items` of the items.
inline int worker_count(int threads, std::int64_t items, int min_items) {
  const std::int64_t wanted = threads > 0 ? threads : omp_get_max_threads();
  return static_cast<int>(std::clamp<std::int64_t>(items / min_items, 1, wanted));
}

/// GCC's OpenMP hangs in a child that was forked after its threads had started.
inline bool may_use_threads() {
  static const pid_t first_user = getpid();
  return getpid() == first_user;
}

/// Calls body(item, worker) for each item under `items`. Items start in rising order, so one may wait for an
/// earlier one. `body` must not throw.
template <class Body>
void for_each_item(int workers, int items, Body body) {
  if (workers == 1 || !may_use_threads()) {
    for (int item = 0; item < items; ++item) body(item, 0);
    return;
  }
  std::atomic<int> next{0};
#pragma omp parallel num_threads(workers)
  for (int item = next++; item < items; item = next++) body(item, omp_get_thread_num());
}

}  // namespace gradwire
