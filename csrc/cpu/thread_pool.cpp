#include "cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace fusedopt::cpu {
namespace {

// Ranges are claimed, not dealt out, so a thread that wakes late or shares its core costs little.
// They start long, for the prefetchers, and shrink so that all threads finish together.
class Job {
 public:
  Job(uint32_t count, int threads, const std::function<void(uint32_t, uint32_t)>& body)
      : count_(count), threads_(threads), body_(body) {
    std::fegetenv(&environment_);
  }

  void work() {
    uint32_t begin = next_.load();
    while (begin < count_) {
      const uint32_t end = begin + std::clamp((count_ - begin) / (4 * threads_), 1u, kLongestRange);
      if (next_.compare_exchange_weak(begin, end)) {
        body_(begin, end);
        begin = end;
      }
    }
  }

  // torch.set_flush_denormal acts on one thread. Results must not depend on who takes a range.
  void adopt_callers_rounding() const { std::fesetenv(&environment_); }

 private:
  static constexpr uint32_t kLongestRange = 64;

  const uint32_t count_, threads_;
  const std::function<void(uint32_t, uint32_t)>& body_;
  std::atomic<uint32_t> next_{0};
  std::fenv_t environment_;
};

class Pool {
 public:
  void run(Job& job, int helpers) {
    const std::lock_guard one_job_at_a_time(turn_);
    std::unique_lock lock(mutex_);
    grow(helpers);
    job_ = &job;
    openings_ = helpers;
    lock.unlock();
    posted_.notify_all();
    job.work();
    lock.lock();
    openings_ = 0;
    left_.wait(lock, [&] { return busy_ == 0; });
  }

 private:
  void grow(int helpers) {
    try {
      for (; size_ < helpers; ++size_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // At the process's thread limit the job still completes, on the threads that there are.
    }
  }

  void serve() {
    pthread_setname_np(pthread_self(), "fusedopt");
    std::unique_lock lock(mutex_);
    for (;;) {
      posted_.wait(lock, [&] { return openings_ > 0; });
      --openings_;
      ++busy_;
      Job& job = *job_;
      lock.unlock();
      job.adopt_callers_rounding();
      job.work();
      lock.lock();
      openings_ = 0;  // Every range has been claimed.
      if (--busy_ == 0) left_.notify_one();
    }
  }

  std::mutex turn_, mutex_;
  std::condition_variable posted_, left_;
  Job* job_ = nullptr;
  int size_ = 0, openings_ = 0, busy_ = 0;
};

// Never destroyed, since its threads outlive main(). A forked child has none of them and may have
// inherited a held lock, so it abandons the parent's pool for a new one.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

void parallel_for(uint32_t count, int threads,
                  const std::function<void(uint32_t, uint32_t)>& body) {
  threads = static_cast<int>(std::min<int64_t>(threads, count));
  if (threads <= 1) return body(0, count);
  Job job(count, threads, body);
  pool().run(job, threads - 1);
}

}  // namespace fusedopt::cpu
