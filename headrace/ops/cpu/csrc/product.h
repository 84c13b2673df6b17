// A packed matrix times encoded rows, with the bias, activation or residual after it.
#pragma once

#include "matrix.h"
#include "rowwise.h"
#include "tile.h"

namespace headrace {

// Rows in the format of a product's input.
struct Encoded {
  uint16_t* data;
  long stride;
  float* scales;

  uint16_t* operator[](long row) const { return data + row * stride; }
};

// One more cache line, or rows of 4 KiB would all fall into one cache set.
inline long encoded_stride(long inputs) { return inputs + 32; }

// Encodes norm(x), of `size` numbers, zero-padded to `inputs`. Returns its scale.
template <class Format>
[[gnu::noinline]] float encode_row(Workspace& own, const float* x, int size, Norm norm, int inputs, uint16_t* out) {
  if (norm || size < inputs) {
    float* padded = own.floats.reserve(inputs);
    norm ? rms_norm(x, size, norm, padded) : (void)std::copy_n(x, size, padded);
    std::fill(padded + size, padded + inputs, 0.0f);
    x = padded;
  }
  return encode<typename Format::Input>(x, inputs, out);
}

// What becomes of a product, after its bias.
struct Epilogue {
  int32_t adds;   // to what the output holds
  int32_t gated;  // whether strips alternate between gate and up, which `activation` joins
  Activation activation;
  float cap;  // results become cap * tanh(x / cap); 0 for none
};

template <class Format>
class Product {
 public:
  // Where `matrix` holds several, such as all experts, the one to use begins at `first_panel`.
  Product(Workspace& own, const Matrix& matrix, Encoded inputs, Rows output, Epilogue epilogue, long first_panel = 0)
      : own_(own), packed_{matrix}, inputs_(inputs), output_(output), epilogue_(epilogue), first_panel_(first_panel) {}

  long num_panels() const { return packed_.num_panels(); }

  // How many of `rows` to take at a time, so that they stay in the L2 cache while the panels pass by.
  long block_rows(long rows) const {
    const long most_rows = std::max(kBlockBytes / (2 * inputs_.stride), kLeastBlockRows);
    return round_up(divide_up(rows, divide_up(rows, most_rows)), Format::kTileRows);
  }

  // One panel of the outputs, for `rows` rows from `first` on. It uses the workspace's `halves`.
  void multiply_panel(long panel, long first, long rows) const {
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

  struct Strips {
    const char* operator[](int v) const { return first + v * gap; }
    const char* first;
    long gap;
  };

  void multiply_strips(Strips stored, int width, long first, long rows, long column) const {
    const long bytes = packed_.strip_bytes(), plain_bytes = packed_.plain_strip_bytes();
    const bool compact = packed_.matrix.compact;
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
    Floats values[V / 2][R][2];
    unrolled<R>([&](int r) { unrolled<V>([&](int v) { values[v / 2][r][v % 2] = tile.value(r, v); }); });
    for (int pair = 0; pair < V / 2; pair++) finish_pair(values[pair], row, R, column + 2 * pair * kLanes);
  }

  // Two strips of some rows. Not inlined: a copy in each tile would make the build much slower.
  [[gnu::noinline]] void finish_pair(const Floats (*values)[2], long first, long count, long column) const {
    const Epilogue epilogue = epilogue_;
    const float *scales = packed_.matrix.scales, *bias = packed_.matrix.bias, *row_scales = inputs_.scales + first;
    const long stride = output_.stride, stored = first_panel_ * kPanelOutputs + column;
    float* out = output_[first] + (epilogue.gated ? column / 2 : column);
    for (long r = 0; r < count; r++, out += stride) {
      Floats pair[2];
      unrolled<2>([&](int v) {
        pair[v] = values[r][v];
        if (Format::kScaled) pair[v] *= load<Floats>(scales + stored + v * kLanes) * row_scales[r];
        if (bias) pair[v] += load<Floats>(bias + stored + v * kLanes);
        if (epilogue.cap) pair[v] = soft_cap(pair[v], epilogue.cap);
        if (epilogue.adds) pair[v] += load<Floats>(out + v * kLanes);
      });
      if (epilogue.gated) {
        store(out, activate(pair[0], pair[1], epilogue.activation));
      } else {
        unrolled<2>([&](int v) { store(out + v * kLanes, pair[v]); });
      }
    }
  }

  Workspace& own_;
  const Packed<Format> packed_;
  const Encoded inputs_;
  const Rows output_;
  const Epilogue epilogue_;
  const long first_panel_;
};

}  // namespace headrace
