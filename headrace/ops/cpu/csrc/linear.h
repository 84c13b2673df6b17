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

inline Floats silu(Floats x) {
  const Floats exponent = -larger(x * kLog2E, splat(-126.0f));
  return x / (1.0f + power_of_two(exponent));
}

template <class Format>
class Linear {
 public:
  Linear(Step& step, const Op& op)
      : step_(step),
        op_(op),
        packed_{op.matrix},
        // One more cache line, or rows of 4 KiB would all fall into one cache set.
        stride_(op.matrix.inputs + 32),
        inputs_(step.encoded.reserve(step.num_rows() * stride_)),
        scales_(step.encoded_scales.reserve(step.num_rows())) {}

  void run() {
    step_.for_each_row([&](long row, int thread) { encode_row(row, thread); });
    // A block of rows stays in the L2 cache while the panels pass by.
    const long rows = step_.num_rows(), panels = packed_.num_panels();
    const long most_rows = std::max(kBlockBytes / (2 * stride_), kLeastBlockRows);
    const long block_rows = round_up(divide_up(rows, divide_up(rows, most_rows)), Format::kTileRows);
    step_.pool.run(divide_up(rows, block_rows) * panels, [&](long task, int) {
      const long first = task / panels * block_rows;
      multiply_panel(task % panels, first, std::min(block_rows, rows - first));
    });
  }

 private:
  static constexpr long kBlockBytes = 256 << 10, kLeastBlockRows = 66;
  static constexpr long kPairBytes = Packed<Format>::kPairBytes;
  static constexpr int kPairsPerLine = 64 / kPairBytes;
  static constexpr long kPrefetchBytes = 768;

  // Where a tile prefetches, from the start of its strips, and how far that moves per line read.
  struct Prefetch {
    long offset, advance;
  };

  void encode_row(long row, int thread) {
    const int size = op_.matrix.inputs;
    const float* x = op_.input + row * op_.input_stride;
    if (op_.norm) {
      float* normed = step_.scratch[thread].floats.reserve(size);
      rms_norm(step_.model, x, op_.norm, size, normed);
      x = normed;
    }
    scales_[row] = encode<typename Format::Input>(x, size, inputs_ + row * stride_);
  }

  void multiply_panel(long panel, long first, long rows) const {
    const long passes = divide_up(rows, Format::kTileRows), bytes = packed_.strip_bytes();
    const int width = tile_vectors<Format>(std::min<long>(rows, Format::kTileRows));
    for (int strip = 0; strip < kPanelStrips; strip += width) {
      for (long pass = 0, row = 0; pass < passes; pass++) {
        const long count = divide_up(rows - row, passes - pass);
        // Several passes share the fetching of the next panel, so memory is busy during all.
        const Prefetch prefetch = passes == 1 ? Prefetch{kPrefetchBytes, 64}
                                              : Prefetch{bytes + bytes * pass / passes, divide_up(64, passes)};
        with_rows<Format::kTileRows>(count, [&](auto R) {
          constexpr int V = tile_vectors<Format>(R);
          if (width == V) return multiply_tile<R, V>(panel, strip, first + row, prefetch);
          multiply_tile<R, 2>(panel, strip, first + row, prefetch);
        });
        row += count;
      }
    }
  }

  template <int R, int V>
  [[gnu::noinline, gnu::flatten]] void multiply_tile(long panel, int strip, long row, Prefetch prefetch) const {
    const char* columns[V];
    unrolled<V>([&](int v) { columns[v] = packed_.strip(panel, strip + v); });
    const uint16_t* inputs = inputs_ + row * stride_;
    const long stride = stride_, bytes = packed_.strip_bytes();
    Tile<Format, R, V> tile;
    for (long offset = 0; offset < bytes; offset += 64, inputs += 2 * kPairsPerLine) {
      unrolled<V>([&](int v) { fetch_line(columns[v] + prefetch.offset); });
      prefetch.offset += prefetch.advance;
      unrolled<kPairsPerLine>([&](int i) { tile.add(inputs + 2 * i, stride, columns, offset + i * kPairBytes); });
    }
    Floats values[R][V];
    unrolled<R>([&](int r) { unrolled<V>([&](int v) { values[r][v] = tile.value(r, v); }); });
    for (int r = 0; r < R; r++) finish<V>(values[r], row + r, panel * kPanelOutputs + strip * kLanes);
  }

  template <int V>
  void finish(Floats (&values)[V], long row, long column) const {
    const Matrix& matrix = op_.matrix;
    float* out = op_.output + row * op_.output_stride;
    for (int v = 0; v < V; v++) {
      if (Format::kScaled) values[v] *= load<Floats>(matrix.scales + column + v * kLanes) * scales_[row];
      if (matrix.bias) values[v] += load<Floats>(matrix.bias + column + v * kLanes);
    }
    if (op_.kind == kGatedLinear) {  // strips alternate between gate and up
      for (int v = 0; v < V; v += 2) store(out + (column + v * kLanes) / 2, silu(values[v]) * values[v + 1]);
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
