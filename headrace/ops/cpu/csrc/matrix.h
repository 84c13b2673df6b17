// The packed layout of a weight matrix.
//
// A strip is kLanes outputs, stored [inputs / 2][kLanes][2]. A panel is four strips. Strip j of
// every panel lies in quarter j of the memory, so a pass over the panels reads four sequential
// streams, which one core pulls from memory faster than a single stream.
#pragma once

#include "formats.h"
#include "step.h"

namespace headrace {

constexpr int kPanelStrips = 4, kPanelOutputs = kPanelStrips * kLanes;

template <class Format>
struct Packed {
  using Stored = typename Format::Stored;
  static constexpr long kPairBytes = 2 * kLanes * sizeof(Stored);

  const Matrix& matrix;

  long num_panels() const { return matrix.outputs / kPanelOutputs; }
  long strip_bytes() const { return matrix.inputs / 2 * kPairBytes; }
  char* strip(long panel, int j) const { return matrix.data + (j * num_panels() + panel) * strip_bytes(); }

  Stored& at(long output, long input) const {
    auto* first = reinterpret_cast<Stored*>(strip(output / kPanelOutputs, output / kLanes % kPanelStrips));
    return first[(input / 2 * kLanes + output % kLanes) * 2 + input % 2];
  }
};

// Packs float32 [count, matrix.inputs] as the outputs from `first` on, a multiple of kLanes.
template <class Format>
void pack(Step& step, const Matrix& matrix, const float* weights, long first, long count) {
  step.pool.run(divide_up(count, kLanes), [&](long strip, int thread) {
    uint16_t* encoded = step.scratch[thread].halves.reserve(matrix.inputs);
    for (long row = strip * kLanes; row < std::min(count, (strip + 1) * kLanes); row++) {
      matrix.scales[first + row] = encode<Format>(weights + row * matrix.inputs, matrix.inputs, encoded);
      auto* to = &Packed<Format>{matrix}.at(first + row, 0);
      for (long i = 0; i < matrix.inputs; i++) {
        to[i / 2 * 2 * kLanes + i % 2] = static_cast<typename Format::Stored>(encoded[i]);
      }
    }
  });
}

// Reads embeddings out of a packed matrix, so that tied weights are in memory once.
template <class Format>
void embed(Step& step, const Op& op, const Batch& batch) {
  const long size = step.model.hidden_size;
  step.for_each_row([&](long row, int) {
    float* out = op.output + row * op.output_stride;
    const long id = batch.token_ids[row];
    std::fill(out + size, out + op.output_stride, 0.0f);
    if (id < 0) {
      std::copy_n(batch.embeddings + (-1 - id) * size, size, out);
      return;
    }
    const auto* from = &Packed<Format>{op.matrix}.at(id, 0);
    for (long i = 0; i < size; i++) out[i] = Format::value(from[i / 2 * 2 * kLanes + i % 2]) * op.matrix.scales[id];
  });
}

}  // namespace headrace
