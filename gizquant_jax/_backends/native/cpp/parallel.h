// Sharing tasks among the threads of a pool that belongs to someone else.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

namespace gizquant {

struct ThreadPool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};

// Calls `run(task, worker)` for each task, with `worker < workers`. `run` must not throw.
//
// The caller takes tasks too, and waits only for those that have begun. So a pool whose threads
// are all busy, even with this very function, cannot deadlock.
template <class Run>
void parallel_for(const ThreadPool& pool, int64_t workers, int64_t tasks, const Run& run) {
  workers = std::min(workers, tasks);
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task) run(task, 0);
    return;
  }
  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
  };
  // A helper may start after this function has returned. It then claims nothing, and `progress`
  // is all that it touches.
  auto work = [progress = std::make_shared<Progress>(), tasks, run = &run](int64_t worker) {
    for (int64_t task; (task = progress->claimed++) < tasks; ++progress->finished) {
      (*run)(task, worker);
    }
    while (worker == 0 && progress->finished < tasks) std::this_thread::yield();
  };
  for (int64_t worker = 1; worker < workers; ++worker) {
    pool.schedule([work, worker] { work(worker); });
  }
  work(0);
}

}  // namespace gizquant
