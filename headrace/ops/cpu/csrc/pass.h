// One thread's view of a forward pass.
//
// An operation that only maps each row to itself is not a job of its own. It is deferred, and done to
// a row by the next job that walks the rows, so it costs no barrier. Every kernel therefore begins
// with for_each_row() or apply_deferred().
#pragma once

#include "step.h"

namespace headrace {

class Pass : public Step {
 public:
  // Each thread lists the rows for itself, from a table that no task of a pass changes.
  Pass(const Step& step, const Table& table, const Batch& batch) : Step(step), table(table), batch(batch) {
    own.rows.clear();
    forget_plans();
    for (const Run* run = batch.runs; run < batch.runs + batch.num_runs; run++) {
      const int start = table.states[run->slot].length + run->offset;
      const char* adapter = table.adapter_of(run->slot);
      for (int position = start; position < start + run->count; position++) {
        const bool writes = position >= run->first_unwritten;
        own.rows.push_back({run->slot, position, table.token_at(run->slot, position), writes, nullptr, nullptr, adapter});
      }
    }
    for (long i = 0; i < batch.num_embedded; i++) {
      own.rows[batch.embedded_rows[i]].embedding = batch.embeddings + i * batch.embedding_size;
    }
    for (long i = 0; i < batch.num_placed; i++) own.rows[batch.placed_rows[i]].place = batch.places + 3 * i;
  }

  // Whenever the rows change.
  void forget_plans() {
    own.attention_plans.clear();
    own.lora_plan.starts.clear();
  }

  long num_rows() const { return static_cast<long>(own.rows.size()); }
  const Row& row(long index) const { return own.rows[index]; }

  // The block in which a cache has a position of this row's sequence.
  long block(const Cache& cache, const Row& row, int position) const {
    return table.blocks_of(cache.group, row.slot)[position / kBlockSize];
  }

  // Calls body(row) for each row. A few rows are not worth sharing out.
  template <class Body>
  void for_each_row(const Body& body) {
    constexpr long kRowsPerTask = 4;
    team.run(divide_up(num_rows(), kRowsPerTask), [&](long task) {
      const long first = task * kRowsPerTask;
      for (long row = first; row < first + kRowsPerTask && row < num_rows(); row++) {
        for (int i = 0; i < num_deferred_; i++) apply(deferred_[i], row);
        body(row);
      }
    });
    num_deferred_ = 0;
  }

  void defer(const Op& op) {
    if (num_deferred_++ == 0) deferred_ = &op;
  }

  [[gnu::noinline]] void apply_deferred() {
    if (num_deferred_) for_each_row([](long) {});
  }

  const Table& table;
  const Batch& batch;

 private:
  void apply(const Op& op, long row);  // in rowwise.h

  const Op* deferred_ = nullptr;  // the first of them; they follow each other in the program
  int num_deferred_ = 0;
};

}  // namespace headrace
