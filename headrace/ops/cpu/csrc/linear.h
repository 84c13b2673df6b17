// Matrix products, with the norm before them and the bias, activation or residual after them.
#pragma once

#include "matrix.h"
#include "tile.h"

namespace headrace {

inline void rms_norm(const Model& model, const float* x, const float* weights, int padded_size, float* out) {
  Floats squares{};
  for (int i = 0; i < padded_size; i += kLanes) {
    const Floats v = load<Floats>(x + i);
    squares = multiply_add(v, v, squares);
  }
  const float factor = 1.0f / std::sqrt(total(squares) / model.hidden_size + model.norm_epsilon);
  for (int i = 0; i < padded_size; i += kLanes) {
    store(out + i, load<Floats>(x + i) * factor * load<Floats>(weights + i));
  }
}

inline void normalize(Step& step, const Op& op) {
  step.for_each_row([&](long row) {
    const int size = op.input_stride;
    float* out = op.output + row * op.output_stride;
    float* normed = op.kind == kAddNormalized ? step.own.floats.reserve(size) : out;
    rms_norm(step.model, op.input + row * size, op.norm, size, normed);
    for (int i = 0; i < size && normed != out; i++) out[i] += normed[i];
  });
}

// silu, or gelu in its tanh approximation.
inline Floats activate(Floats x, bool gelu) {
  return x / over_sigmoid(gelu ? x * (1.5957691f + 0.07135481f * x * x) : x);
}

// One more cache line, or rows of 4 KiB would all fall into one cache set.
inline long encoded_stride(const Matrix& matrix) { return matrix.inputs + 32; }

template <class Format>
class Linear {
 public:
  Linear(Step& step, const Op& op)
      : step_(step),
        op_(op),
        packed_{op.matrix},
        stride_(encoded_stride(op.matrix)),
        inputs_(step.encoded),
        scales_(step.encoded_scales) {}

  void run() {
    step_.for_each_row([&](long row) { encode_row(row); });
    // A block of rows stays in the L2 cache while the panels pass by.
    const long rows = step_.num_rows(), panels = packed_.num_panels();
    const long most_rows = std::max(kBlockBytes / (2 * stride_), kLeastBlockRows);
    const long block_rows = round_up(divide_up(rows, divide_up(rows, most_rows)), Format::kTileRows);
    step_.team.run(divide_up(rows, block_rows) * panels, [&](long task) {
      const long first = task / panels * block_rows;
      multiply_panel(task % panels, first, std::min(block_rows, rows - first));
    });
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

  void encode_row(long row) {
    const int size = op_.matrix.inputs;
    const float* x = op_.input + row * op_.input_stride;
    if (op_.norm) {
      float* normed = step_.own.floats.reserve(size);
      rms_norm(step_.model, x, op_.norm, size, normed);
      x = normed;
    }
    scales_[row] = encode<typename Format::Input>(x, size, inputs_ + row * stride_);
  }

  void multiply_panel(long panel, long first, long rows) const {
    const int width = tile_vectors<Format>(std::min<long>(rows, Format::kTileRows));
    for (int strip = 0; strip < kPanelStrips; strip += width) {
      const Strips stored{packed_.strip(panel, strip), packed_.num_panels() * packed_.strip_bytes()};
      multiply_strips(stored, width, first, rows, panel * kPanelOutputs + strip * kLanes);
    }
  }

  void multiply_strips(Strips stored, int width, long first, long rows, long column) const {
    const long bytes = packed_.strip_bytes(), plain_bytes = packed_.plain_strip_bytes();
    const bool compact = op_.matrix.compact;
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
        char* expanded = reinterpret_cast<char*>(step_.own.halves.reserve(width * plain_bytes / 2));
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
    const uint16_t* inputs = inputs_ + row * stride_;
    const long stride = stride_, bytes = packed_.plain_strip_bytes();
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
    const uint16_t* inputs = inputs_ + row * stride_;
    const long stride = stride_, bytes = packed_.strip_bytes(), plain_bytes = packed_.plain_strip_bytes();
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
    for (int r = 0; r < R; r++) finish<V>(values[r], row + r, column);
  }

  template <int V>
  void finish(Floats (&values)[V], long row, long column) const {
    const Matrix& matrix = op_.matrix;
    float* out = op_.output + row * op_.output_stride;
    for (int v = 0; v < V; v++) {
      if (Format::kScaled) values[v] *= load<Floats>(matrix.scales + column + v * kLanes) * scales_[row];
      if (matrix.bias) values[v] += load<Floats>(matrix.bias + column + v * kLanes);
      if (op_.cap) values[v] = soft_cap(values[v], op_.cap);
    }
    if (op_.kind == kGatedLinear) {  // strips alternate between gate and up
      for (int v = 0; v < V; v += 2) {
        store(out + (column + v * kLanes) / 2, activate(values[v], step_.model.gelu) * values[v + 1]);
      }
      return;
    }
    for (int v = 0; v < V; v++) {
      float* to = out + column + v * kLanes;
      store(to, op_.kind == kAddLinear ? values[v] + load<Floats>(to) : values[v]);
    }
  }

  Step& step_;
  const Op& op_;
  const Packed<Format> packed_;
  const long stride_;
  uint16_t* const inputs_;
  float* const scales_;
};

}  // namespace headrace
