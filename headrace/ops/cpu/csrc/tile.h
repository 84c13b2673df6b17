// Attention's register tile: R rows of activations times V vectors of columns.
// Each output has one accumulator and is summed front to back, so R and V never change a bit.
#pragma once

#include <type_traits>
#include <utility>

#include "formats.h"

namespace headrace {

template <class Body, int... I>
[[gnu::always_inline]] inline void unrolled(Body body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}

// Calls body(0) .. body(N - 1) with constants, which keeps arrays indexed by them in registers.
template <int N, class Body>
[[gnu::always_inline]] inline void unrolled(Body body) {
  unrolled(body, std::make_integer_sequence<int, N>{});
}

// Calls body(rows) with `rows`, from Least to Most, as a constant.
template <int Most, int Least = 1, class Body>
inline void with_rows(int rows, Body body) {
  if (rows == Most) return body(std::integral_constant<int, Most>{});
  if constexpr (Most > Least) with_rows<Most - 1, Least>(rows, body);
}

template <class Format>
constexpr int tile_vectors(int rows) {
  return rows <= Format::kWideRows ? 4 : 2;
}

template <class Format, int R, int V>
struct Tile {
  typename Format::Sum sums[R][V] = {};

  // Adds one pair: `rows` points at it in the first row, and `offset` at it in each column vector.
  [[gnu::always_inline]] void add(const uint16_t* rows, long row_stride, const char* const (&columns)[V],
                                  long offset) {
    Words weights[V];
    unrolled<V>([&](int v) { weights[v] = Format::read(columns[v] + offset); });
    unrolled<R>([&](int r) {
      const Words pair = Words{} + load<uint32_t>(rows + r * row_stride);
      unrolled<V>([&](int v) { sums[r][v] = Format::dot(sums[r][v], pair, weights[v]); });
    });
  }

  Floats value(int r, int v) const { return Format::value(sums[r][v]); }
};

}  // namespace headrace
