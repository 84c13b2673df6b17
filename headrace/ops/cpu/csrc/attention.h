// Paged causal attention, one kernel for prefill and decode.
//
// Every query folds the context in spans of kSpan positions, counted from position 0, in order.
// Queries that read the same blocks in a span share a tile there: a prompt's rows, a KV head's
// query heads, and sequences with a common prefix. Sharing changes no query's arithmetic.
#pragma once

#include <limits>
#include <numeric>

#include "kv_cache.h"
#include "pass.h"
#include "tile.h"

namespace headrace {

constexpr int kSpan = 128, kSpanBlocks = kSpan / kBlockSize;

struct AttendOp {
  Rows queries, output;
  Heads heads;
  Cache cache;
  const float* sinks;   // [heads], or null
  int32_t window;       // how many positions a query sees, its own included; 0 for all
  int32_t hides_first;  // whether position 0 is seen only by itself
  float scale, cap;     // scores become cap * tanh(x / cap); 0 for no cap

  int first_seen(int position) const {
    return std::max(window ? position + 1 - window : 0, hides_first && position > 0 ? 1 : 0);
  }
};

// Cuts the rows into groups that see the same block first, as large as leaves every thread work.
inline AttentionPlan plan_attention(const Pass& pass, const AttendOp& op) {
  // Of a task. It fetches each span once for all of its queries, so it takes more rows where a row has few.
  constexpr long kUsualRows = 32, kLeastQueries = 192, kMostQueries = 512, kLeastHeads = 4;
  const long num_rows = pass.num_rows(), num_threads = pass.team.num_threads(), fan = op.heads.fan();
  std::vector<int> first_blocks(num_rows), order(num_rows), starts{0};
  for (long i = 0; i < num_rows; i++) {
    const Row& row = pass.row(i);
    const bool continues = i > 0 && pass.row(i - 1).slot == row.slot;
    first_blocks[i] = continues ? first_blocks[i - 1] : pass.block(op.cache, row, op.first_seen(row.position));
  }
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return first_blocks[a] < first_blocks[b]; });
  const long wanted_groups = divide_up(num_threads == 1 ? 1 : 3 * num_threads, op.heads.num_kv_heads);
  const long full_rows = std::clamp(kUsualRows, divide_up(kLeastQueries, fan), divide_up(kMostQueries, fan));
  const long most_rows = std::min(round_up(divide_up(num_rows, wanted_groups), 2), full_rows);
  for (int i = 1; i < num_rows; i++) {
    if (i - starts.back() == most_rows || first_blocks[order[i]] != first_blocks[order[i - 1]]) starts.push_back(i);
  }
  // Where that leaves threads idle, they divide a KV head's query heads.
  const long num_tasks = starts.size() * op.heads.num_kv_heads;
  const long num_parts = std::max(std::min(num_threads / num_tasks, fan / kLeastHeads), 1L);
  starts.push_back(num_rows);
  const int heads_per_task = divide_up(fan, num_parts);
  return {op.cache.group, op.heads.num_heads, op.heads.num_kv_heads, heads_per_task, order, starts};
}

inline const AttentionPlan& find_plan(Pass& pass, const AttendOp& op) {
  for (const AttentionPlan& plan : pass.own.attention_plans) {
    const bool same_heads = plan.num_heads == op.heads.num_heads && plan.num_kv_heads == op.heads.num_kv_heads;
    if (same_heads && plan.cache_group == op.cache.group) return plan;
  }
  return pass.own.attention_plans.emplace_back(plan_attention(pass, op));
}

// Some rows, and some of the query heads of one KV head.
struct AttentionTask {
  const int* rows;
  int num_rows, kv_head, first_head, num_heads;
};

// Query q is the task's head q % num_heads in its row q / num_heads.
template <class Format>
class Attention {
 public:
  Attention(Pass& pass, const AttendOp& op, const AttentionTask& task)
      : pass_(pass), op_(op), layout_(op.heads, op.cache.is_fp8), task_(task) {
    const long count = task.num_rows * task.num_heads;
    const long num_widened = layout_.is_fp8 ? kSpanBlocks * layout_.wide_bytes / 2 : 0;
    const long num_latent = layout_.is_latent ? kSpan * layout_.value_size : 0;
    uint16_t* halves = pass.own.halves.reserve(num_widened + num_latent + count * layout_.key_size);
    widened_ = reinterpret_cast<char*>(halves);
    latent_values_ = halves + num_widened;
    queries_ = latent_values_ + num_latent;
    outputs_ = pass.own.floats.reserve(count * (layout_.value_size + sizeof(Query) / sizeof(float)) + layout_.key_size);
    states_ = reinterpret_cast<Query*>(outputs_ + count * layout_.value_size + layout_.key_size);
  }

