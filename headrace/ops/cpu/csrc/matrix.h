// The packed layout of a weight matrix.
//
// A strip is kLanes outputs, stored [inputs / 2][kLanes][2]. A panel is four strips. Strip j of
// every panel lies in quarter j of the memory, so a pass over the panels reads four sequential
// streams, which one core pulls from memory faster than a single stream.
#pragma once

#include "compact.h"
#include "pass.h"

namespace headrace {

constexpr int kPanelStrips = 4, kPanelOutputs = kPanelStrips * kLanes;

// The strips of a panel.
struct Strips {
  const char* first;
  long gap;

  const char* operator[](int v) const { return first + v * gap; }
};

template <class Format>
struct Packed {
  using Stored = typename Format::Stored;
  static constexpr long kPairBytes = 2 * kLanes * sizeof(Stored);

  const Matrix& matrix;

  long num_panels() const { return matrix.outputs / kPanelOutputs; }
  long plain_strip_bytes() const { return matrix.inputs / 2 * kPairBytes; }
  long strip_bytes() const { return matrix.is_compact() ? plain_strip_bytes() / 4 * 3 : plain_strip_bytes(); }
  char* strip(long panel, int j) const { return matrix.data + (j * num_panels() + panel) * strip_bytes(); }
  char* strip_of(long output) const { return strip(output / kPanelOutputs, output / kLanes % kPanelStrips); }

  // The strip that begins at `output`, from `count` rows of weights. Its other lanes stay zero.
  void write(long output, const float* weights, long count, uint16_t* scratch) const {
    if (matrix.is_compact()) return write_compact(output, weights, count);
    char* to = strip_of(output);
    for (long lane = 0; lane < count; lane++) {
      matrix.scales[output + lane] = encode<Format>(weights + lane * matrix.inputs, matrix.inputs, scratch);
      for (long i = 0; i < matrix.inputs; i++) at(to, lane, i) = static_cast<Stored>(scratch[i]);
    }
  }

  void write_compact(long output, const float* weights, long count) const {
    const float* rows[kLanes];
    Floats inverses{};
    for (long lane = 0; lane < kLanes; lane++) rows[lane] = weights + lane % count * matrix.inputs;
    for (long lane = 0; lane < count; lane++) {
      inverses[lane] = 1.0f / (matrix.scales[output + lane] = Compact::scale(rows[lane], matrix.inputs));
    }
    char* unit = strip_of(output);
    for (long first = 0; first < matrix.inputs; first += Compact::kUnitInputs, unit += Compact::kUnitBytes) {
      Compact::write(unit, [&](int input) {
        Floats values;
        for (int lane = 0; lane < kLanes; lane++) values[lane] = rows[lane][first + input];
        return values * inverses;
      });
    }
  }

  void read(long output, long size, float* out) const {
    char* from = strip_of(output);
    const long lane = output % kLanes;
    for (long i = 0; i < size; i++) {
      const float value = matrix.is_compact() ? Compact::value(from, lane, i) : Format::value(at(from, lane, i));
      out[i] = value * matrix.scales[output];
    }
  }

  static Stored& at(char* strip, long lane, long input) {
    return reinterpret_cast<Stored*>(strip)[(input / 2 * kLanes + lane) * 2 + input % 2];
  }
};

// Packs float32 [count, matrix.inputs] as the outputs from `first` on, a multiple of kLanes.
template <class Format>
void pack(Step& step, const Matrix& matrix, const float* weights, long first, long count) {
  step.team.run(divide_up(count, kLanes), [&](long strip) {
    uint16_t* encoded = step.own.halves.reserve(matrix.inputs);
    const long row = strip * kLanes;
    Packed<Format>{matrix}.write(first + row, weights + row * matrix.inputs, std::min<long>(kLanes, count - row), encoded);
  });
}

}  // namespace headrace
