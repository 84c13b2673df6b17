// One panel of a matrix times some encoded rows, in AMX tiles. The results equal those of panel.h to the bit,
// because tiles only compute integer sums that are exact there too.
//
// A tile product multiplies 16 rows of up to 64 bytes by a strip's vectors of four bytes a lane, and adds to
// 16 x 16 sums, which wrap. The intrinsics take a tile's number only as a literal.
#pragma once

#include "chunk.h"

namespace headrace {

constexpr int kAmxRows = 16;

// Whether tiles give the vector path's bits in fewer instructions. They round bfloat16 sums differently.
// The sums of each span go through memory, which undoes the gain for spans of 16, and for FP8's four tiles of sums.
template <class Format>
bool suits_amx(const Matrix& matrix, long rows) {
  if (!kHasAmx || rows < kAmxRows) return false;
  return matrix.is_quantized() ? matrix.storage != kFp8 && span_size(matrix) >= 32 : std::is_same_v<Format, Int16>;
}

// The room that AmxProduct works in.
struct AmxScratch {
  static constexpr int kMostSteps = 256;

  Words weights[kPanelStrips][kMostSteps];  // a chunk of each strip
  Words inputs[kMostSteps];                 // that chunk of 16 rows
  Ints sums[kAmxRows][4];                   // four tiles, side by side
};

template <class Code>
constexpr bool kHasAmxProduct = kHasAmx && std::is_same_v<typename Code::Dot::Sum, Ints> && !std::is_same_v<Code, Fp8Code>;

template <class Code>
class AmxProduct;

#if defined(__AMX_INT8__) || defined(__AMXINT8__)

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16];
  uint8_t rows[16];

  constexpr TileShapes(uint8_t depth)
      : row_bytes{64, 64, 64, 64, depth, depth, 64, 64}, rows{16, 16, 16, 16, 16, 16, uint8_t(depth / 4), uint8_t(depth / 4)} {}
};

// GCC does not know that loading a tile reads memory. This keeps stores from moving across the loads, or being dropped.
inline void order_memory() { asm volatile("" ::: "memory"); }

template <class Code>
class AmxProduct {
 public:
  // `inputs` begins at the first of the rows, which are at least kAmxRows.
  AmxProduct(const Matrix& matrix, long panel, Encoded inputs, int num_rows, Floats* totals, AmxScratch& scratch)
      : matrix_(matrix),
        panel_(panel),
        inputs_(inputs),
        num_rows_(num_rows),
        totals_(reinterpret_cast<Floats (*)[kPanelStrips]>(totals)),
        scratch_(scratch) {}

  // Leaves each row's sums in `totals`. It shapes and releases this thread's tiles each time, since torch may use them too.
  [[gnu::noinline]] void run() {
    static constexpr TileShapes kFull(64), kHalf(32);
    _tile_loadconfig(Dot::kHasSpans && span_size(matrix_) == 32 ? &kHalf : &kFull);
    std::fill_n(totals_[0], num_rows_ * kPanelStrips, Floats{});
    Strips stored = panel_strips(matrix_, panel_, stored_bytes(matrix_.inputs));
    for (int first = 0; first < matrix_.inputs; first += kChunkInputs) {
      const int count = std::min(kChunkInputs, matrix_.inputs - first);
      ahead_ = {stored.first + stored_bytes(count), stored.gap};
      if constexpr (Dot::kHasSpans) {
        multiply_bytes(stored, first, count);
      } else {
        multiply_pairs(stored, first, count);
      }
      stored.first += stored_bytes(count);
    }
    _tile_release();
    if constexpr (!Dot::kHasSpans) {
      for (Floats* total = totals_[0]; total < totals_[num_rows_]; total++) *total = Dot::value((Ints)*total);
    }
  }

 private:
  using Dot = typename Code::Dot;
  static constexpr int kChunkInputs = Dot::kHasSpans ? 256 : 2 * AmxScratch::kMostSteps;
  static constexpr int kDepth = 64, kDepthSteps = kDepth / 2;  // the inputs of a whole tile, and their pairs

