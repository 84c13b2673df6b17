// The worker threads. Other processes share these cores, so tasks are claimed one at a time, and
// a job waits only for the workers that joined it.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace {

class Pool {
 public:
  explicit Pool(int num_threads) : shares_(num_threads) {
    for (int thread = 1; thread < num_threads; thread++) workers_.emplace_back(&Pool::serve, this, thread);
  }

  ~Pool() {
    stopping_ = true;
    wake();
    for (auto& worker : workers_) worker.join();
  }

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task. A thread starts on its own run of consecutive tasks,
  // which keeps its reads sequential, and then helps with the others' runs.
  template <class Body>
  void run(long num_tasks, const Body& body) {
    if (num_tasks <= 1 || size() == 1) {
      for (long task = 0; task < num_tasks; task++) body(task, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* body, long task, int thread) { (*static_cast<const Body*>(body))(task, thread); };
    for (int thread = 0; thread < size(); thread++) {
      shares_[thread].next.store(num_tasks * thread / size(), std::memory_order_relaxed);
      shares_[thread].end = num_tasks * (thread + 1) / size();
    }
    state_ += kJob + kOpen;
    wake();
    work(0);
    state_ -= kOpen;
    wait([&] { return state_ % kOpen == 0; });
  }

 private:
  // state_ is job number * kJob + (workers may join ? kOpen : 0) + workers inside.
  static constexpr uint64_t kOpen = 1 << 16, kJob = 1 << 17;
  // Long enough to bridge the Python between two steps, or another process's turn on a partner's
  // core; an idle engine then sleeps. A waiting thread yields, so it keeps nobody from running.
  static constexpr std::chrono::microseconds kSpin{5000};

  struct alignas(64) Share {
    std::atomic<long> next{0};
    long end = 0;
  };

  void work(int thread) {
    for (int i = 0; i < size(); i++) {
      Share& share = shares_[(thread + i) % size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const long task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) call_(body_, task, thread);
      }
    }
  }

  void serve(int thread) {
    for (uint64_t last_job = 0;;) {
      wait([&] { return state_ / kJob != last_job || stopping_; });
      if (stopping_) return;
      uint64_t state = state_;
      while ((state & kOpen) && !state_.compare_exchange_weak(state, state + 1)) {
      }
      last_job = state / kJob;
      if (!(state & kOpen)) continue;
      work(thread);
      if (--state_ % kJob == 0) wake();
    }
  }

  template <class Ready>
  void wait(Ready ready) {
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    do {
      for (int i = 0; i < 2000; i++) {
        if (ready()) return;
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    sleepers_++;
    changed_.wait(lock, ready);
    sleepers_--;
  }

  void wake() {
    if (sleepers_ == 0) return;
    // A thread that has counted itself holds the mutex until it sleeps.
    { std::lock_guard lock(mutex_); }
    changed_.notify_all();
  }

  alignas(64) std::atomic<uint64_t> state_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, long, int) = nullptr;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace headrace
