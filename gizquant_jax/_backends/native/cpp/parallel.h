// Sharing tasks among the threads of XLA's pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

namespace gizquant {

struct ThreadPool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};

// In a virtual machine Linux takes a halted CPU for a busy one, so it often wakes a worker on the
// caller's own CPU, and leaves both there for milliseconds. Such a worker moves itself away, by
// taking that CPU out of its affinity mask for a moment.
#if defined(__linux__)
inline int current_cpu() { return sched_getcpu(); }

inline void leave_cpu(int cpu) {
  cpu_set_t allowed;
  if (current_cpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
inline int current_cpu() { return 0; }
inline void leave_cpu(int) {}
#endif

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
  // A worker may start after this function has returned. It then claims nothing, and `progress`
  // is all that it touches.
  auto work = [progress = std::make_shared<Progress>(), tasks, run = &run](int64_t worker) {
    for (int64_t task; (task = progress->claimed++) < tasks; ++progress->finished) {
      (*run)(task, worker);
    }
    while (worker == 0 && progress->finished < tasks) std::this_thread::yield();
  };
  for (int64_t worker = 1; worker < workers; ++worker) {
    pool.schedule([work, worker, callers_cpu = current_cpu()] {
      leave_cpu(callers_cpu);
      work(worker);
    });
  }
  std::this_thread::yield();  // A worker that was woken on this CPU can then move away.
  work(0);
}

}  // namespace gizquant
