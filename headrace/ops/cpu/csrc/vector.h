// The only file that knows an instruction set, but for amx.h. The kernels use the compiler's vector types.
//
// Everything is built with -ffp-contract=off and fuses only through multiply_add(), so two
// instantiations of one template round alike.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace headrace {

#if defined(__AVX512BF16__)
constexpr int kLanes = 16, kRegisters = 32;
constexpr bool kFastBfloat16 = true, kFastInt16 = true;
#elif defined(__AVX512BW__)
constexpr int kLanes = 16, kRegisters = 32;
constexpr bool kFastBfloat16 = false, kFastInt16 = true;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
constexpr bool kFastBfloat16 = false, kFastInt16 = true;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
constexpr bool kFastBfloat16 = false, kFastInt16 = false;
#else
constexpr int kLanes = 4, kRegisters = 16;
constexpr bool kFastBfloat16 = false, kFastInt16 = false;
#endif

#if defined(__AMX_INT8__) || defined(__AMXINT8__)  // the second is Clang's name, up to version 15
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));

template <class T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline void fetch_line(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // GCC drops calls to a function that only prefetches
}

inline void touch_line(const char* address) { (void)*static_cast<const volatile char*>(address); }

inline Floats splat(float x) { return x - Floats{}; }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
inline Floats absolute(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }
// A NaN in `a` gives `b`.
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

inline Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

// Each 32-bit lane holds two bfloat16 values.
inline Floats low_bfloat16(Words pairs) { return (Floats)(pairs << 16); }
inline Floats high_bfloat16(Words pairs) { return (Floats)(pairs & 0xffff0000u); }

// multiply_add:   a * b + c
// dot_int16:      adds the products of each lane's two int16 pairs to that lane of `sum`
// widen_int8:     reads 2 * kLanes int8 values as int16
// dot_bytes:      for each int16, the sum of the products of its two uint8 in `a` and its two int8 in `b`
// half_of:        the first or the last kLanes of a vector's 16-bit numbers
// widen_halves, from_float16, from_int8, store_low_bytes:  convert kLanes numbers
// any:            whether a comparison held in some lane
#if defined(__AVX512BW__)

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints dot_int16(Ints sum, Words a, Words b) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else
  // Given a plain addition, GCC reorders the sums of an unrolled loop and runs out of registers.
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16((__m512i)a, (__m512i)b)));
  return sum;
