// A panel of a quantized matrix times encoded rows.
//
// The panel passes by in chunks that fit the L1 cache, and each chunk meets all the rows, a tile at a time.
// A few rows read the codes as they are stored. For more, a chunk is first expanded, once for all of them.
// Each output sums a span exactly, and adds the spans front to back, so neither choice changes a bit.
#pragma once

#include "encode.h"
#include "epilogue.h"
#include "quantized_matrix.h"

namespace headrace {

// Some inputs of a panel.
struct Chunk {
  static constexpr int kMostInputs = 256;

  Strips weights;
  int first, num_spans, span_size;
  bool has_groups;                         // if not, all spans have the first group's zeros, and no scales
  Group groups[kMostInputs / kLeastSpan];  // of each span
};

// A tile prefetches here for each unit that it reads, and moves on by `advance` bytes.
struct Ahead {
  Strips strips;
  long advance;
};

struct QuantizedRows {
  const char* data;
  long stride, spans_offset;      // in bytes
  Floats (*totals)[kPanelStrips];  // of each row, over the chunks so far
};

// Adds a chunk of V strips, from `strip` on, to the totals of R rows.
template <class Code, int R, int V>
[[gnu::noinline, gnu::flatten]] void multiply_chunk(const Chunk& chunk, int strip, QuantizedRows rows, Ahead ahead) {
  using Dot = typename Code::Dot;
  const char* weights = chunk.weights[strip];
  const char* fetched = ahead.strips[strip];
  const char* inputs = rows.data + chunk.first * 4 / Dot::kStepInputs;
  const char* spans = rows.data + rows.spans_offset + unsigned(chunk.first) / chunk.span_size * sizeof(Span);
  const long gap = chunk.weights.gap, span_bytes = chunk.span_size * 4 / Dot::kStepInputs;

  for (int number = 0; number < chunk.num_spans; number++, spans += sizeof(Span)) {
    typename Dot::Sum sums[R][V] = {};
    const char* const end = inputs + span_bytes;
    do {
      unrolled<V>([&](int v) { fetch_line(fetched + v * ahead.strips.gap); });
      unrolled<Code::kSteps>([&](int step) {
        Words columns[V];
        unrolled<V>([&](int v) { columns[v] = Code::read(weights + v * gap, step); });
        unrolled<R>([&](int r) {
          const Words input = Words{} + load<uint32_t>(inputs + r * rows.stride + 4 * step);
          unrolled<V>([&](int v) { sums[r][v] = Dot::add(sums[r][v], columns[v], input); });
        });
      });
      weights += Code::kUnitBytes, fetched += ahead.advance, inputs += 4 * Code::kSteps;
    } while (inputs != end);

    const Floats *scales = chunk.groups[number].scales + strip, *zeros = chunk.groups[number].zeros + strip;
    const auto add_to_totals = [&](auto scaled) {
      unrolled<R>([&](int r) {
        const Span span = Dot::kStepInputs == 1 ? Span{} : load<Span>(spans + r * rows.stride);
        unrolled<V>([&](int v) {
          Floats& total = rows.totals[r][strip + v];
          total = scaled(Dot::value(sums[r][v]), span, v, total);
        });
      });
    };
    if constexpr (Dot::kStepInputs == 1) {
      add_to_totals([&](Floats sum, Span, int v, Floats total) { return multiply_add(sum, scales[v], total); });
    } else if (std::is_same_v<Dot, ByteDot> && !chunk.has_groups) {
      add_to_totals([&](Floats sum, Span span, int, Floats total) {
        return multiply_add(multiply_add(splat(-Int8Code::kOffset), splat(span.sum), sum), splat(span.scale), total);
      });
    } else {
      add_to_totals([&](Floats sum, Span span, int v, Floats total) {
        return multiply_add(multiply_add(-zeros[v], splat(span.sum), sum) * scales[v], splat(span.scale), total);
      });
    }
  }
}

template <class Code>
class QuantizedProduct {
 public:
  QuantizedProduct(const Matrix& matrix, long panel, QuantizedRows rows, int num_rows)
      : matrix_{matrix}, panel_(panel), rows_(rows), num_rows_(num_rows), num_tiles_(divide_up(num_rows, kTileRows)) {}

