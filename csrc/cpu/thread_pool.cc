// A work-stealing pool for jobs of a few microseconds, of which a decode step runs hundreds.
//
// OpenMP is not used: its barrier waits for every thread, even one that the system has descheduled
// and that holds no work, libgomp hangs in a forked child, and Paddle brings a second runtime.
#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "common/errors.h"
#include "cpu/backend.h"
#include "cpu/spin.h"

namespace pm::cpu {
namespace {

// An idle thread spins this long before it sleeps, to outlast the Python code between two steps.
constexpr auto kSpinTime = std::chrono::microseconds(1000);

// A thread's unstarted tasks. The owner takes from the front, and thieves take from the back.
class TaskRange {
 public:
  void assign(uint64_t begin, uint64_t end) { bounds_ = begin << 32 | end; }

  bool take_front(int64_t* task) {
    for (uint64_t bounds = bounds_; begin(bounds) < end(bounds);) {
      if (bounds_.compare_exchange_weak(bounds, bounds + (uint64_t{1} << 32))) {
        *task = begin(bounds);
        return true;
      }
    }
    return false;
  }

  bool move_half_to(TaskRange* thief) {
    for (uint64_t bounds = bounds_; begin(bounds) < end(bounds);) {
      const uint64_t middle = (begin(bounds) + end(bounds)) / 2;
      if (bounds_.compare_exchange_weak(bounds, begin(bounds) << 32 | middle)) {
        thief->assign(middle, end(bounds));
        return true;
      }
    }
    return false;
  }

 private:
  static uint64_t begin(uint64_t bounds) { return bounds >> 32; }
  static uint64_t end(uint64_t bounds) { return bounds & UINT32_MAX; }

  std::atomic<uint64_t> bounds_{0};
};

struct alignas(128) ThreadState {
  void reserve_scratch(size_t bytes) {
    if (bytes <= scratch_bytes) return;
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, bytes) != 0) throw std::bad_alloc();
    scratch.reset(static_cast<char*>(memory));
    scratch_bytes = bytes;
  }

  TaskRange tasks;
  std::unique_ptr<char, void (*)(void*)> scratch{nullptr, std::free};
  size_t scratch_bytes = 0;
};

class Pool {
 public:
  explicit Pool(int threads) : states_(threads) {
    // Workers inherit a mask that blocks all signals, so that Ctrl-C reaches the program's threads.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    try {
      for (int thread = 1; thread < threads; ++thread)
        workers_.emplace_back(&Pool::worker_loop, this, thread);
    } catch (const std::system_error&) {
      // The system allows no more threads. The running ones steal the missing threads' tasks.
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  }

  ~Pool() {
    stopping_ = true;
    open_job();
    for (std::thread& worker : workers_) worker.join();
  }

  void run(int64_t count, size_t scratch_bytes, TaskFunction function, const void* context) {
    if (count == 1) {
      states_[0].reserve_scratch(scratch_bytes);
      return function(context, 0, states_[0].scratch.get());
    }
    for (ThreadState& state : states_) state.reserve_scratch(scratch_bytes);
    const int64_t threads = states_.size();
    for (int64_t thread = 0; thread < threads; ++thread) {
      states_[thread].tasks.assign(count * thread / threads, count * (thread + 1) / threads);
    }
    function_ = function;
    context_ = context;
    open_job();
    work(0);
    ++job_;
    while (!spin_until([&] { return working_ == 0; }, kSpinTime)) {
    }
  }

 private:
  void open_job() {
    ++job_;
    if (sleepers_ == 0) return;
    std::lock_guard<std::mutex> lock(sleep_mutex_);
    wake_.notify_all();
  }

  void work(size_t thread) {
    ThreadState& own = states_[thread];
    for (bool found = true; found;) {
      for (int64_t task; own.tasks.take_front(&task);) function_(context_, task, own.scratch.get());
      found = false;
      for (size_t step = 1; step < states_.size() && !found; ++step) {
        found = states_[(thread + step) % states_.size()].tasks.move_half_to(&own.tasks);
      }
    }
  }

  void worker_loop(int thread) {
    uint64_t seen = 0;
    const auto changed = [&] { return job_ != seen; };
    while (!stopping_) {
      if (!spin_until(changed, kSpinTime)) {
        std::unique_lock<std::mutex> lock(sleep_mutex_);
        ++sleepers_;
        wake_.wait(lock, changed);
        --sleepers_;
      }
      seen = job_;
      if (seen % 2 == 0) continue;
      // Register, then check again: either the caller waits for us, or we see that the job ended.
      ++working_;
      if (job_ == seen) work(thread);
      --working_;
    }
  }

  std::vector<ThreadState> states_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint64_t> job_{0};  // odd while a job is open
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> working_{0};
  std::atomic<int> sleepers_{0};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

std::atomic<int> num_threads{1};
std::mutex pool_mutex;  // allows only one job at a time
// The pool is leaked at exit, because another thread may still be inside a kernel.
Pool* pool = nullptr;

// A forked child has none of the workers, so it abandons the pool and starts its own.
[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { pool_mutex.lock(); }, [] { pool_mutex.unlock(); },
                   [] {
                     pool = nullptr;
                     pool_mutex.unlock();
                   });

}  // namespace

int thread_count() { return num_threads; }

void set_thread_count(int threads) {
  if (threads < 1 || threads > kMaxThreads) {
    fail("the thread count must be between 1 and %d, got %d", kMaxThreads, threads);
  }
  std::lock_guard<std::mutex> lock(pool_mutex);
  num_threads = threads;
  delete pool;
  pool = nullptr;
}

void run_tasks(int64_t count, size_t scratch_bytes, TaskFunction function, const void* context) {
  if (count == 0) return;
  if (count > INT32_MAX) fail("the input is too large for one call");
  std::lock_guard<std::mutex> lock(pool_mutex);
  if (!pool) pool = new Pool(num_threads);
  pool->run(count, scratch_bytes, function, context);
}

}  // namespace pm::cpu