  static constexpr int stored_bytes(int inputs) { return inputs / kUnitInputs<Code> * Code::kUnitBytes; }

  // The int16 of two vectors as a tile row of high bytes and, 16 rows on, one of low bytes. That shuffles
  // the inputs, but alike for weights and activations.
  static void split(Words first, Words second, Words* to) {
    constexpr uint32_t kLow = 0x00ff00ffu;
    to[0] = (first >> 8 & kLow) | (second & ~kLow);
    to[kAmxRows] = (first & kLow) | (second << 8 & ~kLow);
  }

  // An int16 is 256 times a signed byte plus an unsigned one, so a product of two is four products of bytes.
  void multiply_pairs(Strips stored, int first, int count) {
    for (int step = 0; step < count / 2; step += kDepthSteps) {
      for (int v = 0; v < kPanelStrips; v++) split_weights(stored[v] + stored_bytes(2 * step), scratch_.weights[v] + step);
    }
    share_fetching(count, count / kDepth * kPanelStrips);
    for (int row = 0; row < num_rows_; row += kAmxRows) {
      const int num_rows = std::min(kAmxRows, num_rows_ - row);  // the tile's other rows are stale, and unused
      for (int r = 0; r < num_rows; r++) {
        const uint16_t* x = inputs_[row + r] + first;
        for (int i = 0; i < count; i += kDepth) split(load<Words>(x + i), load<Words>(x + i + kDepth / 2), scratch_.inputs + i / 2 + r);
      }
      for (int v = 0; v < kPanelStrips; v++) {
        sum_byte_products(scratch_.weights[v], count / 2);
        for (int r = 0; r < num_rows; r++) {
          const Words* sums = reinterpret_cast<const Words*>(scratch_.sums[r]);
          Floats& total = totals_[row + r][v];
          total = (Floats)((Words)total + (sums[0] << 16) + ((sums[1] + sums[2]) << 8) + sums[3]);
        }
      }
    }
  }

  static void split_weights(const char* unit, Words* to) {
    for (int pair = 0; pair < kDepthSteps / 2; pair += Code::kSteps, unit += Code::kUnitBytes) {
      Words firsts[Code::kSteps], seconds[Code::kSteps];  // all read before any is stored, so that they share their loads
      unrolled<Code::kSteps>([&](int step) {
        firsts[step] = Code::read(unit, step), seconds[step] = Code::read(unit + stored_bytes(kDepth / 2), step);
      });
      unrolled<Code::kSteps>([&](int step) { split(firsts[step], seconds[step], to + pair + step); });
    }
  }

  // Leaves the sums of high by high, high by low, low by high and low by low bytes.
  void sum_byte_products(const Words* weights, int num_steps) {
    order_memory();
    zero_sums();
    for (int step = 0; step < num_steps; step += kDepthSteps) {
      _tile_loadd(4, scratch_.inputs + step, sizeof(Words));
      _tile_loadd(6, weights + step, sizeof(Words));
      _tile_dpbssd(0, 4, 6);
      _tile_loadd(7, weights + step + kAmxRows, sizeof(Words));
      _tile_dpbsud(1, 4, 7);
      _tile_loadd(5, scratch_.inputs + step + kAmxRows, sizeof(Words));
      _tile_dpbusd(2, 5, 6);
      _tile_dpbuud(3, 5, 7);
      fetch_share();
    }
    store_sums();
  }

  // The tiles sum a span of all four strips, while the vector units scale the span before it.
  void multiply_bytes(Strips stored, int first, int count) {
    const int span = span_size(matrix_), num_spans = count / span;
    const Strips weights = expand(stored, count);
    Group groups[kChunkInputs / 32];
    if constexpr (!std::is_same_v<Dot, UngroupedDot>) {
      const SpanRun run{panel_, static_cast<uint32_t>(first), span, num_spans};
      QuantizedMatrix<Code>{matrix_}.read_scales(run, groups);
      QuantizedMatrix<Code>{matrix_}.read_zeros(run, groups);
    }
    share_fetching(count, num_spans);
    order_memory();
    for (int row = 0; row < num_rows_; row += kAmxRows) {
      const int top = std::min(row, num_rows_ - kAmxRows);  // the last tile overlaps the one before, to stay inside the rows
      const char* bytes = reinterpret_cast<const char*>(inputs_[top]) + first;
      for (int i = 0; i <= num_spans; i++) {
        if (i < num_spans) sum_span(bytes + i * span, {weights.first + i * span * kLanes, weights.gap});
        if (i > 0) scale_span(first / span + i - 1, groups[i - 1], top, row - top);
        if (i < num_spans) store_sums();
      }
    }
  }

