// The C functions that Python calls. setup.py builds this file once per instruction set, each
// into its own shared library, so no code of one variant can be linked into another.
#include "amx_check.h"
#include "attention.h"
#include "cpu_features.h"
#include "delta_net.h"
#include "embed.h"
#include "experts.h"
#include "linear.h"
#include "lora.h"
#include "outputs.h"
#include "per_head.h"
#include "rotary.h"
#include "sampler.h"
#include "saved_rows.h"

namespace headrace {
namespace {

template <class Format>
void run_op(Pass& pass, const Op& op) {
  switch (op.kind) {
    case kInsert:
    case kNormalize:
    case kScale:
    case kCap:
    case kGate:
      return pass.defer(op);
    case kEmbed:
      return embed<Format>(pass, op.as<EmbedOp>());
    case kLinear:
      return linear<Format>(pass, op.as<LinearOp>());
    case kLora:
      return add_lora(pass, op.as<LoraOp>());
    case kRotate:
      return rotate_and_store<Format>(pass, op.as<RotateOp>());
    case kStoreLatent:
      return store_latent<Format>(pass, op.as<RotateOp>());
    case kAttend:
      return attend<Format>(pass, op.as<AttendOp>());
    case kSave:
      return save(pass, op.as<SavedRowsOp>());
    case kPrevious:
      return previous(pass, op.as<SavedRowsOp>());
    case kMoveOutputs:
      return move_outputs(pass, op.as<MoveOutputsOp>());
    case kKeepOutputs:
      return keep_outputs(pass);
    case kPerHead:
      return linear_per_head<Format>(pass, op.as<PerHeadOp>());
    case kRoute:
      return Router(pass, op.as<RouteOp>()).run();
    case kMixExperts:
      return Mixture<Format>(pass, op.as<MixExpertsOp>()).run();
    case kRecur:
      return recur(pass, op.as<RecurOp>());
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int headrace_cpu_runs(const char* variant) { return cpu_runs(variant); }

// Whether this library's compiler knew AMX.
int headrace_has_amx() { return kHasAmx; }

int headrace_request_amx() { return request_amx(); }

// Only after a request that was granted.
int headrace_amx_agrees() { return kHasAmx && amx_agrees(); }

int headrace_lanes() { return kLanes; }

int headrace_fastest_format() { return kFastInt16 ? kInt16 : kBfloat16; }

Context* headrace_open(int format, int num_threads, int uses_amx) { return new Context(format, num_threads, uses_amx); }

void headrace_stop(Context* context) { context->pool().stop(); }

void headrace_close(Context* context) { delete context; }

// Of one block of one layer's KV cache.
int headrace_block_bytes(Context* context, const Heads* heads, int is_fp8) {
  return with_format(context->format, [&](auto format) {
    return KvLayout<decltype(format)>(*heads, is_fp8).head_bytes * heads->num_kv_heads;
  });
}

// Of one layer's delta net.
long headrace_snapshot_bytes(Context*, const DeltaNet* net) { return 4 * HeadLayout(*net).state * net->num_value_heads; }

long headrace_slot_bytes(Context*, const DeltaNet* net) { return 4 * HeadLayout(*net).slot * net->num_value_heads; }

void headrace_finish(Context* context, long call) { context->pool().finish(call); }

void headrace_pack(Context* context, const Matrix* matrix, const Codes* weights, const int32_t* rows, int first, int count) {
  context->pool().finish(context->submit([=](Step& step) {
    with_format(step.format, [&](auto format) { pack<decltype(format)>(step, *matrix, *weights, rows, first, count); });
  }));
}

void headrace_pack_codes(Context* context, const Matrix* matrix, const Codes* codes, const int32_t* rows, int first, int count) {
  context->pool().finish(context->submit([=](Step& step) { pack_codes(step, *matrix, *codes, rows, first, count); }));
}

// The rest only queue a call, and return its number. What they point to must last until it is finished.

long headrace_copy(Context* context, int32_t* target, const int32_t* source, long rows, long width, long stride) {
  return context->submit_task([=] {
    for (long row = 0; row < rows; row++) std::copy_n(source + row * stride, width, target + row * width);
  });
}

long headrace_scatter(Context* context, int32_t* target, const int32_t* indices, const int32_t* values, long count) {
  return context->submit_task([=] {
    for (long i = 0; i < count; i++) target[indices[i]] = values[i];
  });
}

long headrace_forward(Context* context, const Program* program, const Table* table, const Batch* batch) {
  long rows = 0;
  for (int i = 0; i < batch->num_runs; i++) rows += batch->runs[i].count;
  const auto forward = [=](Step& step) {
    Pass pass(step, *table, *batch);
    with_format(step.format, [&](auto format) {
      for (int i = 0; i < program->num_ops && pass.num_rows(); i++) run_op<decltype(format)>(pass, program->ops[i]);
    });
    pass.apply_deferred();
  };
  return context->submit(forward, rows, program->encoded_size);
}

long headrace_sample(Context* context, const Sampling* sampling, const Table* table, const Batch* batch) {
  return context->submit([=](Step& step) { Sampler(step, *sampling, *table, *batch).run(); });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace headrace
