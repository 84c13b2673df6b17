// What becomes of a product's sums: their scales, the bias, then the activation or the residual.
#pragma once

#include "rowwise.h"
#include "tile.h"

namespace headrace {

struct Epilogue {
  int32_t adds;   // to what the output holds
  int32_t gated;  // whether strips alternate between gate and up, which `activation` joins
  Activation activation;
  float cap;  // results become cap * tanh(x / cap); 0 for none
};

struct Results {
  Rows output;
  Epilogue epilogue;
  const float *scales, *bias;  // by column; either may be null
  const float* row_scales;

  // Two strips of some rows, whose sums lie `stride` vectors apart.
  // Not inlined: a copy in each tile would make the build much slower.
  [[gnu::noinline]] void write(const Floats* sums, long stride, long first, long count, long column) const {
    const Results own = *this;  // which no store can change
    float* out = output[first] + (epilogue.gated ? column / 2 : column);
    for (long row = first; row < first + count; row++, sums += stride, out += own.output.stride) {
      Floats pair[2];
      unrolled<2>([&](int v) {
        pair[v] = sums[v];
        if (own.scales) pair[v] *= load<Floats>(own.scales + column + v * kLanes) * own.row_scales[row];
        if (own.bias) pair[v] += load<Floats>(own.bias + column + v * kLanes);
        if (own.epilogue.cap) pair[v] = soft_cap(pair[v], own.epilogue.cap);
        if (own.epilogue.adds) pair[v] += load<Floats>(out + v * kLanes);
      });
      if (own.epilogue.gated) {
        store(out, activate(pair[0], pair[1], own.epilogue.activation));
      } else {
        unrolled<2>([&](int v) { store(out + v * kLanes, pair[v]); });
      }
    }
  }
};

}  // namespace headrace