  Strips expand(Strips stored, int count) const {
    if constexpr (std::is_base_of_v<Expanded<Dot>, Code>) return stored;
    for (int unit = 0; unit < count / kUnitInputs<Code>; unit++) {
      unrolled<kPanelStrips>([&](int v) {
        unrolled<Code::kSteps>([&](int step) {
          scratch_.weights[v][unit * Code::kSteps + step] = Code::read(stored[v] + unit * Code::kUnitBytes, step);
        });
      });
    }
    return {reinterpret_cast<char*>(scratch_.weights), sizeof scratch_.weights[0]};
  }

  void sum_span(const char* bytes, Strips weights) {
    zero_sums();
    _tile_loadd(4, bytes, 2 * inputs_.stride);
    _tile_loadd(6, weights[0], sizeof(Words));
    _tile_dpbsud(0, 4, 6);
    _tile_loadd(7, weights[1], sizeof(Words));
    _tile_dpbsud(1, 4, 7);
    _tile_loadd(6, weights[2], sizeof(Words));
    _tile_dpbsud(2, 4, 6);
    _tile_loadd(7, weights[3], sizeof(Words));
    _tile_dpbsud(3, 4, 7);
    fetch_share();
  }

  // Adds a span's stored sums to the totals of the tile that begins at row `top`, from its row `from` on.
  void scale_span(int number, const Group& of_span, int top, int from) const {
    const Group group = std::is_same_v<Dot, UngroupedDot> ? Group{} : of_span;  // which no store can change
    const long stride = 2 * inputs_.stride;
    const char* spans = reinterpret_cast<const char*>(inputs_[top]) + matrix_.inputs + number * sizeof(Span);
    const auto sums = scratch_.sums;
    const auto totals = totals_ + top;
    for (int r = from; r < kAmxRows; r++) {
      const Span* stored = reinterpret_cast<const Span*>(spans + r * stride);
      const Span span{stored->scale, stored->sum};
      unrolled<kPanelStrips>([&](int v) {
        Floats& total = totals[r][v];
        total = next_total<Dot>(first_sum<Dot>(&span, total) + sums[r][v], span, group, v, total);
      });
    }
  }

  static void zero_sums() {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  void store_sums() const {
    _tile_stored(0, &scratch_.sums[0][0], sizeof scratch_.sums[0]);
    _tile_stored(1, &scratch_.sums[0][1], sizeof scratch_.sums[0]);
    _tile_stored(2, &scratch_.sums[0][2], sizeof scratch_.sums[0]);
    _tile_stored(3, &scratch_.sums[0][3], sizeof scratch_.sums[0]);
    order_memory();
  }

  // The next chunk is fetched while this one is multiplied, in `num_shares` parts for each tile of rows.
  void share_fetching(int count, int num_shares) {
    share_lines_ = divide_up(stored_bytes(count) / 64, num_shares * divide_up(num_rows_, kAmxRows));
  }

  void fetch_share() {
    for (int line = 0; line < share_lines_; line++, ahead_.first += 64) {
      unrolled<kPanelStrips>([&](int v) { fetch_line(ahead_[v]); });
    }
  }

  const Matrix& matrix_;
  const long panel_;
  const Encoded inputs_;
  const int num_rows_;
  Floats (*const totals_)[kPanelStrips];
  AmxScratch& scratch_;
  Strips ahead_;
  int share_lines_;
};

#endif

}  // namespace headrace
