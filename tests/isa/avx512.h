// Included before the kernels, it makes them AVX-512 code that runs on AVX2, by SIMDe's versions of the intrinsics.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // or the unrolled tiles take many minutes to compile
#include <simde/x86/avx512.h>

// SIMDe 0.7 has this function, but gives its alias the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe 0.7 lacks five conversions. Each is its AVX2 form, once for each half.
namespace halves {

inline __m512i join(__m256i low, __m256i high) { return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1); }
inline __m256i extract(__m512i x, int half) { return half ? _mm512_extracti64x4_epi64(x, 1) : _mm512_castsi512_si256(x); }
inline __m512i from_int8(__m128i x) { return join(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8))); }

inline __m512i from_uint16(__m256i x) {
  return join(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(x)), _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1)));
}

inline __m512 from_float16(__m256i x) {
  const __m256 low = _mm256_cvtph_ps(_mm256_castsi256_si128(x)), high = _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1));
  return (__m512)join((__m256i)low, (__m256i)high);
}

inline __m128i to_int8(__m512i x) { return (__m128i) __builtin_convertvector((__v16si)x, __v16qi); }

}  // namespace halves

#define _mm512_extracti32x8_epi32 halves::extract
#define _mm512_cvtepi8_epi32 halves::from_int8
#define _mm512_cvtepu16_epi32 halves::from_uint16
#define _mm512_cvtph_ps halves::from_float16
#define _mm512_cvtepi32_epi8 halves::to_int8

// What the variant's compiler flags would define. It must follow SIMDe, which would take it for the truth.
#include "variant_macros.h"
