// Reads embeddings out of a packed matrix, so that tied weights are in memory once.
#pragma once

#include "quantized_matrix.h"

namespace headrace {

struct EmbedOp {
  Rows output;
  Matrix matrix;
  float scale;
};

template <class Format>
void embed(Pass& pass, const EmbedOp& op) {
  pass.for_each_row([&](long row) {
    float* out = op.output[row];
    const long id = std::min(pass.row(row).token_id, op.matrix.outputs - 1), size = op.output.size;
    if (op.matrix.is_quantized()) {
      with_code(op.matrix.storage, [&](auto code) { QuantizedMatrix<decltype(code)>{op.matrix}.read_row(id, size, out); });
    } else {
      Packed<Format>{op.matrix}.read(id, size, out);
    }
    for (long i = 0; i < size; i++) out[i] *= op.scale;
  });
}

}  // namespace headrace
