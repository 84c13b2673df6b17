// A matrix of its own for each head, by which latent attention enters and leaves the latent space.
#pragma once

#include "product.h"

namespace headrace {

struct PerHeadOp {
  Rows input, output;
  Matrix matrices;  // of all heads, whose outputs follow each other
  int32_t num_heads;
  int32_t num_passed;  // how many of a head's first numbers go through unchanged
};

// A task is one head of a block of rows. It encodes and multiplies them in its own memory.
template <class Format>
void linear_per_head(Pass& pass, const PerHeadOp& op) {
  constexpr long kBlockRows = 48;
  const int inputs = op.matrices.inputs, outputs = op.matrices.outputs / op.num_heads;
  const int input_size = op.input.size / op.num_heads, output_size = op.output.size / op.num_heads;
  const long blocks = divide_up(pass.num_rows(), kBlockRows), panels = outputs / kPanelOutputs;
  const long stride = encoded_stride(op.matrices);

  pass.apply_deferred();
  pass.team.run(op.num_heads * blocks, [&](long task) {
    const long head = task / blocks, first = task % blocks * kBlockRows;
    const long rows = std::min(kBlockRows, pass.num_rows() - first);
    float* padded = pass.own.floats.reserve(inputs + kBlockRows * (outputs + 1 + stride / 2));
    const Rows results{padded + inputs, outputs, output_size - op.num_passed};
    float* scales = results[kBlockRows];
    const Encoded encoded{reinterpret_cast<uint16_t*>(scales + kBlockRows), stride, scales};

    std::fill_n(padded, inputs, 0.0f);
    for (long row = 0; row < rows; row++) {
      const float* x = op.input[first + row] + head * input_size;
      std::copy_n(x, op.num_passed, op.output[first + row] + head * output_size);
      std::copy(x + op.num_passed, x + input_size, padded);
      scales[row] = encode<Format>(padded, inputs, encoded[row]);
    }
    const Product<Format> product(pass.own, op.matrices, encoded, results, {}, head * panels);
    for (long panel = 0; panel < panels; panel++) product.multiply_panel(panel, 0, rows);
    for (long row = 0; row < rows; row++) {
      std::copy_n(results[row], results.size, op.output[first + row] + head * output_size + op.num_passed);
    }
  });
}

}  // namespace headrace
