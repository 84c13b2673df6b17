// One matrix times every row: a job that norms and encodes the rows, then one that multiplies.
#pragma once

#include "product.h"

namespace headrace {

struct LinearOp {
  Rows input, output;
  Norm norm;
  Matrix matrix;
  Epilogue epilogue;
};

template <class Format>
void linear(Pass& pass, const LinearOp& op) {
  const Encoded inputs{pass.encoded, encoded_stride(op.matrix), pass.encoded_scales};
  pass.for_each_row([&](long row) {
    inputs.scales[row] = encode_row<Format>(pass.own, op.input[row], op.input.size, op.norm, op.matrix, op.matrix.order, inputs[row]);
  });
  const Product<Format> product(pass.own, op.matrix, inputs, op.output, op.epilogue);
  const long rows = pass.num_rows(), panels = product.num_panels(), block_rows = product.block_rows(rows);
  pass.team.run(divide_up(rows, block_rows) * panels, [&](long task) {
    const long first = task / panels * block_rows;
    product.multiply_panel(task % panels, first, std::min(block_rows, rows - first));
  });
}

}  // namespace headrace