#endif
}
inline Words widen_int8(const void* from) { return (Words)_mm512_cvtepi8_epi16(load<__m256i>(from)); }
inline Words dot_bytes(Words a, Words b) { return (Words)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
inline Halves half_of(Words x, int half) {
  return (Halves)(half ? _mm512_extracti32x8_epi32((__m512i)x, 1) : _mm512_castsi512_si256((__m512i)x));
}
inline Words widen_halves(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
inline Floats from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
inline Floats from_int8(const void* from) { return to_floats((Ints)_mm512_cvtepi8_epi32(load<__m128i>(from))); }
inline void store_low_bytes(void* to, Words x) { store(to, _mm512_cvtepi32_epi8((__m512i)x)); }
inline bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0; }

#elif defined(__AVX2__)

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Ints dot_int16(Ints sum, Words a, Words b) {
  // Given a plain addition, GCC reorders the sums of an unrolled loop and runs out of registers.
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
}
inline Words widen_int8(const void* from) { return (Words)_mm256_cvtepi8_epi16(load<__m128i>(from)); }
inline Words dot_bytes(Words a, Words b) { return (Words)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
inline Halves half_of(Words x, int half) {
  return (Halves)(half ? _mm256_extracti128_si256((__m256i)x, 1) : _mm256_castsi256_si128((__m256i)x));
}
inline Words widen_halves(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
inline Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
inline Floats from_int8(const void* from) { return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
inline void store_low_bytes(void* to, Words x) {
  const Words packed = (Words)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  store(to, packed[0] | uint64_t{packed[4]} << 32);
}
inline bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask) != 0; }

#elif defined(__aarch64__)

inline Floats multiply_add(Floats a, Floats b, Floats c) { return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
// The pairs' first numbers, then their second. A tile does this once for each operand, not for each product.
inline int16x8_t unzip_pairs(Words x) {
  return (int16x8_t)vqtbl1q_u8((uint8x16_t)x, uint8x16_t{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15});
}
inline Ints dot_int16(Ints sum, Words a, Words b) {
  const int16x8_t x = unzip_pairs(a), y = unzip_pairs(b);
  return (Ints)vmlal_high_s16(vmlal_s16((int32x4_t)sum, vget_low_s16(x), vget_low_s16(y)), x, y);
}
inline Words widen_int8(const void* from) { return (Words)vmovl_s8(load<int8x8_t>(from)); }
inline Halves half_of(Words x, int half) { return (Halves)(half ? vget_high_u16((uint16x8_t)x) : vget_low_u16((uint16x8_t)x)); }
inline Words widen_halves(Halves x) { return (Words)vmovl_u16((uint16x4_t)x); }
inline Floats from_float16(Halves x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
inline Floats from_int8(const void* from) {
  return to_floats((Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(load<uint32_t>(from))))));
}
inline void store_low_bytes(void* to, Words x) { store(to, ((Words)vqtbl1q_u8((uint8x16_t)x, uint8x16_t{0, 4, 8, 12}))[0]); }
inline bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }

#else

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Ints dot_int16(Ints sum, Words a, Words b) {
  return sum + ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
}
inline Words widen_int8(const void* from) {
  using Narrow = int8_t __attribute__((vector_size(2 * kLanes)));
  return (Words) __builtin_convertvector(load<Narrow>(from), Shorts);
}
inline Halves half_of(Words x, int half) { return (Halves)((Longs)x)[half]; }
inline Words widen_halves(Halves x) { return __builtin_convertvector(x, Words); }
inline Floats from_float16(Halves x) {
  const Words bits = widen_halves(x), size = bits & 0x7fffu;
  const Floats value = size < 0x400u ? to_floats((Ints)size) * 0x1p-24f : (Floats)((size << 13) + (112u << 23));
  return (Floats)((Words)value | (bits & 0x8000u) << 16);
}
inline Floats from_int8(const void* from) {
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  return to_floats(__builtin_convertvector(load<Narrow>(from), Ints));
}
inline void store_low_bytes(void* to, Words x) {
  using Narrow = uint8_t __attribute__((vector_size(kLanes)));
  store(to, __builtin_convertvector(x, Narrow));
}
inline bool any(Ints mask) {
  int32_t bits = 0;
  for (int i = 0; i < kLanes; i++) bits |= mask[i];
  return bits != 0;
}

#endif

#if !defined(__AVX2__)
inline Words dot_bytes(Words a, Words b) {
  const Shorts x = (Shorts)a, y = (Shorts)b;
  return (Words)((x & 255) * ((y << 8) >> 8) + ((x >> 8) & 255) * (y >> 8));
}
#endif

// Replaces each byte, from 0 to 15, with that byte of `table`.
inline Words look_up_bytes(const void* table, Words indices) {
#if defined(__AVX512BW__)
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), (__m512i)indices);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)indices);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8(load<uint8x16_t>(table), (uint8x16_t)indices);
#else
  uint8_t bytes[4 * kLanes];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = static_cast<const uint8_t*>(table)[byte];
  return load<Words>(bytes);
#endif
}

// Turns each byte 8 * s + e into the int8 (-1)^s * 2^e, or into zero where e is 7.
constexpr int8_t kSignedPowers[] = {1, 2, 4, 8, 16, 32, 64, 0, -1, -2, -4, -8, -16, -32, -64, 0};
inline Words signed_powers(Words codes) { return look_up_bytes(kSignedPowers, codes); }

// dot_quads:        adds the products of each lane's four QuadByte in `a` and four int8 in `b` to that lane of `sum`
// dot_small_quads:  the same, where the sums of either pair fit int16; small_total() then gives the lane's sum
// Where kBytePairsSaturate, the sum of a pair's two products must fit int16.
#if defined(__AVX512VNNI__)
using QuadByte = uint8_t;
constexpr bool kBytePairsSaturate = false;
inline Ints dot_quads(Ints sum, Words a, Words b) { return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
#elif defined(__aarch64__)
using QuadByte = int8_t;  // these instructions do not mix signed and unsigned bytes
constexpr bool kBytePairsSaturate = false;
inline Ints dot_quads(Ints sum, Words a, Words b) {
  const int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
#if defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sum, x, y);
#else
  // An activation is never -128, so a pair's sum fits int16.
  return (Ints)vpadalq_s16((int32x4_t)sum, vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y)));
