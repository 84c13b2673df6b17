// The layout of one layer's KV cache, and the rotary step that fills it.
//
// For each block and KV head: keys [size / 2][token][2], values [token / 2][size][2], then one
// scale per key and per value where the format has them. Both are a Tile's columns as they lie.
#pragma once

#include "formats.h"
#include "step.h"

namespace headrace {

template <class Format>
struct Cache {
  Cache(const Model& model, char* data)
      : data(data),
        num_heads(model.num_kv_heads),
        size(round_up(model.head_size, 16)),
        values_offset(2 * kBlockSize * size),
        scales_offset(2 * values_offset),
        head_bytes(scales_offset + (Format::kScaled ? 2 * kBlockSize * sizeof(float) : 0)) {}

  char* keys(long block, int head) const { return data + (block * num_heads + head) * head_bytes; }
  float* key_scales(char* keys) const { return reinterpret_cast<float*>(keys + scales_offset); }
  float* value_scales(char* keys) const { return key_scales(keys) + kBlockSize; }

  char* const data;
  const long num_heads, size, values_offset, scales_offset, head_bytes;
};

inline void normalize_head(float* head, const float* weights, const Model& model) {
  float squares = 0.0f;
  for (int i = 0; i < model.head_size; i++) squares += head[i] * head[i];
  const float factor = 1.0f / std::sqrt(squares / model.head_size + model.norm_epsilon);
  for (int i = 0; i < model.head_size; i++) head[i] = head[i] * factor * weights[i];
}

inline void rotate_head(float* head, const float* cos, const float* sin, int half) {
  for (int i = 0; i < half; i++) {
    const float a = head[i], b = head[half + i];
    head[i] = a * cos[i] - b * sin[i];
    head[half + i] = b * cos[i] + a * sin[i];
  }
}

// Attention multiplies a block's stale slots by zero, so the cache must never hold an infinity or
// a NaN: it would reach the block's next owner.
template <class Format>
float encode_head(const float* head, int size, int padded_size, float* floats, uint16_t* out) {
  for (int i = 0; i < size; i++) floats[i] = std::fabs(head[i]) < 1e18f ? head[i] : 0.0f;
  std::fill(floats + size, floats + padded_size, 0.0f);
  return encode<Format>(floats, padded_size, out);
}

// Rotates the queries and keys of [rows, queries | keys | values] in place and stores keys and values.
template <class Format>
void rotate_and_store(Step& step, const Op& op) {
  const Model& model = step.model;
  const Cache<Format> cache(model, op.cache);
  const int size = model.head_size;
  step.for_each_row([&](long index) {
    const Row& row = step.own.rows[index];
    float* heads = op.input + index * op.input_stride;
    const float* cos = op.rotary + long{row.position} * op.rotary_size;
    for (int head = 0; head < model.num_heads + model.num_kv_heads; head++) {
      if (op.norm) normalize_head(heads + head * size, op.norm + (head >= model.num_heads) * size, model);
      rotate_head(heads + head * size, cos, cos + op.rotary_size / 2, op.rotary_size / 2);
    }
    if (!row.writes) return;

    float* floats = step.own.floats.reserve(cache.size);
    uint16_t* encoded = step.own.halves.reserve(cache.size);
    const int token = row.position % kBlockSize;
    for (int head = 0; head < model.num_kv_heads; head++) {
      char* keys = cache.keys(row.blocks[row.position / kBlockSize], head);
      const float* key = heads + (model.num_heads + head) * size;
      const float key_scale = encode_head<Format>(key, size, cache.size, floats, encoded);
      for (int i = 0; i < cache.size / 2; i++) {
        store(keys + (i * kBlockSize + token) * 4, load<uint32_t>(encoded + 2 * i));
      }
      const float* value = key + model.num_kv_heads * size;
      const float value_scale = encode_head<Format>(value, size, cache.size, floats, encoded);
      auto* values = reinterpret_cast<uint16_t*>(keys + cache.values_offset) + token / 2 * cache.size * 2;
      for (int i = 0; i < cache.size; i++) values[2 * i + token % 2] = encoded[i];
      if (Format::kScaled) {
        cache.key_scales(keys)[token] = key_scale;
        cache.value_scales(keys)[token] = value_scale;
      }
    }
  });
}

}  // namespace headrace
