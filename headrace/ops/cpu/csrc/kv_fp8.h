// Keys and values in a byte each. Fp8<Format> rounds to E4M3's numbers, under a scale that makes a head's
// largest 448, and orders their bits so that they widen to Format in few instructions.
#pragma once

#include "formats.h"

namespace headrace {

// What the even bytes of a vector stand for, and what the odd ones do.
struct Widened {
  Words even, odd;
};

inline float fp8_scale(const float* x, int size, float largest_number) {
  Floats peak{};
  for (int i = 0; i < size; i += kLanes) peak = larger(absolute(load<Floats>(x + i)), peak);
  return std::max(largest(peak) / largest_number, 1e-30f);
}

// 8 * e + m of the nearest (1 + m / 8) * 2^(least_exponent + e) to |x|, or 0 below those.
inline Ints fp8_magnitude(Floats x, int least_exponent) {
  const Ints bits = (Ints)absolute(x);
  const Ints magnitude = ((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20) - 8 * (127 + least_exponent);
  return magnitude > 0 ? magnitude : 0;
}

inline Halves fp8_with_sign(Ints code, Floats x) {
  return __builtin_convertvector((Words)code | ((Words)x >> 31 << 7), Halves);
}

template <class Format>
struct Fp8;

// E4M3's own bits, but with no subnormals: nothing is nearer to zero than 1/57,344 of the largest.
template <>
struct Fp8<Bfloat16> {
  using Query = Bfloat16;

  static float scale(const float* x, int size) { return fp8_scale(x, size, 448.0f); }
  static Halves narrow(Floats x) { return fp8_with_sign(fp8_magnitude(x, -7), x); }
  static Widened widen(Words codes) { return {from_high_bytes(codes << 8), from_high_bytes(codes)}; }

 private:
  static Words from_high_bytes(Words pairs) {
    using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
    return ((Words)((Signed)pairs >> 4) & 0x87f087f0u) + (120u << 7) * 0x10001u;
  }
};

// 32 times E4M3's number, as the product of two bytes: the high four bits choose a signed power of two,
// and the low four a significand, which may be times 16. What is under 1/3,584 of the largest becomes zero.
template <>
struct Fp8<Int16> {
  static constexpr float kPeak = 32 * 448.0f;

  // Any of a key's numbers can be kPeak, so it is the sum of a query's that keeps a product inside int32.
  struct Query : Int16 {
    static constexpr float kSum = 148000.0f;  // 2^31 / kPeak, less room for rounding

    static float scale(const float* x, int size) {
      Floats sum{};
      for (int i = 0; i < size; i += kLanes) sum += absolute(load<Floats>(x + i));
      return std::max(total(sum) / kSum, fp8_scale(x, size, Int16::kPeak));
    }
  };

  static float scale(const float* x, int size) { return fp8_scale(x, size, kPeak); }

  static Halves narrow(Floats x) {
    const Ints magnitude = fp8_magnitude(x, 3), shift = magnitude >> 3;
    const Ints code = (shift > 6 ? (shift - 4) << 4 | 8 : shift << 4) | (magnitude & 7);
    return fp8_with_sign(absolute(x) < 4.0f ? 0x70 : code, x);
  }

  static Widened widen(Words codes) {
    static constexpr uint8_t kSignificands[] = {8, 9, 10, 11, 12, 13, 14, 15, 128, 144, 160, 176, 192, 208, 224, 240};
    const Words significands = look_up_bytes(kSignificands, codes & 0x0f0f0f0fu);
    const Words powers = signed_powers(codes >> 4 & 0x0f0f0f0fu);
    return {dot_bytes(significands & 0x00ff00ffu, powers), dot_bytes(significands & 0xff00ff00u, powers)};
  }
};

}  // namespace headrace
