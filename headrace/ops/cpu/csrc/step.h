// The state that the kernels share while one forward pass runs.
#pragma once

#include <new>
#include <vector>

#include "interface.h"
#include "pool.h"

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

struct ThreadScratch {
  Scratch<float> floats;
  Scratch<uint16_t> halves;
};

struct Step {
  explicit Step(int num_threads) : pool(num_threads), scratch(num_threads) {}

  long num_rows() const { return static_cast<long>(rows.size()); }

  // Calls body(row, thread) for each row. A few rows are not worth waking another thread for.
  template <class Body>
  void for_each_row(const Body& body) {
    constexpr long kRowsPerTask = 4;
    pool.run((num_rows() + kRowsPerTask - 1) / kRowsPerTask, [&](long task, int thread) {
      const long first = task * kRowsPerTask;
      for (long row = first; row < first + kRowsPerTask && row < num_rows(); row++) body(row, thread);
    });
  }

  Pool pool;
  std::vector<ThreadScratch> scratch;
  Model model{};
  std::vector<Row> rows;
  Scratch<uint16_t> encoded;  // a matrix product's input
  Scratch<float> encoded_scales;
  std::vector<int> attention_order, attention_groups;
};

}  // namespace headrace
