// One panel of a matrix times some encoded rows, in vector registers.
//
// The panel passes by in chunks, and each chunk meets all the rows, a tile at a time. A few rows read the
// codes as they are stored. For more, a chunk is first expanded, once for all of them.
#pragma once

#include "chunk.h"

namespace headrace {

template <class Code>
class PanelProduct {
 public:
  // `inputs` begins at the first of the rows.
  PanelProduct(const Matrix& matrix, long panel, Encoded inputs, int num_rows, Floats* totals)
      : matrix_(matrix),
        panel_(panel),
        rows_(reinterpret_cast<char*>(inputs.data)),
        totals_(reinterpret_cast<Floats (*)[kPanelStrips]>(totals)),
        num_rows_(num_rows),
        num_tiles_(divide_up(num_rows, kTileRows)) {
    chunk_.row_stride = 2 * inputs.stride;
  }

  // Leaves each row's sums in `totals`.
  [[gnu::noinline]] void run() {
    std::fill_n(totals_[0], num_rows_ * kPanelStrips, Floats{});
    const bool is_few = num_rows_ <= kStoredRows;
    const int size = is_few ? Chunk::kMostInputs : std::min(kChunkSteps * Dot::kStepInputs, Chunk::kMostInputs);
    Strips stored = panel_strips(matrix_, panel_, stored_bytes(matrix_.inputs));
    TileRows rows{rows_, rows_ + encoded_bytes(matrix_.inputs), totals_};
    for (int first = 0; first < matrix_.inputs; first += size) {
      const int count = std::min(size, matrix_.inputs - first);
      begin_chunk(first, count);
      is_few ? multiply_few(stored, rows) : multiply_many(stored, rows, stored_bytes(count));
      stored.first += stored_bytes(count);
      rows.inputs += encoded_bytes(count), rows.spans += chunk_.num_spans * sizeof(Span);
    }
    if constexpr (!Dot::kHasSpans) {
      for (Floats* total = totals_[0]; total < totals_[num_rows_]; total++) *total = Dot::value((typename Dot::Sum)*total);
    }
  }

 private:
  using Dot = typename Code::Dot;
  using Plain = Expanded<Dot>;
  static constexpr bool kIsPlain = std::is_base_of_v<Plain, Code>;
  static constexpr int kTileRows = Dot::kTileRows;
  static constexpr int kStoredRows = kIsPlain ? kTileRows : kTileRows * 2 / 3;  // whose sums leave registers for expanding
  static constexpr int kChunkSteps = (16 << 10) / (kPanelStrips * sizeof(Words));
  static constexpr long kPrefetchBytes = 1024;

  static constexpr int stored_bytes(int inputs) { return inputs / kUnitInputs<Code> * Code::kUnitBytes; }
  static constexpr int encoded_bytes(int inputs) { return inputs / Dot::kStepInputs * 4; }

  void begin_chunk(int first, int count) {
    const int span = Dot::kHasSpans ? span_size(matrix_) : count;
    chunk_.num_spans = count / span, chunk_.span_bytes = encoded_bytes(span);
    if constexpr (Dot::kHasSpans && !std::is_same_v<Dot, UngroupedDot>) {
      // What does not change along the row stays from the first chunk.
      const SpanRun run{panel_, static_cast<uint32_t>(first), span, chunk_.num_spans};
      if (first == 0 || matrix_.group_size) QuantizedMatrix<Code>{matrix_}.read_scales(run, chunk_.groups);
      if (first == 0 || matrix_.zeros) QuantizedMatrix<Code>{matrix_}.read_zeros(run, chunk_.groups);
    }
  }

  void multiply_few(Strips stored, const TileRows& rows) {
    chunk_.weights = stored;
    multiply_tile<Code, 1, kStoredRows>(rows, num_rows_, {{stored.first + kPrefetchBytes, stored.gap}, Code::kUnitBytes});
  }

  // The tiles share the fetching of the next chunk, so memory is busy during all.
  void multiply_many(Strips stored, TileRows rows, int bytes) {
    alignas(64) Words expanded[kPanelStrips][kChunkSteps];
    chunk_.weights = kIsPlain ? stored : Strips{reinterpret_cast<char*>(expanded), sizeof expanded[0]};
    for (int unit = 0; !kIsPlain && unit < bytes / Code::kUnitBytes; unit++) {
      unrolled<kPanelStrips>([&](int v) {
        Words steps[Code::kSteps];  // all read before any is stored, so that they share their loads
        unrolled<Code::kSteps>([&](int step) { steps[step] = Code::read(stored[v] + unit * Code::kUnitBytes, step); });
        unrolled<Code::kSteps>([&](int step) { expanded[v][unit * Code::kSteps + step] = steps[step]; });
      });
    }
    constexpr int kAdvance = Code::kUnitBytes * Plain::kSteps / Code::kSteps;
    Ahead ahead{{stored.first + bytes, stored.gap}, (kAdvance + num_tiles_ - 1) / num_tiles_};
    const int share = bytes / num_tiles_, least = num_rows_ / num_tiles_, num_larger = num_rows_ % num_tiles_;
    for (int tile = 0; tile < num_tiles_; tile++, ahead.strips.first += share) {
      const int count = least + (tile < num_larger);
      multiply_tile<Plain, (kTileRows + 1) / 2, kTileRows>(rows, count, ahead);
      rows.inputs += count * chunk_.row_stride, rows.spans += count * chunk_.row_stride, rows.totals += count;
    }
  }

  template <class Read, int LeastRows, int MostRows>
  void multiply_tile(const TileRows& rows, int count, const Ahead& ahead) const {
    using Stored = std::conditional_t<kIsPlain, Plain, Read>;
    with_rows<MostRows, LeastRows>(count, [&](auto R) {
      constexpr int V = kRegisters == 32 || R == 1 ? 4 : 2;
      for (int strip = 0; strip < kPanelStrips; strip += V) multiply_chunk<Stored, R, V>(chunk_, strip, rows, ahead);
    });
  }

  const Matrix& matrix_;
  const long panel_;
  const char* const rows_;
  Floats (*const totals_)[kPanelStrips];
  const int num_rows_, num_tiles_;
  Chunk chunk_;
};

}  // namespace headrace
