// The 16-bit formats of attention and of unquantized matrices. Each multiplies pairs of neighbours along
// the summed axis, so both share one memory layout and one tile.
#pragma once

#include <algorithm>
#include <cmath>

#include "vector.h"

namespace headrace {

struct Bfloat16 {
  using Sum = Floats;
  using Stored = uint16_t;
  static constexpr bool kScaled = false;
  // A tile has up to kTileRows rows. It is four vectors wide up to kWideRows rows, else two.
  static constexpr int kTileRows = kFastBfloat16 ? 6 : 4;
  static constexpr int kWideRows = kRegisters == 32 ? kTileRows : 1;

  static Words read(const char* from) { return load<Words>(from); }
  static Sum dot(Sum sum, Words a, Words b) { return dot_bfloat16(sum, a, b); }
  static Floats value(Sum sum) { return sum; }
  static float value(Stored x) {
    const uint32_t bits = uint32_t{x} << 16;
    return load<float>(&bits);
  }
  static Halves narrow(Floats x) {
    const Words bits = (Words)x;
    return __builtin_convertvector((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16, Halves);
  }
  static float scale(const float*, int) { return 1.0f; }
};

// 16-bit fixed point with one scale per row, for CPUs that multiply int16 pairs but not bfloat16
// pairs. A row is scaled to a length of at most kLength, so by Cauchy-Schwarz no dot product
// leaves int32, and every sum is exact.
struct Int16 {
  using Sum = Ints;
  using Stored = int16_t;
  static constexpr bool kScaled = true;
  static constexpr int kTileRows = 6;
  static constexpr int kWideRows = kRegisters == 32 ? kTileRows : 2;
  static constexpr float kLength = 46000.0f;  // sqrt(2^31), less room for rounding
  static constexpr float kPeak = 32000.0f;

  static Words read(const char* from) { return load<Words>(from); }
  static Sum dot(Sum sum, Words a, Words b) { return dot_int16(sum, a, b); }
  static Floats value(Sum sum) { return to_floats(sum); }
  static float value(Stored x) { return x; }
  static Halves narrow(Floats x) { return __builtin_convertvector((Words)(x + kRounder), Halves); }
  static float scale(const float* x, int size) {
    Floats squares{}, peak{};
    for (int i = 0; i < size; i += kLanes) {
      const Floats v = load<Floats>(x + i);
      squares = multiply_add(v, v, squares);
      peak = larger(absolute(v), peak);
    }
    // The length comes first, so that a NaN carries through.
    return std::max({std::sqrt(total(squares)) / kLength, largest(peak) / kPeak, 1e-30f});
  }
};

// Writes `size` values (a multiple of kLanes) as 16-bit numbers. Returns the scale to read them by.
template <class Format>
inline float encode(const float* x, int size, uint16_t* out) {
  const float scale = Format::scale(x, size), inverse = 1.0f / scale;
  for (int i = 0; i < size; i += kLanes) store(out + i, Format::narrow(load<Floats>(x + i) * inverse));
  return scale;
}

// In the order of DTYPES in native.py.
enum FormatId : int32_t { kBfloat16, kInt16 };

template <class Body>
inline auto with_format(int32_t id, Body body) {
  return id == kBfloat16 ? body(Bfloat16{}) : body(Int16{});
}

}  // namespace headrace
