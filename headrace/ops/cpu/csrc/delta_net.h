// A gated delta net, in float32, as ops/reference/delta_net.py defines it. A task is one value head of one
// run. It takes the tokens one by one, always with the same arithmetic, so chunking changes no bit.
//
// A slot's state covers confirmed tokens only. Drafts advance a copy, and leave their inputs in a ring,
// from which the next run replays those that were accepted.
#pragma once

#include "rowwise.h"
#include "tile.h"

namespace headrace {

struct DeltaNet {
  int32_t num_key_heads, num_value_heads, key_size, value_size, width;
};

struct RecurOp {
  Rows input, output;
  DeltaNet net;
  Cache snapshots;
  float* slots;
  const float *convolution, *decay_rates, *decay_biases;
  Norm norm;
};

// What is kept for one value head, counted in floats. Heads that share a key head each convolve it for
// themselves, so no two tasks share any memory.
//
// An input:  query | key | value | b, a, each padded
// A state:   the matrix, as strips of [key size][kStripValues] | the last width - 1 inputs
// A slot:    the number of tokens in its state | a state | a ring of kMaxDrafts inputs
// A block has a state for each head.
struct HeadLayout {
  static constexpr int kStripVectors = 4, kStripValues = kStripVectors * kLanes, kLine = 16;

  explicit HeadLayout(const DeltaNet& net)
      : keys(round_up(net.key_size, kLine)),
        values(round_up(net.value_size, kStripValues)),
        channels(2 * keys + values),
        input(channels + kLine),
        matrix(net.key_size * values),
        state(matrix + (net.width - 1) * input),
        slot(kLine + state + kMaxDrafts * input) {}

  const long keys, values, channels, input, matrix, state, slot;
};

class DeltaHead {
 public:
  DeltaHead(Pass& pass, const RecurOp& op, int head)
      : pass_(pass),
        op_(op),
        net_(op.net),
        layout_(op.net),
        head_(head),
        copy_(pass.own.floats.reserve(layout_.state + (2 * net_.width + 2 * kBlockSize) * layout_.input)),
        weights_(copy_ + layout_.state),
        window_(weights_ + net_.width * layout_.input),
        inputs_(window_ + (net_.width - 1) * layout_.input),
        mixed_(inputs_ + kBlockSize * layout_.input) {
    for (int i = 0; i < net_.width; i++) gather(op.convolution + i * num_channels(), weights_ + i * layout_.input);
  }

  void run(const Run& run, long first_row) const {
    const Row& row = pass_.row(first_row);
    const int start = row.position, end = start + run.count;
    const int confirmed = std::min(pass_.table.states[run.slot].length, end);
    float* const slot = op_.slots + (long{run.slot} * net_.num_value_heads + head_) * layout_.slot;
    float* state = slot + HeadLayout::kLine;
    float* const ring = state + layout_.state;

    int position = start;
    if (start == 0) {
      std::fill_n(state, layout_.state, 0.0f);
    } else if (start == run.first_unwritten) {
      std::copy_n(snapshot(pass_.block(op_.snapshots, row, start - 1)), layout_.state, state);
    } else {
      position = std::clamp(load<int32_t>(slot), start - kMaxDrafts, start);
    }
    store<int32_t>(slot, std::max(position, confirmed));

    while (position < end) {
      const bool replays = position < start, is_draft = position >= confirmed;
      if (is_draft && state != copy_) state = std::copy_n(state, layout_.state, copy_) - layout_.state;
      const int stop = std::min({replays ? start : end, is_draft ? end : confirmed, (position / kBlockSize + 1) * kBlockSize});
      const long count = stop - position, first = first_row + position - start;

      for (long i = 0; i < count; i++) {
        float *input = inputs_ + i * layout_.input, *kept = ring + (position + i) % kMaxDrafts * layout_.input;
        replays ? (void)std::copy_n(kept, layout_.input, input) : read_input(first + i, input);
        if (is_draft && !replays) std::copy_n(input, layout_.input, kept);
      }
      advance(state, count);
      position = stop;
      if (replays) continue;

      for (long i = 0; i < count; i++) write_output(first + i, mixed_ + i * layout_.input + 2 * layout_.keys);
      const long block = stop % kBlockSize ? kNoSnapshot : pass_.block(op_.snapshots, row, stop - 1);
      if (block != kNoSnapshot) std::copy_n(state, layout_.state, snapshot(block));
    }
  }

 private:
  static constexpr long kNoSnapshot = -1;  // ops/table.py
  static constexpr int kStripVectors = HeadLayout::kStripVectors, kStripValues = HeadLayout::kStripValues;

  // What a token needs beside its query, key and value.
  struct Factors {
    float decay, strength, query_dot_key;
  };

  long num_channels() const { return 2L * net_.num_key_heads * net_.key_size + net_.num_value_heads * net_.value_size; }

  float* snapshot(long block) const {
    return reinterpret_cast<float*>(op_.snapshots.data) + (block * net_.num_value_heads + head_) * layout_.state;
  }

  // This head's share of [queries | keys | values], laid out as an input.
  void gather(const float* channels, float* to) const {
    const long all_keys = net_.num_key_heads * net_.key_size;
    const float* query = channels + head_ / (net_.num_value_heads / net_.num_key_heads) * net_.key_size;
    const float* value = channels + 2 * all_keys + head_ * net_.value_size;
    std::fill_n(to, layout_.input, 0.0f);
    std::copy_n(query, net_.key_size, to);
    std::copy_n(query + all_keys, net_.key_size, to + layout_.keys);
    std::copy_n(value, net_.value_size, to + 2 * layout_.keys);
  }

  void read_input(long row, float* to) const {
    gather(op_.input[row], to);
    const float* b = op_.input[row] + num_channels() + net_.num_value_heads * net_.value_size + head_;
    to[layout_.channels] = *b;
    to[layout_.channels + 1] = b[net_.num_value_heads];
  }

