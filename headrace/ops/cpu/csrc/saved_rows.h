// A cache with a float32 row for each position, which only the next position reads.
#pragma once

#include "pass.h"

namespace headrace {

struct SavedRowsOp {
  Rows rows;
  Cache cache;
};

inline float* saved_row(const Pass& pass, const SavedRowsOp& op, const Row& row, int position) {
  const long place = pass.block(op.cache, row, position) * kBlockSize + position % kBlockSize;
  return reinterpret_cast<float*>(op.cache.data) + place * op.rows.size;
}

inline void save(Pass& pass, const SavedRowsOp& op) {
  pass.for_each_row([&](long index) {
    const Row& row = pass.row(index);
    if (row.writes) std::copy_n(op.rows[index], op.rows.size, saved_row(pass, op, row, row.position));
  });
}

inline void previous(Pass& pass, const SavedRowsOp& op) {
  pass.for_each_row([&](long index) {
    const Row& row = pass.row(index);
    if (row.position == 0) {
      std::fill_n(op.rows[index], op.rows.size, 0.0f);
    } else {
      std::copy_n(saved_row(pass, op, row, row.position - 1), op.rows.size, op.rows[index]);
    }
  });
}

}  // namespace headrace
