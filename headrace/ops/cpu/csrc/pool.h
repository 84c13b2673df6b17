// The worker threads. Other processes share these cores, so no thread leads: all go through the same
// jobs and claim tasks one at a time, and no job waits for a thread that holds none of its tasks.
//
// Calls are queued, as on a GPU. The host is thread 0: it joins in whenever it waits for a result.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace headrace {

using Clock = std::chrono::steady_clock;

class Pool {
 public:
  using Call = std::function<void(int thread)>;

  explicit Pool(int num_threads) : shares_(num_threads) {
    for (int thread = 1; thread < num_threads; thread++) {
      workers_.emplace_back([this, thread] { serve(thread, [this] { return stopping_.load(); }); });
    }
  }

  ~Pool() { stop(); }

  // Returns once the workers have left the call that they are in, and ended.
  void stop() {
    stopping_ = true;
    wake();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
  }

  int size() const { return static_cast<int>(shares_.size()); }

  // Once the earlier calls are over, `call` runs on each thread that turns up before one is through it.
  // Returns its number, counted from 1.
  long submit(Call call) {
    std::lock_guard lock(queue_mutex_);
    queue_.push_back(std::move(call));
    if (queue_.size() == 1) open_next();
    return num_finished_ + static_cast<long>(queue_.size());
  }

  // Works on the calls up to this one. When it returns, no thread reads their arguments any more.
  void finish(long number) {
    serve(0, [&] { return num_finished_ >= number; });
  }

 private:
  friend class Member;

  // state_ is (threads may enter the queue's first call ? kOpen : 0) + the threads inside.
  static constexpr uint32_t kOpen = 1 << 16;
  // Long enough to bridge the Python between two steps, or another process's turn on a partner's
  // core; an idle engine then sleeps. A waiting thread yields, so it keeps nobody from running.
  static constexpr std::chrono::microseconds kSpin{5000};

  // A run of a job's tasks. Tasks are numbered through all jobs, and those below `claimed` are taken.
  struct alignas(64) Share {
    std::atomic<long> claimed{0};
  };

  template <class Done>
  void serve(int thread, Done done) {
    while (true) {
      wait([&] { return (state_ & kOpen) || done(); });
      if (done()) return;
      uint32_t state = state_;
      while ((state & kOpen) && !state_.compare_exchange_weak(state, state + 1)) {
      }
      if (!(state & kOpen)) continue;
      if (!done()) {  // or the host would work through the call after the one that it waits for
        (*call_)(thread);
        state_ &= ~kOpen;
      }
      if (--state_ == 0) retire();
    }
  }

  // With the queue's mutex held.
  void open_next() {
    call_ = &queue_.front();
    for (Share& share : shares_) share.claimed.store(0, std::memory_order_relaxed);
    num_done_.store(0, std::memory_order_relaxed);
    state_ = kOpen;
    wake();
  }

  // By the last thread to leave a call.
  void retire() {
    std::lock_guard lock(queue_mutex_);
    queue_.pop_front();
    num_finished_++;
    queue_.empty() ? wake() : open_next();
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
  alignas(64) std::atomic<uint32_t> state_{0};
  std::atomic<long> num_finished_{0};
  const Call* call_ = nullptr;
  std::deque<Call> queue_;
  std::mutex queue_mutex_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// One thread's way through a call. Every member must ask for the same jobs in the same order,
// and touch shared memory only inside a task: it may be many jobs behind the others.
class Member {
 public:
  Member(Pool& pool, int thread) : pool_(pool), thread_(thread) {}

  int num_threads() const { return pool_.size(); }

  // Returns when body(task) has run, on some thread, for each task. A thread starts on its own run of
  // consecutive tasks, which keeps its reads sequential, and then helps with the others' runs.
  template <class Body>
  void run(long num_tasks, const Body& body) {
    run(num_tasks, &body, [](const void* erased, long task) { (*static_cast<const Body*>(erased))(task); });
  }

 private:
  static constexpr std::chrono::microseconds kLeastTurn{200};

  [[gnu::noinline]] void run(long num_tasks, const void* body, void (*call)(const void* body, long task)) {
    const long first = end_, size = num_threads();
    end_ += num_tasks;
    long num_done = 0;
    for (long i = 0; i < size; i++) {
      const long share = (thread_ + i) % size, end = first + num_tasks * (share + 1) / size;
      std::atomic<long>& claimed = pool_.shares_[share].claimed;
      long seen = claimed.load(std::memory_order_relaxed), task = first + num_tasks * share / size;
      while ((task = std::max(task, seen)) < end) {
        if (!claimed.compare_exchange_weak(seen, task + 1, std::memory_order_relaxed)) continue;
        call(body, task - first);
        seen = task + 1, num_done++;
      }
    }
    if (num_done && (pool_.num_done_ += num_done) == end_) pool_.wake();
    if (num_done && size > 1) give_way();
    pool_.wait([&] { return pool_.num_done_ >= end_; });
  }

  // Lets a waiting process have this core now, and not in the middle of a task. Within a call, it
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
