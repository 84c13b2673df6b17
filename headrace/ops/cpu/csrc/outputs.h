// Drops all but a batch's output rows.
#pragma once

#include "pass.h"

namespace headrace {

// Calls move(from, to) for each output row, and returns how many there are.
template <class Move>
long for_each_output(const Batch& batch, const Move& move) {
  long end = 0, to = 0;
  for (const Run* run = batch.runs; run < batch.runs + batch.num_runs; run++) {
    end += run->count;
    for (long from = end - run->num_outputs; from < end; from++) move(from, to++);
  }
  return to;
}

struct MoveOutputsOp {
  Rows rows;
};

// To the front of one buffer.
inline void move_outputs(Pass& pass, const MoveOutputsOp& op) {
  pass.apply_deferred();
  pass.team.run(1, [&](long) {
    for_each_output(pass.batch, [&](long from, long to) {
      if (from != to) std::copy_n(op.rows[from], op.rows.size, op.rows[to]);
    });
  });
}

// Forgets the other rows, once every buffer has been moved.
inline void keep_outputs(Pass& pass) {
  pass.apply_deferred();
  auto& rows = pass.own.rows;
  rows.resize(for_each_output(pass.batch, [&](long from, long to) { rows[to] = rows[from]; }));
  pass.forget_plans();
}

}  // namespace headrace
