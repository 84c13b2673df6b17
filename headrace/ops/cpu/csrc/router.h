// Chooses each row's experts, in float32, as ops/reference/experts.py defines it.
#pragma once

#include "lora.h"

namespace headrace {

// A row's choices are `top_k` of these, best first.
struct Choice {
  int32_t expert;
  float weight;
};

struct RouteOp {
  Rows input, choices;
  Rows normed, logits;  // scratch; the logits end up as scores
  Norm norm;
  const float *matrix, *bias, *choice_bias, *scales;  // all but the first may be null
  int32_t top_k, sigmoid, num_groups, top_groups, renormalize;
  Site site;
};

// Writes the indices of the `count` largest values, best first. They are distinct even among NaNs.
inline void find_best(const float* values, int size, int count, int32_t* best) {
  for (int i = 0; i < size; i++) {
    int place = std::min(i, count);
    for (; place > 0 && values[i] > values[best[place - 1]]; place--) {
      if (place < count) best[place] = best[place - 1];
    }
    if (place < count) best[place] = i;
  }
}

class Router {
 public:
  Router(Pass& pass, const RouteOp& op) : pass_(pass), op_(op), num_experts_(op.logits.size) {}

  void run() {
    pass_.for_each_row([&](long row) {
      if (op_.norm) rms_norm(op_.input[row], op_.input.size, op_.norm, op_.normed[row]);
    });
    const long rows = pass_.num_rows(), tiles = divide_up(num_experts_, kTileExperts);
    pass_.team.run(divide_up(rows, kBlockRows) * tiles, [&](long task) {
      const long first = task / tiles * kBlockRows, end = std::min(first + kBlockRows, rows);
      for (long row = first; row < end; row += kTileRows) {
        with_rows<kTileRows>(std::min(kTileRows, end - row), [&](auto R) { multiply<R>(row, task % tiles * kTileExperts); });
      }
    });
    pass_.for_each_row([&](long row) { choose(row); });
  }

 private:
  static constexpr long kTileRows = 3, kTileExperts = 4, kBlockRows = 24;

  template <int R>
  void multiply(long row, long first_expert) const {
    const Rows inputs = op_.norm ? op_.normed : op_.input;
    const long size = inputs.size, whole = size / kLanes * kLanes;
    const long count = std::min(kTileExperts, num_experts_ - first_expert);
    const float* weights[kTileExperts];
    for (long e = 0; e < kTileExperts; e++) weights[e] = op_.matrix + (first_expert + e % count) * size;

    Floats sums[R][kTileExperts] = {};
    for (long i = 0; i < whole; i += kLanes) {
      unrolled<kTileExperts>([&](int e) {
        const Floats w = load<Floats>(weights[e] + i);
        unrolled<R>([&](int r) { sums[r][e] = multiply_add(load<Floats>(inputs[row + r] + i), w, sums[r][e]); });
      });
    }
    float totals[R][kTileExperts];
    unrolled<R>([&](int r) { unrolled<kTileExperts>([&](int e) { totals[r][e] = total(sums[r][e]); }); });
    for (int r = 0; r < R; r++) {
      for (long e = 0; e < count; e++) {
        for (long i = whole; i < size; i++) totals[r][e] += inputs[row + r][i] * weights[e][i];
        op_.logits[row + r][first_expert + e] = totals[r][e] + (op_.bias ? op_.bias[first_expert + e] : 0.0f);
      }
    }
  }

  void choose(long row) const {
    float* scores = op_.logits[row];
    add_lora_to_row(pass_, op_.site, row, op_.input[row], op_.norm, scores);
    op_.sigmoid ? apply_sigmoid(scores) : apply_softmax(scores);

    float* merits = pass_.own.floats.reserve(3 * num_experts_);
    float* group_merits = merits + num_experts_;
    int32_t* best = reinterpret_cast<int32_t*>(group_merits + num_experts_);
    for (int e = 0; e < num_experts_; e++) merits[e] = scores[e] + (op_.choice_bias ? op_.choice_bias[e] : 0.0f);
    if (op_.top_groups < op_.num_groups) drop_other_groups(merits, group_merits, best);
    find_best(merits, num_experts_, op_.top_k, best);

    float sum = 0;
    for (int i = 0; i < op_.top_k; i++) sum += scores[best[i]];
    const float divisor = op_.renormalize ? sum + 1e-20f : 1.0f;
    Choice* choices = reinterpret_cast<Choice*>(op_.choices[row]);
    for (int i = 0; i < op_.top_k; i++) {
      choices[i] = {best[i], scores[best[i]] / divisor * (op_.scales ? op_.scales[best[i]] : 1.0f)};
    }
  }

  void apply_sigmoid(float* x) const {
    for (int e = 0; e < num_experts_; e += kLanes) store(x + e, 1.0f / over_sigmoid(load<Floats>(x + e)));
  }

  void apply_softmax(float* x) const {
    std::fill(x + num_experts_, x + round_up(num_experts_, kLanes), -INFINITY);
    Floats peaks = splat(-INFINITY), sums{};
    for (int e = 0; e < num_experts_; e += kLanes) peaks = larger(load<Floats>(x + e), peaks);
    const float peak = largest(peaks);
    for (int e = 0; e < num_experts_; e += kLanes) {
      const Floats powers = power_of_two((load<Floats>(x + e) - peak) * kLog2E);
      store(x + e, powers);
      sums += powers;
    }
    const float sum = total(sums);
    for (int e = 0; e < num_experts_; e += kLanes) store(x + e, load<Floats>(x + e) / sum);
  }

  // Keeps the groups whose two best sum highest.
  void drop_other_groups(float* merits, float* group_merits, int32_t* best) const {
    const int size = num_experts_ / op_.num_groups;
    for (int group = 0; group < op_.num_groups; group++) {
      const float* members = merits + group * size;
      find_best(members, size, 2, best);
      group_merits[group] = members[best[0]] + members[best[1]];
    }
    find_best(group_merits, op_.num_groups, op_.num_groups, best);
    for (int i = op_.top_groups; i < op_.num_groups; i++) std::fill_n(merits + best[i] * size, size, -INFINITY);
  }

  Pass& pass_;
  const RouteOp& op_;
  const int num_experts_;
};

}  // namespace headrace
