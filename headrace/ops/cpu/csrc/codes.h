// The codes of weights: how each is stored, and what it is multiplied as.
//
// A code reads a unit of a strip as kSteps vectors of weights, and each of those meets four bytes of an
// encoded row. A quantized weight's value is (what is read - kOffset) * kFactor.
#pragma once

#include <type_traits>

#include "formats.h"
#include "interface.h"

namespace headrace {

constexpr int kMostTileRows = kLanes > 4 ? 6 : 3;  // more of the portable tiles would only slow the build

// Two 16-bit weights in each lane, times two activations. The sums run through the whole row.
template <class Format>
struct PairDot {
  using Sum = typename Format::Sum;
  static constexpr int kStepInputs = 2, kTileRows = Format::kTileRows;
  static constexpr bool kHasSpans = false;

  static Sum add(Sum sum, Words weights, Words inputs) { return Format::dot(sum, inputs, weights); }
  static Floats value(Sum sum) { return Format::value(sum); }
};

// Four bytes in each lane, times four int8 activations. The sums of a span are exact.
struct ByteDot {
  using Sum = Ints;
  static constexpr int kStepInputs = 4, kTileRows = kLanes == 8 ? 5 : kMostTileRows;  // AVX2 needs a register more
  static constexpr bool kHasSpans = true;

  static Sum add(Sum sum, Words weights, Words inputs) { return dot_quads(sum, weights, inputs); }
  static Floats value(Sum sum) { return to_floats(sum); }
};

// The same, with an instruction less, for weights so small that the sums of a span fit 16 bits.
struct ShortDot : ByteDot {
  static constexpr int kTileRows = kMostTileRows;

  static Sum add(Sum sum, Words weights, Words inputs) { return dot_small_quads(sum, weights, inputs); }
  static Floats value(Sum sum) { return to_floats(small_total(sum)); }
};

// For INT8 without groups, whose offset is taken off as an integer and whose spans need no scale of the weights.
struct UngroupedDot : ByteDot {};

using NibbleDot = std::conditional_t<kBytePairsSaturate, ShortDot, ByteDot>;

struct FloatDot {
  using Sum = Floats;
  static constexpr int kStepInputs = 1, kTileRows = kMostTileRows;
  static constexpr bool kHasSpans = true;

  static Sum add(Sum sum, Words weights, Words inputs) { return multiply_add((Floats)weights, (Floats)inputs, sum); }
  static Floats value(Sum sum) { return sum; }
};

// Weights that lie as they are multiplied.
template <class Arithmetic>
struct Expanded {
  using Dot = Arithmetic;
  static constexpr int kSteps = 2, kUnitBytes = kSteps * sizeof(Words);

  static Words read(const char* unit, int step) { return load<Words>(unit + step * sizeof(Words)); }
};

// A quantized code's write() stores one vector. Each lane has four bytes of its output's row, as
// ops/quantized.py packs them.

struct Int8Code : Expanded<ByteDot> {
  static constexpr float kOffset = std::is_signed_v<QuadByte> ? 0 : 128, kFactor = 1;

  static void write(char* unit, Words codes) { store(unit, kOffset == 0 ? codes : codes ^ 0x80808080u); }
};

// A lane's low nibbles are its first four inputs, and the high ones the next four.
struct Int4Code {
  using Dot = NibbleDot;
  static constexpr int kSteps = 2, kUnitBytes = sizeof(Words);
  static constexpr float kOffset = 8, kFactor = 1;

  static Words read(const char* unit, int step) { return (load<Words>(unit) >> (4 * step)) & 0x0f0f0f0fu; }

  static void write(char* unit, Words codes) {
    Words nibbles{};
    for (int i = 0; i < 8; i++) nibbles |= ((codes >> (4 * i)) & 15) << (i % 4 * 8 + i / 4 * 4);
    store(unit, nibbles);
  }
};

// Doubled, its values are small integers.
struct Fp4Code : Int4Code {
  static constexpr float kOffset = 12, kFactor = 0.5f;

  static Words read(const char* unit, int step) {
    static constexpr uint8_t kValues[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up_bytes(kValues, Int4Code::read(unit, step));
  }
};

// A unit is [4 inputs][kLanes]. Its values span 18 bits, too many for int16, so it is multiplied as float32.
struct Fp8Code {
  using Dot = FloatDot;
  static constexpr int kSteps = 4, kUnitBytes = sizeof(Words);
  static constexpr float kOffset = 0, kFactor = 256;

  // With a zero before its exponent, a code is the float16 of a 256th of its value, subnormals included.
  static Words read(const char* unit, int step) {
    const Words halves = (Words)((Shorts)widen_int8(unit + step / 2 * 2 * kLanes) << 7) & 0xbf80bf80u;
    return (Words)from_float16(half_of(halves, step % 2));
  }

  static void write(char* unit, Words codes) {
    for (int step = 0; step < kSteps; step++) store_low_bytes(unit + step * kLanes, codes >> (8 * step));
  }
};

template <class Code>
constexpr int kUnitInputs = Code::kSteps * Code::Dot::kStepInputs;

template <class Body>
inline auto with_code(Storage storage, Body body) {
  if (storage == kInt8) return body(Int8Code{});
  if (storage == kFp8) return body(Fp8Code{});
  return storage == kInt4 ? body(Int4Code{}) : body(Fp4Code{});
}

}  // namespace headrace
