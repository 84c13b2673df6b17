// Multiplies a small matrix of each storage in tiles and in vectors, before the tiles are trusted.
#pragma once

#include <random>

#include "product.h"

namespace headrace {

template <class Random>
bool storage_agrees(Storage storage, int group_size) {
  constexpr int kRows = 2 * kAmxRows + 3, kInputs = 576;  // the last tile and the last chunk are ragged
  Random random;
  const auto random_numbers = [&](long count) {
    std::vector<float> numbers(count);
    for (float& number : numbers) number = random() % 2001 / 1000.0f - 1.0f;
    return numbers;
  };
  std::vector<char> weights(2 * kInputs * kPanelOutputs);
  for (char& byte : weights) byte = static_cast<char>(random() >> 8);
  std::vector<float> scales = random_numbers(kInputs / kLeastSpan * kPanelOutputs);

  Matrix matrix{};
  matrix.data = weights.data(), matrix.scales = scales.data(), matrix.storage = storage;
  matrix.outputs = kPanelOutputs, matrix.inputs = kInputs;
  if (group_size) {
    matrix.group_size = group_size, matrix.num_groups = kInputs / group_size, matrix.scale_type = kFloat32Scales;
    matrix.group_scales = reinterpret_cast<const char*>(scales.data());
  }

  Workspace own;
  Scratch<uint16_t> encoded;
  float row_scales[kRows];
  const Encoded inputs{encoded.reserve(kRows * encoded_stride(matrix)), encoded_stride(matrix), row_scales};
  for (int row = 0; row < kRows; row++) {
    row_scales[row] = encode_row<Int16>(own, random_numbers(kInputs).data(), kInputs, Norm{}, matrix, nullptr, inputs[row]);
  }
  const auto multiply = [&](bool uses_amx) {
    std::vector<float> results(kRows * kPanelOutputs);
    own.uses_amx = uses_amx;
    Product<Int16>(own, matrix, inputs, Rows{results.data(), kPanelOutputs, kPanelOutputs}, {}).multiply_panel(0, 0, kRows);
    return results;
  };
  return multiply(true) == multiply(false);
}

template <class Random = std::minstd_rand>
bool amx_agrees() {
  const auto agrees = storage_agrees<Random>;
  return agrees(kPlain, 0) && agrees(kCompact, 0) && agrees(kInt8, 0) && agrees(kInt8, 64) && agrees(kInt4, 64) && agrees(kFp4, 32);
}

}  // namespace headrace
