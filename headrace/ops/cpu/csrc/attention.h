// Paged causal attention, one kernel for prefill and decode.
//
// Every query folds the context in spans of kSpan positions, counted from position 0, in order.
// Queries that read the same blocks in a span share a tile there: a prompt's rows, a KV head's
// query heads, and sequences with a common prefix. Sharing changes no query's arithmetic.
#pragma once

#include <limits>
#include <numeric>

#include "cache.h"
#include "tile.h"

namespace headrace {

constexpr int kSpan = 128, kSpanBlocks = kSpan / kBlockSize;

// Cuts the rows into groups that start with the same block, as large as leaves every thread work.
inline void plan_attention(Step& step) {
  auto &order = step.own.attention_order, &groups = step.own.attention_groups;
  const auto first_block = [&](int row) { return step.own.rows[row].blocks[0]; };
  order.resize(step.num_rows());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return first_block(a) < first_block(b); });
  const int num_threads = step.team.num_threads();
  const long wanted_groups = divide_up(num_threads == 1 ? 1 : 3 * num_threads, step.model.num_kv_heads);
  const long most_rows = std::min(round_up(divide_up(step.num_rows(), wanted_groups), 2), 32L);
  groups.assign(1, 0);
  for (int i = 1; i < step.num_rows(); i++) {
    if (i - groups.back() == most_rows || first_block(order[i]) != first_block(order[i - 1])) groups.push_back(i);
  }
  groups.push_back(step.num_rows());
}

// One group of rows against one KV head. Query q is head q % fan_ of the group's row q / fan_.
template <class Format>
class Attention {
 public:
  Attention(Step& step, const Op& op, int group, int kv_head)
      : step_(step),
        op_(op),
        cache_(step.model, op.cache),
        order_(step.own.attention_order.data() + step.own.attention_groups[group]),
        num_rows_(step.own.attention_groups[group + 1] - step.own.attention_groups[group]),
        kv_head_(kv_head),
        fan_(step.model.num_heads / step.model.num_kv_heads) {
    const long count = num_rows_ * fan_;
    queries_ = step.own.halves.reserve(count * cache_.size);
    outputs_ = step.own.floats.reserve(count * (cache_.size + sizeof(Query) / sizeof(float)));
    states_ = reinterpret_cast<Query*>(outputs_ + count * cache_.size);
  }

