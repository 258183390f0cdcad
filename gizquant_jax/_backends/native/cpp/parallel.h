// Sharing tasks between a calling thread and the library's helper threads.
#pragma once

#include <algorithm>
#include <cstdint>

namespace gizquant {

// How many of `threads` a job of about this many multiplications should use.
int64_t workers_for(int64_t multiplications, int64_t threads);

using RunTask = void (*)(const void* closure, int64_t task, int64_t worker);
void share_tasks(int64_t workers, int64_t tasks, RunTask run, const void* closure);

// Calls `run(task, worker)` for each task, with `worker < workers`. If any throws, so does this.
//
// The caller takes tasks too, and waits only for helpers that have begun. So it loses nothing to a
// helper that is asleep, has no CPU, or serves another caller.
template <class Run>
void parallel_for(int64_t workers, int64_t tasks, const Run& run) {
  const RunTask run_task = [](const void* closure, int64_t task, int64_t worker) {
    (*static_cast<const Run*>(closure))(task, worker);
  };
  share_tasks(std::min(workers, tasks), tasks, run_task, &run);
}

}  // namespace gizquant
