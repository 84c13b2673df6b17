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
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

struct Row {
  const int32_t* blocks;  // its sequence's block table
  int32_t position;
  bool writes;  // false where the cache already holds this token
};

// What a thread keeps from one call to the next.
struct alignas(64) Workspace {
  Scratch<float> floats;
  Scratch<uint16_t> halves;
  std::vector<Row> rows;
  std::vector<int> attention_order, attention_groups;
};

// One thread's view of a call. Only the buffers that it points to are shared with the other threads.
struct Step {
  long num_rows() const { return static_cast<long>(own.rows.size()); }

  // Calls body(row) for each row. A few rows are not worth sharing out.
  template <class Body>
  void for_each_row(const Body& body) {
    constexpr long kRowsPerTask = 4;
    team.run(divide_up(num_rows(), kRowsPerTask), [&](long task) {
      const long first = task * kRowsPerTask;
      for (long row = first; row < first + kRowsPerTask && row < num_rows(); row++) body(row);
    });
  }

  Member team;
  Workspace& own;
  const Model& model;
  uint16_t* const encoded;  // a matrix product's input
  float* const encoded_scales;
};

// What Python holds for one model.
class Context {
 public:
  Context(const Model& model, int num_threads) : model(model), workspaces_(num_threads), pool_(num_threads) {}

  // Calls body(step) on the threads, with room for a product's input of `rows` by `stride`.
  template <class Body>
  void run(const Body& body, long rows = 0, long stride = 0) {
    uint16_t* encoded = encoded_.reserve(rows * stride);
    float* scales = encoded_scales_.reserve(rows);
    pool_.gather([&](int thread) {
      Step step{{pool_, thread}, workspaces_[thread], model, encoded, scales};
      body(step);
    });
  }

  const Model model;

 private:
  Scratch<uint16_t> encoded_;
  Scratch<float> encoded_scales_;
  std::vector<Workspace> workspaces_;
  Pool pool_;
};

}  // namespace headrace
