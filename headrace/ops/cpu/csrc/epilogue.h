// What becomes of a product's sums: their scales, the bias, then the activation or the residual.
#pragma once

#include "matrix.h"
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
  const float* row_scales;
  const float *scales = nullptr, *bias = nullptr;  // by column

  // One panel of some rows.
  [[gnu::noinline]] void write(const Floats* sums, long first, long count, long column) const {
    const Results own = *this;  // which no store can change
    float* out = output[first] + (epilogue.gated ? column / 2 : column);
    for (long row = first; row < first + count; row++, sums += kPanelStrips, out += own.output.stride) {
      Floats values[kPanelStrips];
      unrolled<kPanelStrips>([&](int v) {
        values[v] = sums[v];
        if (own.scales) values[v] *= load<Floats>(own.scales + column + v * kLanes) * own.row_scales[row];
        if (own.bias) values[v] += load<Floats>(own.bias + column + v * kLanes);
        if (own.epilogue.cap) values[v] = soft_cap(values[v], own.epilogue.cap);
        if (own.epilogue.adds) values[v] += load<Floats>(out + v * kLanes);
      });
      if (own.epilogue.gated) {
        unrolled<2>([&](int v) { store(out + v * kLanes, activate(values[2 * v], values[2 * v + 1], own.epilogue.activation)); });
      } else {
        unrolled<kPanelStrips>([&](int v) { store(out + v * kLanes, values[v]); });
      }
    }
  }
};

}  // namespace headrace
