// What LoRA adapters add to a product. ops/lora.py describes how an adapter is laid out; here it is in float16.
//
// Each sum has one order, however many rows are taken together.
#pragma once

#include "rowwise.h"
#include "tile.h"

namespace headrace {

constexpr int kStrip = 64, kRankStep = 4;

struct Segment {
  int32_t offset, rank, input_start, inputs, output_start, outputs;
};

// One without segments stands for none.
struct Site {
  int32_t first_segment, num_segments;
};

// One segment of one adapter.
class Factors {
 public:
  static constexpr int kTileRows = kRegisters > 16 ? 6 : 3;

  Factors(const char* adapter, int segment, long expert = 0)
      : segment_(reinterpret_cast<const Segment*>(adapter)[segment]), inputs_(round_up(segment_.inputs, kStrip)) {
    const long size = segment_.rank * (inputs_ + round_up(segment_.outputs, kStrip));
    shrink_ = reinterpret_cast<const uint16_t*>(adapter) + long{segment_.offset} * kStrip + expert * size;
    expand_ = shrink_ + segment_.rank * inputs_;
  }

  // For up to kTileRows whole rows of the product. It uses the workspace's `floats`.
  [[gnu::noinline]] void add(Workspace& own, const float* const* inputs, Norm norm, float* const* outputs, int rows) const {
    if (!segment_.rank) return;
    float* padded = own.floats.reserve(rows * (inputs_ + segment_.rank));
    float* narrow = padded + rows * inputs_;
    for (int row = 0; row < rows; row++) {
      const float* x = inputs[row] + segment_.input_start;
      float* to = padded + row * inputs_;
      norm ? rms_norm(x, segment_.inputs, norm, to) : (void)std::copy_n(x, segment_.inputs, to);
      std::fill(to + segment_.inputs, to + inputs_, 0.0f);
    }
    with_rows<kTileRows>(rows, [&](auto R) {
      shrink<R>(padded, narrow);
      expand<R>(narrow, outputs);
    });
  }

  // For an embedding, whose input has a one at the token.
  void add_for_token(Workspace& own, int token_id, float* output) const {
    if (!segment_.rank) return;
    float* narrow = own.floats.reserve(segment_.rank);
    for (long i = 0; i < segment_.rank; i++) narrow[i] = from_float16(Halves{} + shrink_[i * inputs_ + token_id])[0];
    expand<1>(narrow, &output);
  }

 private:
  static constexpr long kAhead = 2048;  // numbers. A decoding row reads its factors once, from memory

  static Floats read(const uint16_t* factors) { return from_float16(load<Halves>(factors)); }

  // Asks for the memory that follows. `count` numbers have been read since the last call.
  template <int count>
  static void fetch_ahead(const uint16_t*& at) {
    unrolled<divide_up(count, 32)>([&](int line) { fetch_line(at + kAhead + 32 * line); });
    at += count;
  }

  template <int R>
  void shrink(const float* x, float* narrow) const {
    const uint16_t* fetched = shrink_ + kRankStep * inputs_;
    for (long first = 0; first < segment_.rank; first += kRankStep) {
      const uint16_t* factors = shrink_ + first * inputs_;
      Floats sums[R][kRankStep] = {};
      for (long i = 0; i < inputs_; i += kLanes) {
        fetch_ahead<kRankStep * kLanes>(fetched);
        unrolled<kRankStep>([&](int k) {
          const Floats factor = read(factors + k * inputs_ + i);
          unrolled<R>([&](int r) { sums[r][k] = multiply_add(load<Floats>(x + r * inputs_ + i), factor, sums[r][k]); });
        });
      }
      unrolled<R>([&](int r) { unrolled<kRankStep>([&](int k) { narrow[r * segment_.rank + first + k] = total(sums[r][k]); }); });
    }
  }

