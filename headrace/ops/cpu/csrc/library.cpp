// The C functions that Python calls. setup.py builds this file once per instruction set, each
// into its own shared library, so no code of one variant can be linked into another.
#include "attention.h"
#include "linear.h"
#include "sample.h"

namespace headrace {
namespace {

void list_rows(Step& step, const Batch& batch) {
  step.own.rows.clear();
  for (int i = 0; i < batch.num_segments; i++) {
    const Segment& segment = batch.segments[i];
    for (int position = segment.start; position < segment.start + segment.count; position++) {
      step.own.rows.push_back({batch.blocks + segment.table_offset, position, position >= segment.first_unwritten});
    }
  }
  plan_attention(step);
}

// Moves the output rows of both buffers to the front, and forgets the other rows.
void keep_outputs(Step& step, const Op& op, const Batch& batch) {
  step.team.run(1, [&](long) {
    for (long to = 0; to < batch.num_outputs; to++) {
      const long from = batch.output_rows[to];
      if (from == to) continue;
      std::copy_n(op.input + from * op.input_stride, op.input_stride, op.input + to * op.input_stride);
      std::copy_n(op.output + from * op.output_stride, op.output_stride, op.output + to * op.output_stride);
    }
  });
  for (long to = 0; to < batch.num_outputs; to++) step.own.rows[to] = step.own.rows[batch.output_rows[to]];
  step.own.rows.resize(batch.num_outputs);
  plan_attention(step);
}

template <class Format>
void run_op(Step& step, const Op& op, const Batch& batch) {
  switch (op.kind) {
    case kEmbed:
      return embed<Format>(step, op, batch);
    case kLinear:
    case kAddLinear:
    case kGatedLinear:
      return Linear<Format>(step, op).run();
    case kRotate:
      return rotate_and_store<typename Format::Input>(step, op);
    case kAttend:
      return attend<typename Format::Input>(step, op);
    case kKeepOutputs:
      return keep_outputs(step, op, batch);
    case kNormalize:
    case kAddNormalized:
      return normalize(step, op);
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The best variant that this CPU runs: 3 avx512_bf16, 2 avx512, 1 avx2, 0 portable.
int headrace_cpu_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool avx512 = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return 1;
  return __builtin_cpu_supports("avx512bf16") ? 3 : 2;
#else
  return 0;
#endif
}

int headrace_lanes() { return kLanes; }

int headrace_fastest_format() { return kFastInt16 ? kInt16 : kBfloat16; }

Context* headrace_open(const Model* model, int num_threads) { return new Context(*model, num_threads); }

void headrace_close(Context* context) { delete context; }

// Of one block in one layer.
int headrace_block_bytes(Context* context) {
  const Model& model = context->model;
  return with_format(model.format, [&](auto format) {
    return Cache<typename decltype(format)::Input>(model, nullptr).head_bytes * model.num_kv_heads;
  });
}

void headrace_pack(Context* context, const Matrix* matrix, const float* weights, int first, int count) {
  context->run([&](Step& step) {
    with_format(step.model.format, [&](auto format) { pack<decltype(format)>(step, *matrix, weights, first, count); });
  });
}

void headrace_forward(Context* context, const Op* ops, int num_ops, const Batch* batch) {
  long rows = 0, stride = 0;
  for (int i = 0; i < batch->num_segments; i++) rows += batch->segments[i].count;
  for (int i = 0; i < num_ops; i++) stride = std::max(stride, encoded_stride(ops[i].matrix));
  const auto forward = [&](Step& step) {
    list_rows(step, *batch);
    with_format(step.model.format, [&](auto format) {
      for (int i = 0; i < num_ops && step.num_rows(); i++) run_op<decltype(format)>(step, ops[i], *batch);
    });
  };
  context->run(forward, rows, stride);
}

void headrace_sample(Context* context, float* logits, int stride, int vocab_size, const Draw* draws, int count,
                     int32_t* token_ids) {
  context->run([&](Step& step) {
    step.team.run(count, [&](long row) {
      token_ids[row] = sample(logits + row * stride, vocab_size, draws[row], step.own.floats);
    });
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace headrace
