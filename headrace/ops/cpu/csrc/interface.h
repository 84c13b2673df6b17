// What Python passes in. native.py mirrors these structs field by field.
#pragma once

#include <cstdint>

namespace headrace {

constexpr int kBlockSize = 16;  // tokens in a KV block; BLOCK_SIZE in protocol/blocks.py
constexpr int kPadding = 64;    // matrices, vectors and the room for a row are multiples of this
constexpr int kLeastSpan = 16;  // a group's size is a multiple of this; LEAST_GROUP in ops/quantized.py

// The first four are `Code` in ops/quantized.py. The others hold the context's 16-bit format.
enum Storage : int32_t { kInt8, kFp8, kInt4, kFp4, kPlain, kCompact };
enum ScaleType : int32_t { kNoScales, kFloat32Scales, kFloat16Scales, kBfloat16Scales, kFp8Scales };

struct Matrix {
  char* data;
  float* scales;      // [outputs]
  const float* bias;  // [outputs], or null
  // Of a quantized matrix; each may be null. quantized_matrix.h lays out the first two.
  const char* group_scales;
  const int8_t* zeros;
  const int32_t* order;     // [inputs], for each expert: the input that each column multiplies
  int32_t outputs, inputs;  // both padded
  int32_t group_size, num_groups;
  Storage storage;
  ScaleType scale_type;

  bool is_quantized() const { return storage < kPlain; }
  bool is_compact() const { return storage == kCompact; }
};

// The rows of a matrix, before they are packed.
struct Codes {
  const char* data;
  int64_t stride, row_bytes;
  int32_t is_bfloat16;  // of a plain matrix, which is otherwise in float32
};

// Activations, in float32. What lies past a row's `size` numbers may be read, and may be anything.
// A result's rows have room for `size` rounded up to kPadding.
struct Rows {
  float* data;
  int32_t stride, size;

  float* operator[](long row) const { return data + row * stride; }
};

// An RMS norm, or none.
struct Norm {
  const float* weights;  // zero-padded, as every vector is
  float epsilon;

  explicit operator bool() const { return weights; }
};

enum Activation : int32_t { kSilu, kGelu, kSigmoid, kClampedSilu };  // ops/parts.py

// One layer's blocks, and the block table that names them.
struct Cache {
  char* data;
  int32_t group;
  int32_t is_fp8;  // of keys and values; other caches ignore it
};

enum OpKind : int32_t {
  kInsert,
  kNormalize,
  kScale,
  kGate,
  kEmbed,
  kLinear,
  kRotate,
  kStoreLatent,
  kAttend,
  kSave,
  kPrevious,
  kMoveOutputs,
  kKeepOutputs,
  kPerHead,
  kRoute,
  kMixExperts,
  kRecur,
  kLora,
  kCap,
};

// One operation of a recorded pass. The struct of its arguments is in its kernel's header.
struct Op {
  OpKind kind;
  const void* arguments;

  template <class Arguments>
  const Arguments& as() const {
    return *static_cast<const Arguments*>(arguments);
  }
};

struct Program {
  const Op* ops;
  int32_t num_ops;
  int32_t encoded_size;  // of the widest row in Step::encoded
};

// ops/table.py describes the next two.
struct State {
  int32_t length, top_k;
  float temperature, top_p, min_p, repetition_penalty;
  int32_t has_bias, wants_logprobs;
  uint64_t seed;
  double presence_penalty, frequency_penalty;
  int32_t rotary_shift, adapter;

  bool has_penalty() const { return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0; }
};

constexpr int kMaxDrafts = 15, kPerOutput = 2;

struct Table {
  State* states;
  int32_t *tokens, *drafts, *blocks, *counts;
  float* biases;
  const int32_t* adapters;
  int64_t tokens_stride, group_stride, blocks_stride, vocab_stride, adapters_stride;

  const int32_t* blocks_of(int group, int slot) const { return blocks + group * group_stride + slot * blocks_stride; }

  const char* adapter_of(int slot) const {
    const int number = states[slot].adapter;
    return number ? reinterpret_cast<const char*>(adapters + (number - 1) * adapters_stride) : nullptr;
  }

  int32_t token_at(int slot, int position) const {
    const int ahead = position - states[slot].length;
    return ahead < 0 ? tokens[slot * tokens_stride + position] : drafts[slot * kMaxDrafts + ahead];
  }
};

// ops/batch.py describes the rest.
constexpr int32_t kInvalidLogits = -1, kNoToken = -2;

struct Run {
  int32_t slot, offset, count, num_outputs, first_unwritten;
};

struct Batch {
  const Run* runs;
  const int32_t *embedded_rows, *placed_rows, *places;
  const float* embeddings;
  int32_t num_runs, num_embedded, num_placed, embedding_size;
};

// The arguments of Device.sample in ops/interface.py.
struct Sampling {
  const float* logits;
  int32_t* results;
  const int32_t* mask_of_row;  // or null
  const uint8_t* masks;
  int64_t logits_stride, masks_stride;
  int32_t vocab_size, num_top, drafting;  // num_top is -1 for no logprobs
};

}  // namespace headrace