  void run() {
    const int size = step_.model.head_size;
    int length = 0;
    for (int q = 0; q < num_rows_ * fan_; q++) {
      float* out = outputs_ + q * cache_.size;
      const float scale = encode_head<Format>(head(op_.input, op_.input_stride, q), size, cache_.size, out,
                                              queries_ + q * cache_.size);
      std::fill_n(out, cache_.size, 0.0f);
      states_[q] = {scale * step_.model.attention_scale * kLog2E, -kInfinity, 0.0f, row(q / fan_).position + 1};
      length = std::max(length, states_[q].length);
    }
    for (int start = 0; start < length; start += kSpan) {
      for (int first = 0, end; first < num_rows_; first = end) {
        end = first + 1;
        const int position = row(first).position;
        if (position < start || (op_.window && position - op_.window >= start + kSpan - 1)) continue;
        while (end < num_rows_ && share_span(row(first), row(end), start)) end++;
        fold_span(row(end - 1), start, first * fan_, end * fan_);
      }
    }
    for (int q = 0; q < num_rows_ * fan_; q++) {
      float* out = head(op_.output, op_.output_stride, q);
      const float inverse = 1.0f / states_[q].sum;
      for (int i = 0; i < size; i++) out[i] = outputs_[q * cache_.size + i] * inverse;
    }
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();

  struct Query {
    float scale, peak, sum;  // scores are in units of log 2
    int length;
  };

  // The output becomes output * old + (weights . values) * added.
  struct Factors {
    float old, added;
  };

  const Row& row(int i) const { return step_.own.rows[order_[i]]; }

  float* head(float* rows, long stride, int q) const {
    return rows + order_[q / fan_] * stride + (kv_head_ * fan_ + q % fan_) * step_.model.head_size;
  }

  static bool share_span(const Row& a, const Row& b, int start) {
    if (a.blocks == b.blocks) return true;
    if (std::min(a.position, b.position) < start + kSpan - 1) return false;
    const int first = start / kBlockSize;
    return std::equal(a.blocks + first, a.blocks + first + kSpanBlocks, b.blocks + first);
  }

  // `last` is the row that sees most of the span.
  void fold_span(const Row& last, int start, int first_query, int end_query) {
    // Tiles read whole vectors; past the last block they read it again, and the scores are masked.
    for (int i = 0; i < kSpanBlocks; i++) {
      blocks_[i] = cache_.keys(last.blocks[std::min(start / kBlockSize + i, last.position / kBlockSize)], kv_head_);
    }
    for (int q = first_query; q < end_query; q += Format::kTileRows) {
      const int count = std::min(end_query - q, Format::kTileRows);
      const int visible = std::min(states_[q + count - 1].length - start, kSpan);
      const int num_blocks = divide_up(visible, kBlockSize);
      if (q == first_query) touch(num_blocks);
      with_rows<Format::kTileRows>(count, [&](auto R) {
        constexpr int V = tile_vectors<Format>(R);
        Factors factors[R];
        score<R, V>(q, num_blocks);
        for (int r = 0; r < R; r++) mask(scores_[r], states_[q + r], start, num_blocks * kBlockSize);
        weigh<R>(states_ + q, num_blocks * kBlockSize, factors);
        mix<R, V>(q, num_blocks, factors);
      });
    }
  }

  template <int R, int V>
  [[gnu::noinline, gnu::flatten]] void score(int q, int num_blocks) {
    const long size = cache_.size;
    for (int token = 0; token < num_blocks * kBlockSize; token += V * kLanes) {
      const char* columns[V];
      unrolled<V>([&](int v) {
        columns[v] = blocks_[(token + v * kLanes) / kBlockSize] + (token + v * kLanes) % kBlockSize * 4;
      });
      Tile<Format, R, V> tile;
      const uint16_t* queries = queries_ + q * size;
      for (long pair = 0; pair < size / 2; pair += 2) {
        unrolled<2>([&](int i) { tile.add(queries + 2 * (pair + i), size, columns, (pair + i) * kBlockSize * 4); });
      }
      unrolled<V>([&](int v) {
        const Floats scales = Format::kScaled ? load<Floats>(columns[v] + cache_.scales_offset) : splat(1.0f);
        unrolled<R>([&](int r) { store(scores_[r] + token + v * kLanes, tile.value(r, v) * scales); });
      });
    }
  }

  // Pulls the span into the cache. Four streams of real loads keep memory busier than the tiles'
  // own reads do, and unlike a burst of prefetches they cannot be dropped.
  void touch(int num_blocks) const {
    for (int first = 0; first < num_blocks; first += 4) {
      for (long offset = 0; offset < cache_.head_bytes; offset += 64) {
        for (int i = first; i < std::min(first + 4, num_blocks); i++) touch_line(blocks_[i] + offset);
      }
    }
  }

  // Masked positions add exact zeros, so it does not matter how many blocks the tile's other rows need.
  // A span wholly before the window leaves the query as it began.
  void mask(float* scores, const Query& query, int start, int count) const {
    for (int i = 0; op_.cap && i < count; i += kLanes) {
      store(scores + i, soft_cap(load<Floats>(scores + i) * query.scale, op_.cap * kLog2E));
    }
    const int visible = query.length - start;
    for (int i = visible; i < count; i++) scores[i] = -kInfinity;
    for (int i = 0; op_.window && i < std::min(visible - op_.window, count); i++) scores[i] = -kInfinity;
  }

  // Turns scores into weights. The rows go through each stage together, which hides its latency.
  template <int R>
  [[gnu::noinline, gnu::flatten]] void weigh(Query* queries, int count, Factors* factors) {
    Floats peaks[R], sums[R] = {}, scaled_sums[R] = {};
    float scales[R], inverses[R];
    unrolled<R>([&](int r) { peaks[r] = splat(-kInfinity); });
    for (int i = 0; i < count; i += kLanes) {
      unrolled<R>([&](int r) { peaks[r] = larger(load<Floats>(scores_[r] + i), peaks[r]); });
    }
    unrolled<R>([&](int r) {
      scales[r] = op_.cap ? 1.0f : queries[r].scale;
      const float peak = std::max(queries[r].peak, largest(peaks[r]) * scales[r]);
      factors[r] = {power_of_two(splat(queries[r].peak - peak))[0], 1.0f};
      queries[r].peak = peak;
      peaks[r] = splat(-peak);
    });
    for (int i = 0; i < count; i += kLanes) {
      const Floats value_scales =
          Format::kScaled ? load<Floats>(cache_.value_scales(blocks_[i / kBlockSize]) + i % kBlockSize) : Floats{};
      unrolled<R>([&](int r) {
        const Floats weights = power_of_two(multiply_add(load<Floats>(scores_[r] + i), splat(scales[r]), peaks[r]));
        sums[r] += weights;
        if (!Format::kScaled) return store(weights_[r] + i, Format::narrow(weights));
        scaled_sums[r] += weights * value_scales;
        store(scores_[r] + i, weights * value_scales);
      });
    }
    unrolled<R>([&](int r) { queries[r].sum = queries[r].sum * factors[r].old + total(sums[r]); });
    if (!Format::kScaled) return;
    unrolled<R>([&](int r) {
      // Weights that add up to kPeak, times values of at most kPeak, stay inside int32.
      factors[r].added = std::max(total(scaled_sums[r]) / Int16::kPeak, 1e-30f);
      inverses[r] = 1.0f / factors[r].added;
    });
    for (int i = 0; i < count; i += kLanes) {
      unrolled<R>([&](int r) { store(weights_[r] + i, Format::narrow(load<Floats>(scores_[r] + i) * inverses[r])); });
    }
  }

  template <int R, int V>
  [[gnu::noinline, gnu::flatten]] void mix(int q, int num_blocks, const Factors* factors) {
    const long size = cache_.size;
    for (long column = 0; column < size; column += V * kLanes) {
      Tile<Format, R, V> tile;
      for (int block = 0; block < num_blocks; block++) {
        const char* columns[V];
        unrolled<V>([&](int v) {
          columns[v] = blocks_[block] + cache_.values_offset + std::min(column + v * kLanes, size - kLanes) * 4;
        });
        const uint16_t* weights = weights_[0] + block * kBlockSize;
#pragma GCC unroll 2
        for (long pair = 0; pair < kBlockSize / 2; pair++) tile.add(weights + 2 * pair, kSpan, columns, pair * size * 4);
      }
      unrolled<V>([&](int v) {
        if (column + v * kLanes >= size) return;
        unrolled<R>([&](int r) {
          float* out = outputs_ + (q + r) * size + column + v * kLanes;
          store(out, multiply_add(load<Floats>(out), splat(factors[r].old), tile.value(r, v) * factors[r].added));
        });
      });
    }
  }

  Step& step_;
  const Op& op_;
  const Cache<Format> cache_;
  const int* const order_;
  const int num_rows_, kv_head_, fan_;
  uint16_t* queries_;  // [query][size]
  float* outputs_;     // [query][size]
  Query* states_;
  char* blocks_[kSpanBlocks];
  alignas(64) float scores_[Format::kTileRows][kSpan];
  alignas(64) uint16_t weights_[Format::kTileRows][kSpan];
};

template <class Format>
void attend(Step& step, const Op& op) {
  const long num_groups = step.own.attention_groups.size() - 1, num_heads = step.model.num_kv_heads;
  // A block's heads lie side by side, so what the CPU reads past one task's head is the next task's.
  step.team.run(num_groups * num_heads,
                [&](long task) { Attention<Format>(step, op, task / num_heads, task % num_heads).run(); });
}

}  // namespace headrace
