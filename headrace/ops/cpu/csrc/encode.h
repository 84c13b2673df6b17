// Turns rows of float32 into what a matrix multiplies.
//
// 16-bit weights meet the format of formats.h, and FP8 weights meet float32. The other codes meet int8.
// A few channels of a real model are hundreds of times larger than the rest, so each span of up to 64
// inputs has its own scale. Such a row is its bytes, and then its spans.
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
// Spans of 64 double the error of 32, which beside that of INT4 weights is little. FP8 has no rounding.
inline int span_size(const Matrix& matrix) {
  const int most = matrix.storage == kInt4 || matrix.storage == kFp8 ? 64 : 32;  // ShortDot allows no more
  return matrix.group_size ? std::min(matrix.group_size & -matrix.group_size, most) : most;
}

// One more cache line, or rows of 4 KiB would all fall into one cache set. native.py has its upper bound.
inline long encoded_stride(const Matrix& matrix) {
  if (!matrix.is_quantized()) return matrix.inputs + 32;
  if (matrix.storage == kFp8) return 2 * matrix.inputs + 32;
  return round_up((matrix.inputs + matrix.inputs / span_size(matrix) * sizeof(Span)) / 2, 64) + 32;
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
    std::memcpy(out, x, inputs * sizeof(float));
  } else {
    int8_t* bytes = reinterpret_cast<int8_t*>(out);
    Span* spans = reinterpret_cast<Span*>(bytes + inputs);
    for (int i = 0, span = span_size(matrix); i < inputs; i += span) *spans++ = encode_span(x + i, span, bytes + i);
  }
  return with_code(matrix.storage, [](auto code) { return code.kFactor; });
}

}  // namespace headrace