  [[gnu::noinline]] void run() {
    const Matrix& matrix = matrix_.matrix;
    const bool expands = num_rows_ > kStoredRows;
    const int size = expands ? kExpandedSteps * Code::Dot::kStepInputs : Chunk::kMostInputs;
    chunk_.span_size = span_size(matrix), chunk_.has_groups = matrix.group_size;
    Strips stored = matrix_.strips(panel_);
    for (int first = 0; first < matrix.inputs; first += size) {
      const int count = std::min(size, matrix.inputs - first), bytes = count / kUnitInputs<Code> * Code::kUnitBytes;
      chunk_.first = first, chunk_.num_spans = count / chunk_.span_size;
      for (int i = 0; i < chunk_.num_spans && (chunk_.has_groups || first == 0); i++) {
        matrix_.read_group(panel_, first + i * chunk_.span_size, chunk_.groups[i]);
      }
      expands ? multiply_expanded(stored, bytes) : multiply_stored(stored);
      stored.first += bytes;
    }
  }

 private:
  using Plain = Expanded<typename Code::Dot, Code::kSteps>;
  static constexpr bool kIsPlain = std::is_base_of_v<Plain, Code>;
  static constexpr int kTileRows = kLanes > 4 ? 6 : 4;
  static constexpr int kStoredRows = kIsPlain ? kTileRows : kTileRows - 2;  // whose sums leave registers for expanding
  static constexpr int kExpandedSteps = 64;
  static constexpr long kPrefetchBytes = 1024;

  void multiply_stored(Strips stored) {
    chunk_.weights = stored;
    multiply_tile<Code, 1, kStoredRows>(0, num_rows_, {{stored.first + kPrefetchBytes, stored.gap}, Code::kUnitBytes});
  }

  // The tiles share the fetching of the next chunk, so memory is busy during all.
  void multiply_expanded(Strips stored, int bytes) {
    alignas(64) Words expanded[kPanelStrips][kExpandedSteps];
    chunk_.weights = kIsPlain ? stored : Strips{reinterpret_cast<char*>(expanded), sizeof expanded[0]};
    for (int unit = 0; !kIsPlain && unit < bytes / Code::kUnitBytes; unit++) {
      unrolled<kPanelStrips>([&](int v) {
        unrolled<Code::kSteps>([&](int step) {
          expanded[v][unit * Code::kSteps + step] = Code::read(stored[v] + unit * Code::kUnitBytes, step);
        });
      });
    }
    const int share = bytes / num_tiles_, advance = (Code::kUnitBytes + num_tiles_ - 1) / num_tiles_;
    const int least = num_rows_ / num_tiles_, num_larger = num_rows_ % num_tiles_;
    for (int tile = 0, row = 0; tile < num_tiles_; tile++) {
      const int count = least + (tile < num_larger);
      const Ahead ahead{{stored.first + bytes + tile * share, stored.gap}, advance};
      if constexpr (kIsPlain) {
        multiply_tile<Code, 1, kTileRows>(row, count, ahead);
      } else {
        multiply_tile<Plain, kTileRows / 2, kTileRows>(row, count, ahead);
      }
      row += count;
    }
  }

  template <class Read, int LeastRows, int MostRows>
  void multiply_tile(int first, int count, Ahead ahead) const {
    const QuantizedRows rows{rows_.data + first * rows_.stride, rows_.stride, rows_.spans_offset, rows_.totals + first};
    with_rows<MostRows, LeastRows>(count, [&](auto R) {
      constexpr int V = kRegisters == 32 || R == 1 ? 4 : 2;
      for (int strip = 0; strip < kPanelStrips; strip += V) multiply_chunk<Read, R, V>(chunk_, strip, rows, ahead);
    });
  }

  const QuantizedMatrix<Code> matrix_;
  const long panel_;
  const QuantizedRows rows_;
  const int num_rows_, num_tiles_;
  Chunk chunk_;
};

// One panel for `count` rows from `first` on. Its results begin at `column`. It uses the workspace's `floats`.
inline void multiply_quantized(Workspace& own, const Matrix& matrix, long panel, Encoded inputs, long first, long count,
                               const Results& results, long column) {
  Floats* totals = reinterpret_cast<Floats*>(own.floats.reserve(count * kPanelOutputs));
  std::fill_n(totals, count * kPanelStrips, Floats{});
  const QuantizedRows rows{reinterpret_cast<char*>(inputs[first]), 2 * inputs.stride, matrix.inputs,
                           reinterpret_cast<Floats(*)[kPanelStrips]>(totals)};
  with_code(matrix.storage, [&](auto code) { QuantizedProduct<decltype(code)>(matrix, panel, rows, count).run(); });
  for (int strip = 0; strip < kPanelStrips; strip += 2) {
    results.write(totals + strip, kPanelStrips, first, count, column + strip * kLanes);
  }
}

}  // namespace headrace
