// A mixture of experts, as two grouped products. Each choice of each row becomes a row of its own, and
// these are sorted by expert, so an expert's weights are read once for all the rows that chose it.
#pragma once

#include "product.h"
#include "router.h"

namespace headrace {

struct MixExpertsOp {
  Rows input, choices, output;
  // Scratch. A row of each has room for `top_k` sorted rows, and `groups` for one more.
  Rows places, pairs, groups, encoded, scales, gated, results;
  Norm norm;
  Matrix gate_up, down;  // of all experts, whose outputs follow each other
  int32_t num_experts, top_k, expert_size;
  Activation activation;
  Site gate_up_site, down_site;  // with them, `gate_up` is not packed as a gated matrix
};

// The sorted rows of one expert. They end where the next group's begin.
struct ExpertGroup {
  int32_t expert, first_row;
  int32_t cost_before;  // of all earlier groups, counted in rows
};

template <class Format>
class Mixture {
 public:
  Mixture(Pass& pass, const MixExpertsOp& op)
      : pass_(pass),
        op_(op),
        num_sorted_(pass.num_rows() * op.top_k),
        num_groups_(std::min<long>(op.num_experts, num_sorted_)),
        places_(reinterpret_cast<int32_t*>(op.places.data)),
        pairs_(reinterpret_cast<int32_t*>(op.pairs.data)),
        groups_(reinterpret_cast<ExpertGroup*>(op.groups.data)) {}

  void run() {
    const Encoded inputs = encoded_for(op_.gate_up), middle = encoded_for(op_.down);
    const Rows gated{op_.gated.data, op_.gated.size / op_.top_k, op_.expert_size};
    const Rows results{op_.results.data, op_.results.size / op_.top_k, op_.output.size};

    pass_.apply_deferred();
    pass_.team.run(1, [&](long) { sort(); });
    pass_.for_each_row([&](long row) { encode_and_copy(row, inputs); });
    const bool has_sites = op_.gate_up_site.num_segments;
    multiply(op_.gate_up, inputs, gated, {false, !has_sites, op_.activation, 0.0f});
    if (has_sites) for_each_pair([&](long row, long expert, long at) { adapt_and_activate(row, expert, gated[at]); });
    pass_.for_each_row([&](long row) {
      for (int i = 0; i < op_.top_k; i++) encode(row, i, gated[place(row, i)], gated.size, Norm{}, op_.down, middle);
    });
    multiply(op_.down, middle, results, {});
    if (has_sites) {
      for_each_pair([&](long row, long expert, long at) { add_lora_to_row(pass_, op_.down_site, row, gated[at], {}, results[at], expert); });
    }
    pass_.for_each_row([&](long row) { add_up(row, results); });
  }

 private:
  // Reading an expert's weights takes about as long as multiplying so many rows by them.
  static constexpr int kReadCost = 4;

  const Choice* choices(long row) const { return reinterpret_cast<const Choice*>(op_.choices[row]); }
  long place(long row, int choice) const { return places_[row * op_.top_k + choice]; }

  Encoded encoded_for(const Matrix& matrix) const {
    return {reinterpret_cast<uint16_t*>(op_.encoded.data), encoded_stride(matrix), op_.scales.data};
  }

  // A counting sort. It gives each choice its place, and lists the groups, with empty ones at the end.
  void sort() const {
    int32_t* next = reinterpret_cast<int32_t*>(pass_.own.floats.reserve(op_.num_experts));
    std::fill_n(next, op_.num_experts, 0);
    for (long row = 0; row < pass_.num_rows(); row++) {
      for (int i = 0; i < op_.top_k; i++) next[choices(row)[i].expert]++;
    }
    ExpertGroup* group = groups_;
    int32_t first = 0, cost = 0;
    for (int32_t expert = 0; expert < op_.num_experts; expert++) {
      const int32_t count = std::exchange(next[expert], first);
      if (count == 0) continue;
      *group++ = {expert, first, cost};
      first += count, cost += count + kReadCost;
    }
    std::fill(group, groups_ + num_groups_ + 1, ExpertGroup{0, first, cost});
    for (long row = 0; row < pass_.num_rows(); row++) {
      for (int i = 0; i < op_.top_k; i++) {
        const int32_t pair = row * op_.top_k + i, place = next[choices(row)[i].expert]++;
        places_[pair] = place, pairs_[place] = pair;
      }
    }
  }

