// The codes of quantized weights: how each is stored, and what it is multiplied as.
//
// A unit is one vector of a strip's codes. It is read as kSteps vectors of weights, and each of those
// meets four bytes of a row of activations. A weight's value is (what is read - kOffset) * kFactor.
#pragma once

#include "interface.h"
#include "vector.h"

namespace headrace {

// Four unsigned bytes in each lane, times four int8 activations. The sums are exact.
struct ByteDot {
  using Sum = Ints;
  static constexpr int kStepInputs = 4;

  static Sum add(Sum sum, Words weights, Words inputs) { return dot_quads(sum, weights, inputs); }
  static Floats value(Sum sum) { return to_floats(sum); }
};

// The same for weights so small that the sums of a span fit 16 bits.
struct SmallDot {
  using Sum = Ints;
  static constexpr int kStepInputs = 4;

  static Sum add(Sum sum, Words weights, Words inputs) { return dot_small_quads(sum, weights, inputs); }
  static Floats value(Sum sum) { return to_floats(small_total(sum)); }
};

struct FloatDot {
  using Sum = Floats;
  static constexpr int kStepInputs = 1;

  static Sum add(Sum sum, Words weights, Words inputs) { return multiply_add((Floats)weights, (Floats)inputs, sum); }
  static Floats value(Sum sum) { return sum; }
};

// Weights that are stored as they are multiplied, Steps vectors to a unit.
template <class Arithmetic, int Steps>
struct Expanded {
  using Dot = Arithmetic;
  static constexpr int kSteps = Steps, kUnitBytes = Steps * sizeof(Words);

  static Words read(const char* unit, int step) { return load<Words>(unit + step * sizeof(Words)); }
};

// Each code's write() takes, in each lane, four bytes of that output's row as ops/quantized.py packs it.

struct Int8Code : Expanded<ByteDot, 1> {
  static constexpr float kOffset = 128, kFactor = 1;

  static void write(char* unit, Words codes) { store(unit, codes ^ 0x80808080u); }
};

// A lane's low nibbles are its first four inputs, and the high ones the next four.
struct Int4Code {
  using Dot = SmallDot;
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