  // Takes in the first `count` of `inputs_`, and leaves each one's result in `mixed_`, in place of its value.
  void advance(float* state, long count) const {
    const long num_recent = layout_.state - layout_.matrix;
    std::copy_n(state + layout_.matrix, num_recent, window_);
    Factors factors[kBlockSize];
    for (long i = 0; i < count; i++) factors[i] = prepare(i);
    std::copy_n(window_ + count * layout_.input, num_recent, state + layout_.matrix);

    // The matrix's columns do not meet, so a strip of them stays in the L1 cache for all the tokens.
    for (long column = 0; column < layout_.values; column += kStripValues) {
      float* strip = state + column * net_.key_size;
      for (long i = 0; i < count; i++) {
        const float* ahead = i + 1 < count ? strip : strip + net_.key_size * kStripValues;
        update(strip, ahead, column, mixed_ + i * layout_.input, factors[i]);
      }
    }
  }

  // Convolves one input into `mixed_`, and scales its query and key.
  Factors prepare(long index) const {
    const long stride = layout_.input, keys = layout_.keys;
    const float *window = window_ + index * stride, *input = inputs_ + index * stride;
    float *query = mixed_ + index * stride, *key = query + keys;
    for (long i = 0; i < layout_.channels; i += kLanes) {
      Floats sum{};
      for (int j = 0; j < net_.width; j++) {
        sum = multiply_add(load<Floats>(window + j * stride + i), load<Floats>(weights_ + j * stride + i), sum);
      }
      store(query + i, sum / over_sigmoid(sum));
    }
    const float query_scale = 1.0f / std::sqrt((dot(query, query) + 1e-6f) * net_.key_size);
    const float key_scale = 1.0f / std::sqrt(dot(key, key) + 1e-6f);
    for (long i = 0; i < keys; i++) query[i] *= query_scale, key[i] *= key_scale;

    const float b = input[layout_.channels], a = input[layout_.channels + 1] + op_.decay_biases[head_];
    const float softplus = a > 20.0f ? a : std::log1p(std::exp(a));
    return {std::exp(op_.decay_rates[head_] * softplus), 1.0f / (1.0f + std::exp(-b)), dot(query, key)};
  }

  float dot(const float* a, const float* b) const {
    Floats sum{};
    for (long i = 0; i < layout_.keys; i += kLanes) sum = multiply_add(load<Floats>(a + i), load<Floats>(b + i), sum);
    return total(sum);
  }

  // One walk over the old strip serves the key and the query, since the query's product with the new one
  // is decay * (query . old) + (query . key) * correction. It prefetches the strip at `ahead`.
  [[gnu::noinline]] void update(float* strip, const float* ahead, long column, float* mixed, Factors factors) const {
    const long size = net_.key_size;
    const float *query = mixed, *key = mixed + layout_.keys;
    float* value = mixed + 2 * layout_.keys + column;
    const Floats decay = splat(factors.decay);
    Floats by_key[kStripVectors] = {}, by_query[kStripVectors] = {}, corrections[kStripVectors];
    for (long i = 0; i < size; i++) {
      unrolled<kStripVectors>([&](int v) {
        const Floats old = load<Floats>(strip + i * kStripValues + v * kLanes);
        by_key[v] = multiply_add(old, splat(key[i]), by_key[v]);
        by_query[v] = multiply_add(old, splat(query[i]), by_query[v]);
      });
    }
    unrolled<kStripVectors>([&](int v) {
      corrections[v] = (load<Floats>(value + v * kLanes) - by_key[v] * decay) * factors.strength;
      store(value + v * kLanes, multiply_add(by_query[v], decay, corrections[v] * factors.query_dot_key));
    });
    for (long i = 0; i < size; i++, strip += kStripValues) {
      const Floats k = splat(key[i]);
      for (int line = 0; line < kStripValues; line += HeadLayout::kLine) fetch_line(ahead + i * kStripValues + line);
      unrolled<kStripVectors>([&](int v) {
        store(strip + v * kLanes, multiply_add(k, corrections[v], load<Floats>(strip + v * kLanes) * decay));
      });
    }
  }

  void write_output(long row, float* result) const {
    const int size = net_.value_size;
    const float* z = op_.input[row] + num_channels() + head_ * size;
    rms_norm(result, size, op_.norm, result);
    for (int i = 0; i < size; i += kLanes) store(result + i, activate(load<Floats>(z + i), load<Floats>(result + i), kSilu));
    std::copy_n(result, size, op_.output[row] + head_ * size);
  }

  Pass& pass_;
  const RecurOp& op_;
  const DeltaNet& net_;
  const HeadLayout layout_;
  const int head_;
  // The thread's own memory. All but the first are rows laid out as inputs.
  float* const copy_;     // the state that drafts advance
  float* const weights_;  // of the convolution
  float* const window_;   // the width - 1 inputs before `inputs_`, which follow them
  float* const inputs_;   // up to a block of them
  float* const mixed_;    // the same, convolved
};

inline void recur(Pass& pass, const RecurOp& op) {
  pass.apply_deferred();
  std::vector<int>& first_rows = pass.own.first_rows;
  const long num_runs = pass.batch.num_runs;
  first_rows.assign(1, 0);
  for (long i = 0; i < num_runs; i++) first_rows.push_back(first_rows.back() + pass.batch.runs[i].count);
  // By head first, so that each thread gets its share of a long run.
  pass.team.run(op.net.num_value_heads * num_runs, [&](long task) {
    DeltaHead(pass, op, task / num_runs).run(pass.batch.runs[task % num_runs], first_rows[task % num_runs]);
  });
}

}  // namespace headrace
