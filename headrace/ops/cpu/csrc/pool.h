// The worker threads. Other processes share these cores, so no thread leads: all go through the same
// jobs and claim tasks one at a time, and no job waits for a thread that holds none of its tasks.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace {

using Clock = std::chrono::steady_clock;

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

  // Calls body(thread) here, and on each worker that turns up before this thread is through.
  // It returns when they have all left, since they read the caller's arguments.
  template <class Body>
  void gather(const Body& body) {
    body_ = &body;
    call_ = [](const void* body, int thread) { (*static_cast<const Body*>(body))(thread); };
    for (Share& share : shares_) share.claimed.store(0, std::memory_order_relaxed);
    num_done_.store(0, std::memory_order_relaxed);
    state_ += kGathering + kOpen;
    wake();
    body(0);
    state_ -= kOpen;
    wait([&] { return state_ % kOpen == 0; });
  }

 private:
  friend class Member;

  // state_ is the gathering's number * kGathering + (workers may join ? kOpen : 0) + workers inside.
  static constexpr uint64_t kOpen = 1 << 16, kGathering = 1 << 17;
  // Long enough to bridge the Python between two steps, or another process's turn on a partner's
  // core; an idle engine then sleeps. A waiting thread yields, so it keeps nobody from running.
  static constexpr std::chrono::microseconds kSpin{5000};

  // A run of a job's tasks. Tasks are numbered through all jobs, and those below `claimed` are taken.
  struct alignas(64) Share {
    std::atomic<long> claimed{0};
  };

  void serve(int thread) {
    for (uint64_t last = 0;;) {
      wait([&] { return state_ / kGathering != last || stopping_; });
      if (stopping_) return;
      uint64_t state = state_;
      while ((state & kOpen) && !state_.compare_exchange_weak(state, state + 1)) {
      }
      last = state / kGathering;
      if (!(state & kOpen)) continue;
      call_(body_, thread);
      if (--state_ % kGathering == 0) wake();
    }
  }

  template <class Ready>
  void wait(Ready ready) {
    if (ready()) return;
    const auto deadline = Clock::now() + kSpin;
    do {
      for (int i = 0; i < 2000; i++) {
        if (ready()) return;
      }
      std::this_thread::yield();
    } while (Clock::now() < deadline);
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

  alignas(64) std::atomic<long> num_done_{0};
  alignas(64) std::atomic<uint64_t> state_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// One thread's way through a gathering. Every member must ask for the same jobs in the same order,
// and touch shared memory only inside a task: it may be many jobs behind the others.
class Member {
 public:
  Member(Pool& pool, int thread) : pool_(pool), thread_(thread) {}

  int num_threads() const { return pool_.size(); }

  // Returns when body(task) has run, on some thread, for each task. A thread starts on its own run of
  // consecutive tasks, which keeps its reads sequential, and then helps with the others' runs.
  template <class Body>
  void run(long num_tasks, const Body& body) {
    const long first = end_, size = num_threads();
    end_ += num_tasks;
    long num_done = 0;
    for (long i = 0; i < size; i++) {
      const long share = (thread_ + i) % size, end = first + num_tasks * (share + 1) / size;
      std::atomic<long>& claimed = pool_.shares_[share].claimed;
      long seen = claimed.load(std::memory_order_relaxed), task = first + num_tasks * share / size;
      while ((task = std::max(task, seen)) < end) {
        if (!claimed.compare_exchange_weak(seen, task + 1, std::memory_order_relaxed)) continue;
        body(task - first);
        seen = task + 1, num_done++;
      }
    }
    if (num_done && (pool_.num_done_ += num_done) == end_) pool_.wake();
    if (num_done && size > 1) give_way();
    pool_.wait([&] { return pool_.num_done_ >= end_; });
  }

 private:
  static constexpr std::chrono::microseconds kLeastTurn{200};

  // Lets a waiting process have this core now, and not in the middle of a task. Within a gathering, it
  // then goes on for as long as it was away, so that a busy process is offered no more than half.
  void give_way() {
    const auto left = Clock::now();
    if (left < turn_ends_) return;
    std::this_thread::yield();
    const auto back = Clock::now();
    turn_ends_ = back + std::max<Clock::duration>(back - left, kLeastTurn);
  }

  Pool& pool_;
  const int thread_;
  long end_ = 0;  // of the last job's tasks
  Clock::time_point turn_ends_ = Clock::now() + kLeastTurn;
};

}  // namespace headrace
