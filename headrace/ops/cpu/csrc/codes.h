// The codes of weights: how each is stored, and what it is multiplied as.
//
// A code reads a unit of a strip as kSteps vectors of weights, and each of those meets four bytes of an
// encoded row. A quantized weight's value is (what is read - kOffset) * kFactor.
#pragma once

#include <array>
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

// Two int16 weights in each lane, times two int16 activations. The sums of a span are exact.
struct SpanPairDot : PairDot<Int16> {
  static constexpr int kTileRows = kMostTileRows;
  static constexpr bool kHasSpans = true;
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

// FP8 is multiplied in 16-bit fixed point, as plain weights are. A weight stays one byte, but is recoded
// at load: the low nibble picks a size and the high one a signed power of two. Their products are all
// integers of four significant bits up to kLargest, so only the smallest weights of a row are rounded,
// by at most 1/16,384 of its largest.
struct Fp8Code {
  using Dot = SpanPairDot;
  static constexpr int kSteps = 2, kUnitBytes = sizeof(Words);
  static constexpr float kOffset = 0, kFactor = 1.0f / 32;
  static constexpr int kLargest = 240 * 64, kMostDoublings = 4;  // after which no weight is rounded
  static constexpr uint8_t kSizes[] = {1, 3, 5, 7, 9, 11, 13, 15, 128, 144, 160, 176, 192, 208, 224, 240};

  using Recoding = std::array<uint8_t, 256>;

  static Words read(const char* unit, int step) {
    const Words codes = load<Words>(unit), sizes = look_up_bytes(kSizes, codes & 0x0f0f0f0fu);
    return dot_bytes(sizes & (step ? 0xff00ff00u : 0x00ff00ffu), signed_powers((codes >> 4) & 0x0f0f0f0fu));
  }

  // A lane's even bytes are its first step.
  static void write(char* unit, Words codes) {
    store(unit, (codes & 0xff0000ffu) | ((codes & 0xff00u) << 8) | ((codes >> 8) & 0xff00u));
  }

  // Recodes a row of E4M3, doubled as often as its largest weight allows. Returns what undoes the doubling.
  static float recode(const uint8_t* row, long size, uint8_t* out) {
    static const auto recodings = make_recodings();
    uint8_t largest = 0;
    for (long i = 0; i < size; i++) largest = std::max<uint8_t>(largest, row[i] & 127);
    const int doublings = std::min(15 - largest / 8, kMostDoublings);
    const Recoding& recoding = recodings[doublings];
    for (long i = 0; i < size; i++) out[i] = recoding[row[i]];
    return std::ldexp(1.0f, -doublings);
  }

 private:
  static std::array<Recoding, kMostDoublings + 1> make_recodings() {
    constexpr int kZero = 7 << 4;
    std::array<Recoding, kMostDoublings + 1> recodings;
    for (int doublings = 0; doublings <= kMostDoublings; doublings++) {
      for (int bits = 0; bits < 128; bits++) {
        const float value = bits < 8 ? std::ldexp(bits, -9) : std::ldexp(8 + bits % 8, bits / 8 - 10);
        const float wanted = std::nearbyint(std::ldexp(value / kFactor, doublings));
        int code = 0;
        while (code < kZero && kSizes[code % 16] * kSignedPowers[code / 16] != wanted) code++;
        recodings[doublings][bits] = code, recodings[doublings][bits + 128] = code + 128;
      }
    }
    return recodings;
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
