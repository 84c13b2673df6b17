// The packed layout of a weight matrix.
//
// A strip is kLanes outputs, and a panel is four strips. Strip j of every panel lies in quarter j
// of the memory, so a pass over the panels reads four sequential streams, which one core pulls
// from memory faster than a single stream.
#pragma once

#include "compact.h"
#include "pass.h"

namespace headrace {

constexpr int kPanelStrips = 4, kPanelOutputs = kPanelStrips * kLanes;

// The strips of a panel.
struct Strips {
  char* first;
  long gap;

  char* operator[](int v) const { return first + v * gap; }
};

inline Strips panel_strips(const Matrix& matrix, long panel, long strip_bytes) {
  return {matrix.data + panel * strip_bytes, matrix.outputs / kPanelOutputs * strip_bytes};
}

inline char* find_strip(const Matrix& matrix, long output, long strip_bytes) {
  return panel_strips(matrix, output / kPanelOutputs, strip_bytes)[output / kLanes % kPanelStrips];
}

// A matrix of 16-bit weights. Unless it is compact, a strip is [inputs / 2][kLanes][2].
template <class Format>
struct Packed {
  using Stored = typename Format::Stored;

  const Matrix& matrix;

  char* strip_of(long output) const { return find_strip(matrix, output, matrix.inputs * kLanes * (matrix.is_compact() ? 3 : 4) / 2); }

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

// One row in float32, padded with zeros to `size`.
inline void widen_row(const char* row, long bytes, bool is_bfloat16, float* out, long size) {
  const long count = bytes / (is_bfloat16 ? 2 : 4);
  if (is_bfloat16) {
    for (long i = 0; i < count; i++) store(out + i, uint32_t{load<uint16_t>(row + 2 * i)} << 16);
  } else {
    std::memcpy(out, row, bytes);
  }
  std::fill(out + count, out + size, 0.0f);
}

// Packs these `rows` of the weights as the outputs from `first` on. `first` and `count` are multiples of kLanes.
template <class Format>
void pack(Step& step, const Matrix& matrix, const Codes& weights, const int32_t* rows, long first, long count) {
  step.team.run(count / kLanes, [&](long strip) {
    uint16_t* encoded = step.own.halves.reserve(matrix.inputs);
    float* widened = step.own.floats.reserve(kLanes * matrix.inputs);
    for (long lane = 0; lane < kLanes; lane++) {
      const char* row = weights.data + rows[strip * kLanes + lane] * weights.stride;
      widen_row(row, weights.row_bytes, weights.is_bfloat16, widened + lane * matrix.inputs, matrix.inputs);
    }
    Packed<Format>{matrix}.write(first + strip * kLanes, widened, kLanes, encoded);
  });
}

}  // namespace headrace
