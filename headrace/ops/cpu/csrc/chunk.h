// The register tile of every matrix product: some inputs of V strips, times R rows.
// Each output is summed front to back, so neither R, V nor the size of a chunk changes a bit.
#pragma once

#include "encode.h"
#include "quantized_matrix.h"
#include "tile.h"

namespace headrace {

// Some inputs of a panel, few enough for the L1 cache.
struct Chunk {
  static constexpr int kMostInputs = 256;

  Strips weights;
  long row_stride;  // of the encoded rows, in bytes
  // A 16-bit chunk is one span, with no scales.
  int num_spans, span_bytes;               // the bytes of a span in an encoded row
  Group groups[kMostInputs / kLeastSpan];  // of each span
};

struct TileRows {
  const char *inputs, *spans;      // where the chunk begins in the first row
  Floats (*totals)[kPanelStrips];  // of the chunks so far, as Dot::Sum if they have no spans
};

// A tile prefetches here for each unit that it reads, and moves on by `advance` bytes.
struct Ahead {
  Strips strips;
  long advance;
};

// What the sums of a span start from, and how they join the totals. `span` is read only where there are spans.
template <class Dot>
inline typename Dot::Sum first_sum(const Span* span, const Floats& total) {
  if constexpr (std::is_same_v<Dot, UngroupedDot>) {
    return __builtin_convertvector(splat(span->sum) * -Int8Code::kOffset, Ints);
  } else {
    return (typename Dot::Sum)(Dot::kHasSpans ? Floats{} : total);
  }
}

template <class Dot>
inline Floats next_total(typename Dot::Sum sum, Span span, const Group& group, int strip, const Floats& total) {
  if constexpr (!Dot::kHasSpans) {
    return (Floats)sum;
  } else if constexpr (std::is_same_v<Dot, SpanPairDot>) {
    return multiply_add(Dot::value(sum) * group.scales[strip], splat(span.scale), total);
  } else if constexpr (std::is_same_v<Dot, UngroupedDot>) {
    return multiply_add(Dot::value(sum), splat(span.scale), total);
  } else {
    const Floats centred = multiply_add(-group.zeros[strip], splat(span.sum), Dot::value(sum));
    return multiply_add(centred * group.scales[strip], splat(span.scale), total);
  }
}

// Adds a chunk of V strips, from `strip` on, to the totals of R rows.
template <class Code, int R, int V>
[[gnu::noinline, gnu::flatten]] void multiply_chunk(const Chunk& chunk, int strip, const TileRows& rows, const Ahead& ahead) {
  using Dot = typename Code::Dot;
  // Larger tiles share the fetching, or leave the CPU time to fetch a line's neighbour by itself.
  constexpr int kFetchStride = R > 2 && Code::kUnitBytes == 128 ? 128 : 64;
  const char *weights = chunk.weights[strip], *fetched = ahead.strips[strip], *inputs = rows.inputs;
  const long gap = chunk.weights.gap, fetched_gap = ahead.strips.gap, advance = ahead.advance, stride = chunk.row_stride;

  for (int number = 0; number < chunk.num_spans; number++) {
    const auto span = [stride, spans = rows.spans + number * sizeof(Span)](int r) {
      return reinterpret_cast<const Span*>(spans + r * stride);
    };
    typename Dot::Sum sums[R][V];
    unrolled<R>([&](int r) {
      unrolled<V>([&](int v) { sums[r][v] = first_sum<Dot>(span(r), rows.totals[r][strip + v]); });
    });
    const char* const end = inputs + chunk.span_bytes;
    do {
      unrolled<V>([&](int v) {
        for (int line = 0; line < Code::kUnitBytes; line += kFetchStride) fetch_line(fetched + v * fetched_gap + line);
      });
      unrolled<Code::kSteps>([&](int step) {
        Words columns[V];
        unrolled<V>([&](int v) { columns[v] = Code::read(weights + v * gap, step); });
        unrolled<R>([&](int r) {
          const Words input = Words{} + load<uint32_t>(inputs + r * stride + 4 * step);
          unrolled<V>([&](int v) { sums[r][v] = Dot::add(sums[r][v], columns[v], input); });
        });
      });
      weights += Code::kUnitBytes, fetched += advance, inputs += 4 * Code::kSteps;
    } while (inputs != end);

    Floats(*const totals)[kPanelStrips] = rows.totals;
    unrolled<R>([&](int r) {
      const Span own = Dot::kHasSpans ? Span{span(r)->scale, span(r)->sum} : Span{};
      unrolled<V>([&](int v) {
        Floats& total = totals[r][strip + v];
        total = next_total<Dot>(sums[r][v], own, chunk.groups[number], strip + v, total);
      });
    });
  }
}

}  // namespace headrace