  template <int R>
  void expand(const float* narrow, float* const* outputs) const {
    constexpr int kVectors = 4, kColumns = kVectors * kLanes;
    const long rank = segment_.rank;
    const uint16_t* fetched = expand_;
    for (long column = 0; column < segment_.outputs; column += kColumns) {
      const uint16_t* factors = expand_ + column / kStrip * rank * kStrip + column % kStrip;
      Floats sums[R][kVectors] = {};
      for (long k = 0; k < rank; k++, factors += kStrip) {
        fetch_ahead<kColumns>(fetched);
        unrolled<kVectors>([&](int v) {
          const Floats factor = read(factors + v * kLanes);
          unrolled<R>([&](int r) { sums[r][v] = multiply_add(splat(narrow[r * rank + k]), factor, sums[r][v]); });
        });
      }
      unrolled<R>([&](int r) {
        float* out = outputs[r] + segment_.output_start + column;
        unrolled<kVectors>([&](int v) { add_to(out + v * kLanes, sums[r][v], segment_.outputs - column - v * kLanes); });
      });
    }
  }

  // The columns after a segment's may be another thread's.
  static void add_to(float* out, Floats sums, long count) {
    if (count >= kLanes) return store(out, load<Floats>(out) + sums);
    float lanes[kLanes];
    store(lanes, sums);
    for (long i = 0; i < count; i++) out[i] += lanes[i];
  }

  const Segment segment_;
  const long inputs_;  // padded
  const uint16_t *shrink_, *expand_;
};

// For one row, within a task.
inline void add_lora_to_row(Pass& pass, Site site, long row, const float* input, Norm norm, float* output, long expert = 0) {
  const char* adapter = pass.row(row).adapter;
  for (int i = 0; adapter && i < site.num_segments; i++) {
    Factors(adapter, site.first_segment + i, expert).add(pass.own, &input, norm, &output, 1);
  }
}

// Groups the rows by their adapter, so that its factors are read once for all of them.
inline const LoraPlan& plan_lora(Pass& pass) {
  constexpr size_t kTaskRows = 4 * Factors::kTileRows;
  LoraPlan& plan = pass.own.lora_plan;
  if (!plan.starts.empty()) return plan;
  plan.order.clear();
  for (int row = 0; row < pass.num_rows(); row++) {
    if (pass.row(row).adapter) plan.order.push_back(row);
  }
  const auto adapter = [&](int row) { return pass.row(row).adapter; };
  std::sort(plan.order.begin(), plan.order.end(), [&](int a, int b) { return std::pair(adapter(a), a) < std::pair(adapter(b), b); });
  for (size_t i = 0; i < plan.order.size(); i++) {
    const bool is_new = i == 0 || adapter(plan.order[i]) != adapter(plan.order[i - 1]);
    if (is_new || i - plan.starts.back() == kTaskRows) plan.starts.push_back(i);
  }
  plan.starts.push_back(plan.order.size());
  return plan;
}

struct LoraOp {
  Rows input, output;  // without an input, the site is an embedding
  Norm norm;
  Site site;
};

// A task is one segment of some rows that have one adapter.
inline void add_lora(Pass& pass, const LoraOp& op) {
  pass.apply_deferred();
  const LoraPlan& plan = plan_lora(pass);
  const long num_segments = op.site.num_segments;
  pass.team.run((plan.starts.size() - 1) * num_segments, [&](long task) {
    const int first = plan.starts[task / num_segments], end = plan.starts[task / num_segments + 1];
    const Factors factors(pass.row(plan.order[first]).adapter, op.site.first_segment + task % num_segments);
    for (int at = first; at < end; at += Factors::kTileRows) {
      const int count = std::min(Factors::kTileRows, end - at);
      const float* inputs[Factors::kTileRows];
      float* outputs[Factors::kTileRows];
      for (int i = 0; i < count; i++) {
        const int row = plan.order[at + i];
        inputs[i] = op.input[row], outputs[i] = op.output[row];
        if (!op.input.data) factors.add_for_token(pass.own, pass.row(row).token_id, outputs[i]);
      }
      if (op.input.data) factors.add(pass.own, inputs, op.norm, outputs, count);
    }
  });
}

}  // namespace headrace
