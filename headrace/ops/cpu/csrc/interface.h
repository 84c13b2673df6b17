// What Python passes in. native.py mirrors these structs field by field.
#pragma once

#include <cstdint>

namespace headrace {

constexpr int kBlockSize = 16;  // tokens in a KV block; BLOCK_SIZE in protocol/blocks.py
constexpr int kPadding = 64;    // rows of activations are zero-padded to a multiple of this

struct Matrix {
  char* data;
  float* scales;      // [outputs]
  const float* bias;  // [outputs], or null
  int32_t outputs, inputs;  // both padded
  int32_t compact;          // whether Int16 weights are stored as compact.h says
};

enum OpKind : int32_t {
  kEmbed, kLinear, kAddLinear, kGatedLinear, kRotate, kAttend, kKeepOutputs, kNormalize, kAddNormalized
};

// One operation of a recorded forward pass. Activations are float32 [rows, stride].
struct Op {
  int32_t kind;
  int32_t input_stride, output_stride;
  float* input;
  float* output;
  const float* norm;  // RMS norm weights applied to the input, or null; for kRotate [query | key][head_size]
  Matrix matrix;
  char* cache;          // this layer's KV blocks
  const float* rotary;  // [position][cos, sin][rotary_size / 2]
  int32_t rotary_size;
  int32_t window;  // how many positions a query sees, its own included; 0 for all
  float cap;       // results, or attention's scores, become cap * tanh(x / cap); 0 for none
};

struct Model {
  int32_t format;
  int32_t hidden_size, num_heads, num_kv_heads, head_size;
  int32_t gelu;  // in place of silu
  float norm_epsilon, attention_scale, embedding_scale;
};

// A run of consecutive tokens of one sequence; see Batch in ops/batch.py.
struct Segment {
  int32_t start, count, first_unwritten, table_offset;
};

struct Batch {
  const int32_t* token_ids;  // id -1 - i stands for row i of `embeddings`
  const float* embeddings;
  const Segment* segments;
  const int32_t* blocks;
  const int32_t* output_rows;
  int32_t num_segments, num_outputs;
};

struct Draw {
  uint64_t key;
  float temperature, top_p, min_p;
  int32_t top_k;
};

}  // namespace headrace