  void run() {
    const int fan = task_.num_heads;
    int lowest = row(0).position, highest = lowest;
    for (int i = 0; i < task_.num_rows; i++) {
      lowest = std::min(lowest, row(i).position), highest = std::max(highest, row(i).position);
      for (int head = 0; head < fan; head++) begin_query(i * fan + head, task_.rows[i], task_.first_head + head);
    }
    for (int start = op_.first_seen(lowest) / kSpan * kSpan; start <= highest; start += kSpan) {
      for (int first = 0, end; first < task_.num_rows; first = end) {
        end = first + 1;
        int position = row(first).position;
        if (position < start || op_.first_seen(position) >= start + kSpan) continue;
        while (end < task_.num_rows && share_span(row(first), row(end), start)) {
          position = std::min(position, row(end++).position);
        }
        fold_span(row(end - 1), start, std::max(op_.first_seen(position) - start, 0), first * fan, end * fan);
      }
    }
    const int size = op_.heads.value_size();
    for (int q = 0; q < task_.num_rows * fan; q++) {
      float* out = op_.output[task_.rows[q / fan]] + (task_.first_head + q % fan) * size;
      const float inverse = 1.0f / states_[q].sum;
      for (int i = 0; i < size; i++) out[i] = outputs_[q * layout_.value_size + i] * inverse;
    }
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  static constexpr int kWidestTile = 4 * kLanes, kBlocksAhead = 2;

  struct Query {
    float scale, peak, sum;  // scores are in units of log 2
    int length;
    float part_scales[2];  // of a latent query: its rotary part's, and the rest's
  };

  // The output becomes output * old + (weights . values) * added.
  struct Factors {
    float old, added;
  };

  // The positions of a span that a tile reads, in whole blocks.
  struct Range {
    int begin, end;
  };

  const Row& row(int i) const { return pass_.row(task_.rows[i]); }

  void begin_query(int q, int row, int head) {
    const float* x = op_.queries[row] + head * op_.heads.size;
    uint16_t* encoded = queries_ + q * layout_.key_size;
    float* out = outputs_ + q * layout_.value_size;  // scratch until it is zeroed
    Query& query = states_[q] = {1.0f, -kInfinity, 0.0f, pass_.row(row).position + 1, {}};
    const auto encode = layout_.is_fp8 ? encode_head<typename Fp8<Format>::Query> : encode_head<Format>;
    if (layout_.is_latent) {
      const int front = op_.heads.size - op_.heads.latent_size;
      query.part_scales[0] = encode(x, front, out, encoded);
      query.part_scales[1] = encode(x + front, op_.heads.latent_size, out, encoded + layout_.front_size);
    } else {
      query.scale = encode(x, op_.heads.size, out, encoded);
    }
    query.scale = query.scale * op_.scale * kLog2E;
    if (op_.sinks) query.peak = op_.sinks[head] * kLog2E, query.sum = 1.0f;
    std::fill_n(out, layout_.value_size, 0.0f);
  }

  bool share_span(const Row& a, const Row& b, int start) const {
    if (a.slot == b.slot) return true;
    if (std::min(a.position, b.position) < start + kSpan - 1) return false;
    const int32_t* blocks = pass_.table.blocks_of(op_.cache.group, a.slot) + start / kBlockSize;
    return std::equal(blocks, blocks + kSpanBlocks, pass_.table.blocks_of(op_.cache.group, b.slot) + start / kBlockSize);
  }

  // `last` is the row that sees furthest into the span, and none sees its first `unseen` positions.
  void fold_span(const Row& last, int start, int unseen, int first_query, int end_query) {
    // Tiles read whole vectors. In place of a block that no row sees they read the nearest that one
    // does, and the scores are masked.
    const int32_t* table = pass_.table.blocks_of(op_.cache.group, last.slot) + start / kBlockSize;
    const int first_block = unseen / kBlockSize, last_block = std::min(last.position - start, kSpan - 1) / kBlockSize;
    const auto stored = [&](int block) { return layout_.keys(op_.cache, table[block], task_.kv_head); };
    const auto widened = [&](int block) { return widened_ + block * layout_.wide_bytes; };
    for (int i = 0; i < kSpanBlocks; i++) {
      const int block = std::clamp(i, first_block, last_block);
      keys_[i] = layout_.is_fp8 ? widened(block) : stored(block);
      values_[i] = keys_[i] + layout_.values_offset;
    }
    const int begin = unseen / kWidestTile * kWidestTile;
    if (!layout_.is_fp8) touch(first_block, last_block + 1);
    for (int i = first_block; layout_.is_fp8 && i <= last_block; i++) {
      layout_.widen(stored(i), stored(std::min(i + kBlocksAhead, (last.position - start) / kBlockSize)), widened(i));
    }
    for (int i = begin / kBlockSize; layout_.is_latent && i <= last_block; i++) {
      char* values = reinterpret_cast<char*>(latent_values_ + i * kBlockSize * layout_.value_size);
      layout_.extract_values(keys_[i], values);
      values_[i] = values;
    }
    for (int q = first_query; q < end_query; q += Format::kTileRows) {
      const int count = std::min(end_query - q, Format::kTileRows);
      const int visible = std::min(states_[q + count - 1].length - start, kSpan);
      const Range range{begin, static_cast<int>(round_up(visible, kBlockSize))};
      with_rows<Format::kTileRows>(count, [&](auto R) {
        constexpr int V = tile_vectors<Format>(R);
        Factors factors[R];
        for (int part = 0; part <= layout_.is_latent; part++) score<R, V>(q, range, part);
        for (int r = 0; r < R; r++) mask(scores_[r], states_[q + r], start, range);
        weigh<R>(states_ + q, range, factors);
        mix<R, V>(q, range, factors);
      });
    }
  }

  // A latent key has two parts, each with its own scale. Any other is all part 0.
  template <int R, int V>
  [[gnu::noinline, gnu::flatten]] void score(int q, Range range, int part) {
    const long size = layout_.key_size, scales_offset = layout_.scales_offset + part * kBlockSize * sizeof(float);
    const long first_pair = part ? layout_.front_size / 2 : 0, end_pair = (part ? size : layout_.front_size) / 2;
    for (unsigned token = range.begin; token < unsigned(range.end); token += V * kLanes) {
      const char* columns[V];
      unrolled<V>([&](int v) {
        columns[v] = keys_[(token + v * kLanes) / kBlockSize] + (token + v * kLanes) % kBlockSize * 4;
      });
      Tile<Format, R, V> tile;
      const uint16_t* queries = queries_ + q * size;
      for (long pair = first_pair; pair < end_pair; pair += 2) {
        unrolled<2>([&](int i) { tile.add(queries + 2 * (pair + i), size, columns, (pair + i) * kBlockSize * 4); });
      }
      unrolled<V>([&](int v) {
        const Floats scales = layout_.has_scales() ? load<Floats>(columns[v] + scales_offset) : splat(1.0f);
        unrolled<R>([&](int r) { store(scores_[part * R + r] + token + v * kLanes, tile.value(r, v) * scales); });
      });
    }
    for (int r = 0; part && r < R; r++) join_parts(scores_[r], scores_[R + r], states_[q + r], range);
  }

  [[gnu::noinline]] static void join_parts(float* front, const float* back, const Query& query, Range range) {
    const Floats front_scale = splat(query.part_scales[0]), back_scale = splat(query.part_scales[1]);
    for (int i = range.begin; i < range.end; i += kLanes) {
      store(front + i, multiply_add(load<Floats>(back + i), back_scale, load<Floats>(front + i) * front_scale));
    }
  }

  // Pulls blocks into the cache. Four streams of real loads keep memory busier than the tiles'
  // own reads do, and unlike a burst of prefetches they cannot be dropped.
  void touch(int first_block, int end_block) const {
    for (int first = first_block; first < end_block; first += 4) {
      for (long offset = 0; offset < layout_.head_bytes; offset += 64) {
        for (int i = first; i < std::min(first + 4, end_block); i++) touch_line(keys_[i] + offset);
      }
    }
  }

  // Masked positions add exact zeros, so it does not matter how many blocks the tile's other rows need.
  // A span wholly before the window leaves the query as it began.
  void mask(float* scores, const Query& query, int start, Range range) const {
    for (int i = range.begin; op_.cap && i < range.end; i += kLanes) {
      store(scores + i, soft_cap(load<Floats>(scores + i) * query.scale, op_.cap * kLog2E));
    }
    const int unseen = std::min(op_.first_seen(query.length - 1) - start, range.end);
    for (int i = range.begin; i < unseen; i++) scores[i] = -kInfinity;
    for (int i = query.length - start; i < range.end; i++) scores[i] = -kInfinity;
  }

  // Turns scores into weights. The rows go through each stage together, which hides its latency.
  template <int R>
  [[gnu::noinline, gnu::flatten]] void weigh(Query* queries, Range range, Factors* factors) {
    Floats peaks[R], sums[R] = {}, scaled_sums[R] = {};
    float scales[R], inverses[R];
    unrolled<R>([&](int r) { peaks[r] = splat(-kInfinity); });
    for (long i = range.begin; i < range.end; i += kLanes) {
      unrolled<R>([&](int r) { peaks[r] = larger(load<Floats>(scores_[r] + i), peaks[r]); });
    }
    unrolled<R>([&](int r) {
      scales[r] = op_.cap ? 1.0f : queries[r].scale;
      const float peak = std::max(queries[r].peak, largest(peaks[r]) * scales[r]);
      factors[r] = {power_of_two(splat(queries[r].peak - peak))[0], 1.0f};
      queries[r].peak = peak;
      peaks[r] = splat(-peak);
    });
    for (long i = range.begin; i < range.end; i += kLanes) {
      const Floats value_scales =
          layout_.has_scales() ? load<Floats>(layout_.value_scales(keys_[i / kBlockSize]) + i % kBlockSize) : splat(1);
      unrolled<R>([&](int r) {
        const Floats weights = power_of_two(multiply_add(load<Floats>(scores_[r] + i), splat(scales[r]), peaks[r]));
        sums[r] += weights;
        if (!Format::kScaled) return store(weights_[r] + i, Format::narrow(weights * value_scales));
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
    for (long i = range.begin; i < range.end; i += kLanes) {
      unrolled<R>([&](int r) { store(weights_[r] + i, Format::narrow(load<Floats>(scores_[r] + i) * inverses[r])); });
    }
  }

  template <int R, int V>
  [[gnu::noinline, gnu::flatten]] void mix(int q, Range range, const Factors* factors) {
    const long size = layout_.value_size, first_block = range.begin / kBlockSize, end_block = range.end / kBlockSize;
    for (long column = 0; column < size; column += V * kLanes) {
      Tile<Format, R, V> tile;
      for (long block = first_block; block < end_block; block++) {
        const char* columns[V];
        unrolled<V>([&](int v) {
          columns[v] = values_[block] + std::min(column + v * kLanes, size - kLanes) * 4;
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

  const Pass& pass_;
  const AttendOp& op_;
  const KvLayout<Format> layout_;
  const AttentionTask task_;
  uint16_t* queries_;        // [query][key size]
  char* widened_;            // a span's FP8 blocks, in 16 bits
  uint16_t* latent_values_;  // a span's, as other values lie in their blocks
  float* outputs_;           // [query][value size]
  Query* states_;
  char* keys_[kSpanBlocks];
  const char* values_[kSpanBlocks];
  alignas(64) float scores_[2 * Format::kTileRows][kSpan];  // the later rows are for a latent key's second part
  alignas(64) uint16_t weights_[Format::kTileRows][kSpan];
};

template <class Format>
void attend(Pass& pass, const AttendOp& op) {
  pass.apply_deferred();
  const AttentionPlan& plan = find_plan(pass, op);
  const int fan = op.heads.fan(), num_parts = divide_up(fan, plan.heads_per_task);
  const int tasks_per_group = op.heads.num_kv_heads * num_parts;
  // A block's heads lie side by side, so what the CPU reads past one task's head is the next task's.
  pass.team.run((plan.starts.size() - 1) * tasks_per_group, [&](long number) {
    // A prompt's last rows see the most, so they go first.
    const int group = plan.starts.size() - 2 - number / tasks_per_group, kv_head = number % tasks_per_group / num_parts;
    const int skipped = number % num_parts * plan.heads_per_task;
    const AttentionTask task{plan.order.data() + plan.starts[group], plan.starts[group + 1] - plan.starts[group],
                             kv_head, kv_head * fan + skipped, std::min(plan.heads_per_task, fan - skipped)};
    Attention<Format>(pass, op, task).run();
  });
}

}  // namespace headrace
