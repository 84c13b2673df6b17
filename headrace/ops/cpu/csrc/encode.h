// Turns rows of float32 into what a matrix multiplies.
//
// 16-bit weights meet the format of formats.h. FP8 weights meet int16, and the other codes int8.
// A few channels of a real model are hundreds of times larger than the rest, so for a quantized matrix
// each span of up to 64 inputs has its own scale. Such a row is its integers, and then its spans.
#pragma once

#include "codes.h"
#include "formats.h"
#include "rowwise.h"

namespace headrace {

struct Encoded {
  uint16_t* data;
  long stride;
  float* scales;  // one for each row

  uint16_t* operator[](long row) const { return data + row * stride; }
};

struct Span {
  float scale;
  float sum;  // of its int8, for the weights' offset and zero point; a NaN unless all inputs are finite
};

// The inputs whose products are summed before they are scaled. They lie within one group of the weights.
// Spans of 64 double the error of 32, which beside that of INT4 weights is little.
inline int span_size(const Matrix& matrix) {
  const int most = matrix.storage == kInt4 || matrix.storage == kFp8 ? 64 : 32;  // ShortDot allows no more
  return matrix.group_size ? std::min(matrix.group_size & -matrix.group_size, most) : most;
}

// One more cache line, or rows of 4 KiB would all fall into one cache set. native.py has its upper bound.
inline long encoded_stride(const Matrix& matrix) {
  if (!matrix.is_quantized()) return matrix.inputs + 32;
  const long integer_bytes = matrix.inputs * (matrix.storage == kFp8 ? 2 : 1);
  return round_up((integer_bytes + matrix.inputs / span_size(matrix) * sizeof(Span)) / 2, 64) + 32;
}

// Where the sum of two products saturates at 16 bits, the scale also holds each pair's sum to 127.
// That costs a fifth of a bit, and nothing beside an outlier.
inline Span encode_span(const float* x, int size, int8_t* out) {
  Floats peaks{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats values = load<Floats>(x + i);
    peaks = larger(absolute(values), peaks);
    if (kBytePairsSaturate) peaks = larger(absolute(values + (Floats)((Longs)values >> 32)), peaks);
  }
  const float scale = std::max(largest(peaks) / 127.0f, 1e-30f), inverse = 1.0f / scale;
  Floats sums{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats rounded = load<Floats>(x + i) * inverse + kRounder;
    store_low_bytes(out + i, (Words)rounded);
    sums += rounded - kRounder;
  }
  const float sum = total(sums);
  return {scale + 0.0f * sum, sum};  // the scale keeps a NaN, which UngroupedDot would turn into an integer
}

// The sizes of its integers add up to so little that no sum of their products with FP8 weights leaves int32.
inline Span encode_span(const float* x, int size, int16_t* out) {
  constexpr float kMostTotal = INT32_MAX / Fp8Code::kLargest - 64;  // less room for rounding
  Floats peaks{}, totals{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats sizes = absolute(load<Floats>(x + i));
    peaks = larger(sizes, peaks), totals += sizes;
  }
  // The total comes first, so that a NaN carries through.
  const float scale = std::max({total(totals) / kMostTotal, largest(peaks) / Int16::kPeak, 1e-30f}), inverse = 1.0f / scale;
  for (int i = 0; i < size; i += kLanes) store(out + i, Int16::narrow(load<Floats>(x + i) * inverse));
  return {scale, 0.0f};
}

template <class Integer>
inline void encode_spans(const float* x, const Matrix& matrix, Integer* out) {
  Span* spans = reinterpret_cast<Span*>(out + matrix.inputs);
  for (int i = 0, span = span_size(matrix); i < matrix.inputs; i += span) *spans++ = encode_span(x + i, span, out + i);
}

// Encodes norm(x), of `size` numbers, for a matrix whose columns are in this `order`. Returns the row's scale.
template <class Format>
[[gnu::noinline]] float encode_row(Workspace& own, const float* x, int size, Norm norm, const Matrix& matrix,
                                   const int32_t* order, uint16_t* out) {
  const int inputs = matrix.inputs;
  if (norm || order || size < inputs) {
    float* padded = own.floats.reserve(2 * inputs + kLanes);
    norm ? rms_norm(x, size, norm, padded) : (void)std::copy_n(x, size, padded);
    std::fill(padded + size, padded + inputs + 1, 0.0f);  // an order names input `size` for a column that only fills
    float* ordered = padded + inputs + kLanes;
    for (int i = 0; order && i < inputs; i++) ordered[i] = padded[order[i]];
    x = order ? ordered : padded;
  }
  if (!matrix.is_quantized()) return encode<Format>(x, inputs, out);
  if (matrix.storage == kFp8) {
    encode_spans(x, matrix, reinterpret_cast<int16_t*>(out));
  } else {
    encode_spans(x, matrix, reinterpret_cast<int8_t*>(out));
  }
  return with_code(matrix.storage, [](auto code) { return code.kFactor; });
}

}  // namespace headrace
