// The state that the kernels work on while one call runs.
#pragma once

#include <new>
#include <vector>

#include "interface.h"
#include "pool.h"
#include "vector.h"

namespace headrace {

// Grows and never shrinks, so a warm engine allocates nothing. Growing drops the contents.
template <class T>
class Scratch {
 public:
  T* reserve(size_t count) {
    const size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
    if (lines > lines_.size()) lines_.assign(lines, Line{});
    return data();
  }

  T* data() { return reinterpret_cast<T*>(lines_.data()); }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

struct Row {
  int32_t slot, position, token_id;
  bool writes;             // false where the cache already holds this token
  const float* embedding;  // its row of the batch's embeddings, or null
  const int32_t* place;    // its three rotary positions, or null
  const char* adapter;     // or null
};

// How attention cuts the rows into tasks. Layers that are alike share one.
struct AttentionPlan {
  int cache_group, num_heads, num_kv_heads;  // of those layers
  int heads_per_task;
  std::vector<int> order;   // of the rows
  std::vector<int> starts;  // of each task's rows in `order`, then the end
};

// The same for the rows that have an adapter. It has no `starts` until it is made.
struct LoraPlan {
  std::vector<int> order, starts;
};

// What a thread keeps from one call to the next. A task may use `floats` and `halves` as it likes.
struct alignas(64) Workspace {
  Scratch<float> floats;
  Scratch<uint16_t> halves;
  std::vector<Row> rows;
  std::vector<AttentionPlan> attention_plans;
  LoraPlan lora_plan;
  std::vector<int> output_ends, first_rows;
  bool uses_amx = false;
};

// One thread's view of a call. Only the buffers that it points to are shared with the other threads.
struct Step {
  Member team;
  Workspace& own;
  const int32_t format;
  uint16_t* const encoded;  // a matrix product's input
  float* const encoded_scales;
};

// What Python holds for one back end.
class Context {
 public:
  Context(int32_t format, int num_threads, bool uses_amx) : format(format), workspaces_(num_threads), pool_(num_threads) {
    for (Workspace& each : workspaces_) each.uses_amx = uses_amx;
  }

  // Queues body(step) for the threads, with room for a product's input of `rows` by `stride`.
  // Returns the call's number. `body` must hold its arguments by value.
  template <class Body>
  long submit(Body body, long rows = 0, long stride = 0) {
    return pool_.submit([this, body, rows, stride](int thread) {
      Member team(pool_, thread);
      team.run(rows > 0, [&](long) { encoded_.reserve(rows * stride), encoded_scales_.reserve(rows); });
      Step step{team, workspaces_[thread], format, encoded_.data(), encoded_scales_.data()};
      body(step);
    });
  }

  // The same for work that is not worth sharing out.
  template <class Task>
  long submit_task(Task task) {
    return submit([task](Step& step) { step.team.run(1, [&](long) { task(); }); });
  }

  Pool& pool() { return pool_; }

  const int32_t format;

 private:
  Scratch<uint16_t> encoded_;
  Scratch<float> encoded_scales_;
  std::vector<Workspace> workspaces_;
  Pool pool_;
};

}  // namespace headrace