  // For a row's choice, whose expert may have its own order of columns.
  void encode(long row, int choice, const float* x, int size, Norm norm, const Matrix& matrix, Encoded to) const {
    const int32_t* order = matrix.order ? matrix.order + long{choices(row)[choice].expert} * matrix.inputs : nullptr;
    to.scales[place(row, choice)] = encode_row<Format>(pass_.own, x, size, norm, matrix, order, to[place(row, choice)]);
  }

  void encode_and_copy(long row, Encoded to) const {
    for (int i = 0; i < op_.top_k; i++) {
      if (i == 0 || op_.gate_up.order) {
        encode(row, i, op_.input[row], op_.input.size, op_.norm, op_.gate_up, to);
      } else {
        std::copy_n(to[place(row, 0)], to.stride, to[place(row, i)]);
        to.scales[place(row, i)] = to.scales[place(row, 0)];
      }
    }
  }

  // The number of tasks must not depend on the choices, which a thread that is behind can no longer read.
  // So each task takes an equal span of the whole cost, and does the panels that begin in it.
  void multiply(const Matrix& matrix, Encoded inputs, Rows output, Epilogue epilogue) const {
    const long panels = matrix.outputs / op_.num_experts / kPanelOutputs, num_tasks = num_groups_ * panels;
    pass_.team.run(num_tasks, [&](long task) {
      const long whole = groups_[num_groups_].cost_before * panels;
      const long from = whole * task / num_tasks, to = whole * (task + 1) / num_tasks;
      const auto begins_by_then = [&](const ExpertGroup& group) { return group.cost_before * panels <= from; };
      const ExpertGroup* group = std::partition_point(groups_, groups_ + num_groups_, begins_by_then) - 1;
      for (; group->cost_before * panels < to; group++) {
        const Product<Format> product(pass_.own, matrix, inputs, output, epilogue, group->expert * panels);
        const long begin = group->cost_before * panels, cost = group[1].cost_before - group->cost_before;
        const long end_row = group[1].first_row, rows = end_row - group->first_row;
        const long block_rows = product.block_rows(rows), blocks = divide_up(rows, block_rows);
        const auto panels_before = [&](long spent) { return divide_up(std::clamp(spent - begin, 0L, cost * panels) * blocks, cost); };
        for (long i = panels_before(from); i < panels_before(to); i++) {
          const long first = group->first_row + i / panels * block_rows;
          product.multiply_panel(i % panels, first, std::min(block_rows, end_row - first));
        }
      }
    });
  }

  // Calls body(row, expert, place) in the sorted order, so that an adapter's factors for an expert stay in the cache.
  template <class Body>
  void for_each_pair(const Body& body) const {
    constexpr long kPairsPerTask = 4;
    pass_.team.run(divide_up(num_sorted_, kPairsPerTask), [&](long task) {
      for (long at = task * kPairsPerTask; at < std::min((task + 1) * kPairsPerTask, num_sorted_); at++) {
        const long row = pairs_[at] / op_.top_k;
        body(row, choices(row)[pairs_[at] % op_.top_k].expert, at);
      }
    });
  }

  // From [gate | up] to their product, in its first half.
  void adapt_and_activate(long row, long expert, float* halves) const {
    add_lora_to_row(pass_, op_.gate_up_site, row, op_.input[row], op_.norm, halves, expert);
    for (int i = 0; i < op_.expert_size; i += kLanes) {
      store(halves + i, activate(load<Floats>(halves + i), load<Floats>(halves + op_.expert_size + i), op_.activation));
    }
  }

  void add_up(long row, Rows results) const {
    float* out = op_.output[row];
    for (int i = 0; i < op_.top_k; i++) {
      const float* result = results[place(row, i)];
      const Floats weight = splat(choices(row)[i].weight);
      for (int j = 0; j < results.size; j += kLanes) {
        store(out + j, multiply_add(load<Floats>(result + j), weight, i ? load<Floats>(out + j) : Floats{}));
      }
    }
  }

  Pass& pass_;
  const MixExpertsOp& op_;
  const long num_sorted_, num_groups_;  // the most groups that there can be
  int32_t* const places_;               // of each row's choices among the sorted rows
  int32_t* const pairs_;                // for each sorted row, its index in `places_`
  ExpertGroup* const groups_;
};

}  // namespace headrace