#endif
}
#else
using QuadByte = uint8_t;
constexpr bool kBytePairsSaturate = true;
inline Ints dot_quads(Ints sum, Words a, Words b) { return dot_int16(sum, dot_bytes(a, b), Words{} + 0x10001u); }
#endif

#if defined(__AVX2__)
// With intrinsics, GCC copies every sum in every round of a loop, from one vector type to another.
inline Ints dot_small_quads(Ints sum, Words a, Words b) {
  asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(dot_bytes(a, b)));
  return sum;
}
inline Ints small_total(Ints sum) {
  asm("vpmaddwd %1, %0, %0" : "+v"(sum) : "vm"(Ints{} + 0x10001));
  return sum;
}
#else
inline Ints dot_small_quads(Ints sum, Words a, Words b) { return (Ints)((Shorts)sum + (Shorts)dot_bytes(a, b)); }
inline Ints small_total(Ints sum) { return dot_int16(Ints{}, (Words)sum, Words{} + 0x10001u); }
#endif

// Adds the products of each lane's two bfloat16 pairs to that lane of `sum`.
inline Floats dot_bfloat16(Floats sum, Words a, Words b) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  sum = multiply_add(high_bfloat16(a), high_bfloat16(b), sum);
  return multiply_add(low_bfloat16(a), low_bfloat16(b), sum);
#endif
}

template <int N>
struct FloatVector {
  typedef float Type __attribute__((vector_size(4 * N)));
};

// Lane by lane: given the address of a running sum, GCC would keep it in memory for its whole loop.
template <int First, class Vector, int... I>
inline auto part(Vector x, std::integer_sequence<int, I...>) {
  return typename FloatVector<sizeof...(I)>::Type{x[First + I]...};
}

// Combines the lanes pairwise, by halves.
template <int N = kLanes, class Vector, class Combine>
inline float fold(Vector x, Combine combine) {
  if constexpr (N == 2) {
    return combine(x[0], x[1]);
  } else {
    const auto lanes = std::make_integer_sequence<int, N / 2>{};
    return fold<N / 2>(combine(part<0>(x, lanes), part<N / 2>(x, lanes)), combine);
  }
}

inline float total(Floats x) {
  return fold(x, [](auto a, auto b) { return a + b; });
}

inline float largest(Floats x) {
  return fold(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Adding this leaves a float's nearest integer in the low bits of the sum.
constexpr float kRounder = 12582912.0f;
constexpr float kLog2E = 1.44269504f;

// 2^x for x <= 127, within 3e-7 of it. Exactly 1 at 0, and exactly 0 from -127 down.
inline Floats power_of_two(Floats x) {
  x = larger(x, splat(-127.0f));
  const Floats rounded = x + (kRounder + 127.0f);
  const Floats fraction = x - (rounded - (kRounder + 127.0f));
  Floats p = multiply_add(splat(1.3264722e-3f), fraction, splat(9.6715129e-3f));
  p = multiply_add(p, fraction, splat(5.5507337e-2f));
  p = multiply_add(p, fraction, splat(2.4022242e-1f));
  p = multiply_add(p, fraction, splat(6.9314698e-1f));
  p = multiply_add(p, fraction, splat(1.0f));
  return p * (Floats)((Words)rounded << 23);
}

// 1 + e^-x, the inverse of the sigmoid.
inline Floats over_sigmoid(Floats x) { return 1.0f + power_of_two(-larger(x * kLog2E, splat(-126.0f))); }

// cap * tanh(x / cap). The last term keeps a NaN, which the sampler must see.
inline Floats soft_cap(Floats x, float cap) { return 2.0f * cap / over_sigmoid(x * (2.0f / cap)) - cap + 0.0f * x; }

constexpr long divide_up(long n, long unit) { return (n + unit - 1) / unit; }
constexpr long round_up(long n, long unit) { return divide_up(n, unit) * unit; }

}  // namespace headrace
