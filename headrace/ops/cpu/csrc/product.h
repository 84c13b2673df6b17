// A packed matrix times encoded rows, with the bias, activation or residual after it.
#pragma once

#include "quantized_product.h"

namespace headrace {

template <class Format>
class Product {
 public:
  // Where `matrix` holds several, such as all experts, the one to use begins at `first_panel`.
  Product(Workspace& own, const Matrix& matrix, Encoded inputs, Rows output, Epilogue epilogue, long first_panel = 0)
      : own_(own), packed_{matrix}, inputs_(inputs), first_panel_(first_panel), results_{output, epilogue, nullptr, nullptr, inputs.scales} {
    if (Format::kScaled || matrix.is_quantized()) results_.scales = matrix.scales + first_panel * kPanelOutputs;
    if (matrix.bias) results_.bias = matrix.bias + first_panel * kPanelOutputs;
  }

  long num_panels() const { return packed_.num_panels(); }

  // How many of `rows` to take at a time, so that they stay in the L2 cache while the panels pass by.
  long block_rows(long rows) const {
    const long most_rows = std::max(kBlockBytes / (2 * inputs_.stride), kLeastBlockRows);
    return round_up(divide_up(rows, divide_up(rows, most_rows)), Format::kTileRows);
  }

  // One panel of the outputs, for `rows` rows from `first` on. It uses the workspace's `halves`,
  // or for a quantized matrix its `floats`.
  void multiply_panel(long panel, long first, long rows) const {
    if (packed_.matrix.is_quantized()) {
      return multiply_quantized(own_, packed_.matrix, first_panel_ + panel, inputs_, first, rows, results_, panel * kPanelOutputs);
    }
    const int width = tile_vectors<Format>(std::min<long>(rows, Format::kTileRows));
    for (int strip = 0; strip < kPanelStrips; strip += width) {
      const Strips stored{packed_.strip(first_panel_ + panel, strip), packed_.num_panels() * packed_.strip_bytes()};
      multiply_strips(stored, width, first, rows, panel * kPanelOutputs + strip * kLanes);
    }
  }

 private:
  static constexpr long kBlockBytes = 256 << 10, kLeastBlockRows = 66;
  static constexpr long kPairBytes = Packed<Format>::kPairBytes;
  static constexpr int kPairsPerLine = 64 / kPairBytes;
  static constexpr long kPrefetchBytes = 768;
  static constexpr int kCompactRows = kRegisters == 32 ? 5 : 4;  // whose sums leave registers for expanding

  void multiply_strips(Strips stored, int width, long first, long rows, long column) const {
    const long bytes = packed_.strip_bytes(), plain_bytes = packed_.plain_strip_bytes();
    const bool compact = packed_.matrix.is_compact();
    const long passes = compact ? 1 + divide_up(std::max(rows - kCompactRows, 0L), Format::kTileRows)
                                : divide_up(rows, Format::kTileRows);
    // Several passes share the fetching of the next panel, so memory is busy during all.
    const auto ahead = [&](long pass) {
      return Strips{stored.first + (passes == 1 ? kPrefetchBytes : bytes + bytes * pass / passes), stored.gap};
    };
    Strips plain = stored;
    long pass = 0, row = 0;
    if constexpr (std::is_same_v<Format, Int16>) {
      if (compact && passes == 1) {
        return with_rows<kCompactRows>(rows, [&](auto R) {
          multiply_compact<R, tile_vectors<Format>(R), false>(stored, ahead(0), Compact::kUnitBytes, nullptr, first, column);
        });
      }
      if (compact) {  // the first pass leaves the expanded weights for the others
        char* expanded = reinterpret_cast<char*>(own_.halves.reserve(width * plain_bytes / 2));
        const long advance = divide_up(Compact::kUnitBytes, passes);
        plain = {expanded, plain_bytes}, pass = 1, row = std::min<long>(divide_up(rows, passes), kCompactRows);
        with_rows<kCompactRows>(row, [&](auto R) {
          multiply_compact<R, tile_vectors<Format>(kCompactRows), true>(stored, ahead(0), advance, expanded, first, column);
        });
      }
    }
    for (const long advance = divide_up(64 * bytes, passes * plain_bytes); pass < passes; pass++) {
      const long count = divide_up(rows - row, passes - pass);
      with_rows<Format::kTileRows>(count, [&](auto R) {
        constexpr int V = tile_vectors<Format>(R);
        if (width == V) return multiply_tile<R, V>(plain, ahead(pass), advance, first + row, column);
        multiply_tile<R, 2>(plain, ahead(pass), advance, first + row, column);
      });
      row += count;
    }
  }

  // For each line that it reads, it prefetches at `ahead` and moves that on by `advance` bytes.
  template <int R, int V>
  [[gnu::noinline, gnu::flatten]] void multiply_tile(Strips strips, Strips ahead, long advance, long row,
                                                     long column) const {
    const char* columns[V];
    unrolled<V>([&](int v) { columns[v] = strips[v]; });
    const uint16_t* inputs = inputs_[row];
    const long stride = inputs_.stride, bytes = packed_.plain_strip_bytes();
    Tile<Format, R, V> tile;
    for (long offset = 0; offset < bytes; offset += 64, inputs += 2 * kPairsPerLine) {
      unrolled<V>([&](int v) { fetch_line(ahead[v]); });
      ahead.first += advance;
      unrolled<kPairsPerLine>([&](int i) { tile.add(inputs + 2 * i, stride, columns, offset + i * kPairBytes); });
    }
    finish(tile, row, column);
  }

  // Integer sums are exact, so this gives the bits that multiply_tile() does on the expanded weights.
  template <int R, int V, bool Keeps>
  [[gnu::noinline, gnu::flatten]] void multiply_compact(Strips strips, Strips ahead, long advance, char* expanded,
                                                        long row, long column) const {
    const uint16_t* inputs = inputs_[row];
    const long stride = inputs_.stride, bytes = packed_.strip_bytes(), plain_bytes = packed_.plain_strip_bytes();
    Tile<Format, R, V> tile;
    for (long offset = 0; offset < bytes; offset += Compact::kUnitBytes, inputs += Compact::kUnitInputs) {
      unrolled<V>([&](int v) {
        for (long line = 0; line < Compact::kUnitBytes / (Keeps ? 2 : 1); line += 64) fetch_line(ahead[v] + line);
        Compact::expand(strips[v] + offset, [&](int pair, Words weights) {
          if (Keeps) store(expanded + v * plain_bytes + pair * sizeof(Words), weights);
          tile.add(inputs + 2 * pair, stride, v, weights);
        });
      });
      ahead.first += advance;
      if (Keeps) expanded += 4 * sizeof(Words);
    }
    finish(tile, row, column);
  }

  template <int R, int V>
  [[gnu::always_inline]] void finish(const Tile<Format, R, V>& tile, long row, long column) const {
    Floats values[R][V];
    unrolled<R>([&](int r) { unrolled<V>([&](int v) { values[r][v] = tile.value(r, v); }); });
    for (int v = 0; v < V; v += 2) results_.write(values[0] + v, V, row, R, column + v * kLanes);
  }

  Workspace& own_;
  const Packed<Format> packed_;
  const Encoded inputs_;
  const long first_panel_;
  Results results_;
};

}  // namespace headrace
