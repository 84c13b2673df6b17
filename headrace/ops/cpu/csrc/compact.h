// Int16 weights in 12 bits each, for a checkpoint in bfloat16. Decoding one stream is bound by memory,
// so a quarter fewer bytes is a third more speed.
//
// Such a weight has 8 significant bits. Under a scale that is a power of two, its fixed-point value
// is therefore a byte times +-2^e, with e from 0 to 6: a byte and a four-bit code, with nothing lost.
// A unit holds four pairs of a strip in three vectors: the bytes of pairs 0 and 1 in turn, those of
// pairs 2 and 3, and the codes, in the low halves for the first vector and the high for the second.
#pragma once

#include "codes.h"

namespace headrace {

struct Compact {
  using Dot = PairDot<Int16>;
  static constexpr int kSteps = 4, kUnitInputs = 8, kVectorBytes = 4 * kLanes, kUnitBytes = 3 * kVectorBytes;

  static float scale(const float* x, int size) {
    Floats peak{};
    for (int i = 0; i < size; i += kLanes) peak = larger(absolute(load<Floats>(x + i)), peak);
    return std::exp2(std::ceil(std::log2(std::max(Int16::scale(x, size), largest(peak) / (255 << 6)))));
  }

  // Writes one unit. values(input) gives that input's weight in each lane, over the lane's scale.
  template <class Values>
  static void write(char* unit, Values values) {
    Words vectors[3] = {};
    for (int input = 0; input < kUnitInputs; input++) {
      const Floats value = values(input), size = absolute(value);
      Words exponent{};
      for (int e = 0; e < 6; e++) exponent -= (Words)(size >= 255.5f * (1 << e));
      const Floats shifted = (Floats)((Words)size - (exponent << 23));
      const Place place(0, input);
      const int bit = 8 * (place.byte % kVectorBytes);
      vectors[place.byte / kVectorBytes] |= ((Words)(shifted + kRounder) & 255) << bit;
      vectors[2] |= (exponent | ((Words)(value < 0) & 8)) << (bit + int(place.shift));
    }
    std::memcpy(unit, vectors, kUnitBytes);
  }

  static int value(const char* strip, long lane, long input) {
    const Place place(lane, input);
    const int code = strip[place.code] >> place.shift;
    return (static_cast<uint8_t>(strip[place.byte]) << (code & 7)) * (code & 8 ? -1 : 1);
  }

  static Words read(const char* unit, int pair) {
    const Words codes = load<Words>(unit + 2 * kVectorBytes), bytes = load<Words>(unit + pair / 2 * kVectorBytes);
    const Words factors = signed_powers((codes >> (pair / 2 * 4)) & 0x0f0f0f0fu);
    return dot_bytes(bytes & (pair % 2 ? 0xff00ff00u : 0x00ff00ffu), factors);
  }

 private:
  struct Place {
    Place(long lane, long input) : shift(input & 4) {
      const long within = input / kUnitInputs * kUnitBytes + 4 * lane + 2 * (input % 2) + input / 2 % 2;
      byte = within + shift / 4 * kVectorBytes;
      code = within + 2 * kVectorBytes;
    }
    long shift, byte, code;
  };
};

}  // namespace headrace
