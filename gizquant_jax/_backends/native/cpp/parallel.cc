// The helper threads. A token of a model is hundreds of products of some microseconds each, which
// is less than it takes to wake a thread. So a helper polls for a while before it sleeps.
//
// On a busy machine a polling helper gets too little of a CPU to help. Yet the scheduler counts it
// as load, and gives the caller less. The helpers then *rest* for a while, and take only long jobs.

#include "parallel.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <ctime>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

#include "aligned.h"

namespace gizquant {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr int kMostHelpers = 255;
// An idle helper polls for this long, which spans the gaps within a step and between two steps.
constexpr microseconds kPollingTime{600};
// A caller that has waited this long for a helper offers its CPU, which that helper may need.
constexpr microseconds kPatience{200};
constexpr int kPollsBetweenClocks = 64;

// Another thread pays from about this many multiplications for each. With the second number, a job
// lasts for milliseconds, and so gains even from a helper that has to wait for a CPU.
constexpr int64_t kWorkForOneThread = 1 << 16, kWorkForRestingThread = 1 << 27;
constexpr milliseconds kRestingTime{1500};

std::atomic<Clock::time_point> end_of_rest{Clock::time_point{}};

// Finds out, in trials of some length, whether the machine is busy. A helper then misses many
// offers. It also does while it sleeps or XLA's threads run, but then the process has a whole CPU
// or more.
class Attendance {
 public:
  void record(bool has_missed, Clock::time_point now) {
    if (now - latest_ > kTrialTime) start_trial(now);  // After a pause, a helper is slow to wake.
    latest_ = now;
    ++offers_;
    missed_ += has_missed;
    if (now - trial_start_ < kTrialTime || offers_ < kOffersInTrial) return;
    const double cpu_seconds = static_cast<double>(std::clock() - cpu_start_) / CLOCKS_PER_SEC;
    const double cpus = cpu_seconds / std::chrono::duration<double>(now - trial_start_).count();
    if (missed_ > kMostMissed * offers_ && cpus < kFewestCpus) end_of_rest = now + kRestingTime;
    start_trial(now);
  }

 private:
  static constexpr milliseconds kTrialTime{40};
  static constexpr int kOffersInTrial = 16;
  static constexpr double kMostMissed = 0.25, kFewestCpus = 0.95;

  void start_trial(Clock::time_point now) {
    trial_start_ = now;
    cpu_start_ = std::clock();
    offers_ = missed_ = 0;
  }

  Clock::time_point trial_start_, latest_;
  std::clock_t cpu_start_ = 0;
  int offers_ = 0, missed_ = 0;
};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// In a virtual machine Linux takes a halted CPU for a busy one, so it often wakes a helper on the
// caller's own CPU, and leaves both there for milliseconds. Such a helper moves itself away, by
// taking that CPU out of its affinity mask for a moment.
#if defined(__linux__)
int current_cpu() { return sched_getcpu(); }

void leave_cpu(int cpu) {
  cpu_set_t allowed;
  if (current_cpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int current_cpu() { return 0; }
void leave_cpu(int) {}
#endif

struct alignas(kCacheLine) Job {
  RunTask run;
  const void* closure;
  int64_t tasks;
  std::atomic<int64_t> claimed{0};
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure = nullptr;  // The first, such as a lack of memory.

  void work(int64_t worker) noexcept {
    try {
      for (int64_t task; (task = claimed++) < tasks;) run(closure, task, worker);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  }
};

// A caller takes a helper from `kFree` to `kOffered`, and back to `kFree` at its job's end.
enum class State { kFree, kReserved, kOffered, kWorking, kDone };

class alignas(kCacheLine) Helper {
 public:
  // False if the helper serves another caller, or if the system has no thread for it.
  bool offer(Job& job, int64_t worker) {
    if (!change(State::kFree, State::kReserved)) return false;
    if (!is_started_ && !start()) {
      state_ = State::kFree;
      return false;
    }
    job_ = &job;
    worker_ = worker;
    callers_cpu_.store(current_cpu(), std::memory_order_relaxed);
    state_ = State::kOffered;
    if (is_asleep_) wake();
    return true;
  }

  // Takes the offer back, or waits until the helper has finished its last task.
  void release() {
    const bool has_missed = state_ == State::kOffered && change(State::kOffered, State::kReserved);
    const Clock::time_point start = Clock::now();
    attendance_.record(has_missed, start);
    while (!has_missed && !poll_for(State::kDone)) {
      if (Clock::now() - start > kPatience) std::this_thread::yield();
    }
    state_.store(State::kFree, std::memory_order_release);
  }

 private:
  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  bool poll_for(State wanted) const {
    for (int poll = 0; poll < kPollsBetweenClocks; ++poll, relax()) {
      if (state_ == wanted) return true;
    }
    return false;
  }

  // A new thread inherits the caller's floating-point mode, in which XLA flushes subnormals.
  bool start() {
    try {
      std::thread(&Helper::serve, this).detach();
    } catch (const std::system_error&) {
      return false;
    }
    return is_started_ = true;
  }

  void wake() {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      is_asleep_ = false;
    }
    alarm_.notify_one();
    std::this_thread::yield();  // A helper that was woken on this CPU can then move away.
  }

  void sleep() {
    std::unique_lock<std::mutex> lock(mutex_);
    is_asleep_ = true;
    alarm_.wait(lock, [this] { return !is_asleep_ || state_ == State::kOffered; });
    is_asleep_ = false;
  }

  void serve() {
    for (Clock::time_point idle_since = Clock::now();;) {
      leave_cpu(callers_cpu_.load(std::memory_order_relaxed));
      if (poll_for(State::kOffered) && change(State::kOffered, State::kWorking)) {
        job_->work(worker_);
        state_.store(State::kDone, std::memory_order_release);
        idle_since = Clock::now();
      } else if (Clock::now() - idle_since < kPollingTime) {
        std::this_thread::yield();  // On a busy machine, any other thread goes first.
      } else {
        sleep();
        idle_since = Clock::now();
      }
    }
  }

  std::atomic<State> state_{State::kFree};
  std::atomic<bool> is_asleep_{false};
  std::atomic<int> callers_cpu_{-1};
  bool is_started_ = false;
  Job* job_ = nullptr;
  int64_t worker_ = 0;
  std::mutex mutex_;
  std::condition_variable alarm_;
  alignas(kCacheLine) Attendance attendance_;  // Away from the line that the helper polls.
};

}  // namespace

int64_t workers_for(int64_t multiplications, int64_t threads) {
  const bool is_resting = Clock::now() < end_of_rest.load();
  const int64_t work_for_each = is_resting ? kWorkForRestingThread : kWorkForOneThread;
  return std::clamp<int64_t>(multiplications / work_for_each, 1, threads);
}

void share_tasks(int64_t workers, int64_t tasks, RunTask run, const void* closure) {
  // They are never destroyed, since their threads last as long as the process.
  static Helper* const helpers = new Helper[kMostHelpers];
  Job job{run, closure, tasks};
  Helper* enlisted[kMostHelpers];
  int count = 0;
  for (int index = 0; index < std::min<int64_t>(workers - 1, kMostHelpers); ++index) {
    if (helpers[index].offer(job, count + 1)) enlisted[count++] = helpers + index;
  }
  job.work(0);
  for (int index = 0; index < count; ++index) enlisted[index]->release();
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace gizquant
