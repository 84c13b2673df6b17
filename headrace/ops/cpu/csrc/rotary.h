// The heads' norms and the rotary, on the way into the KV cache.
#pragma once

#include "kv_cache.h"
#include "rowwise.h"

namespace headrace {

struct Rotary {
  const float* table;   // [position][cos, sin][size / 2]
  const int32_t* axes;  // [size / 2]
  int32_t size;
};

struct RotateOp {
  Rows rows;
  Heads heads;
  Cache cache;  // without one, the rows have only queries
  Rotary rotary;
  Norm query_norm, key_norm, value_norm;
};

// A row's [cos, sin]. Those of a placed row are gathered in `scratch`.
inline const float* find_angles(const Pass& pass, const Rotary& rotary, const Row& row, float* scratch) {
  const long size = rotary.size;
  if (!row.place) return rotary.table + (row.position + pass.table.states[row.slot].rotary_shift) * size;
  for (long i = 0; i < size / 2; i++) {
    const float* angles = rotary.table + row.place[rotary.axes[i]] * size;
    scratch[i] = angles[i], scratch[size / 2 + i] = angles[size / 2 + i];
  }
  return scratch;
}

inline void normalize_head(float* head, int size, Norm norm) {
  if (!norm) return;
  float squares = 0.0f;
  for (int i = 0; i < size; i++) squares += head[i] * head[i];
  const float factor = 1.0f / std::sqrt(squares / size + norm.epsilon);
  for (int i = 0; i < size; i++) head[i] = head[i] * factor * norm.weights[i];
}

inline void rotate_head(float* head, const float* angles, int half) {
  const float *cos = angles, *sin = angles + half;
  for (int i = 0; i < half; i++) {
    const float a = head[i], b = head[half + i];
    head[i] = a * cos[i] - b * sin[i];
    head[half + i] = b * cos[i] + a * sin[i];
  }
}

// Of a latent key, `key` is the front and `value` the rest. `floats` is scratch.
template <class Format>
void store_head(Pass& pass, const RotateOp& op, const KvLayout<Format>& layout, const Row& row, int head,
                const float* key, const float* value, float* floats) {
  uint16_t* encoded = pass.own.halves.reserve(layout.key_size);
  char* keys = layout.keys(op.cache, pass.block(op.cache, row, row.position), head);
  const int token = row.position % kBlockSize, front = op.heads.size - op.heads.latent_size;
  const auto encode = layout.is_fp8 ? encode_head<Fp8<Format>> : encode_head<Format>;
  layout.write_key(keys, token, encoded, encode(key, front, floats, encoded));
  layout.write_value(keys, token, encoded, encode(value, op.heads.value_size(), floats, encoded));
}

// Works in place, on [queries | keys | values].
template <class Format>
void rotate_and_store(Pass& pass, const RotateOp& op) {
  const KvLayout<Format> layout(op.heads, op.cache.is_fp8);
  const int size = op.heads.size, half = op.rotary.size / 2;
  pass.for_each_row([&](long index) {
    const Row& row = pass.row(index);
    float* floats = pass.own.floats.reserve(layout.key_size + op.rotary.size);
    const float* angles = find_angles(pass, op.rotary, row, floats + layout.key_size);
    float* x = op.rows[index];
    for (int head = 0; head < op.heads.num_heads; head++, x += size) {
      normalize_head(x, size, op.query_norm);
      rotate_head(x, angles, half);
    }
    if (!op.cache.data || !row.writes) return;
    for (int head = 0; head < op.heads.num_kv_heads; head++, x += size) {
      float* value = x + op.heads.num_kv_heads * size;
      normalize_head(x, size, op.key_norm);
      rotate_head(x, angles, half);
      normalize_head(value, size, op.value_norm);
      store_head(pass, op, layout, row, head, x, value, floats);
    }
  });
}

// Leaves its rows as they are.
template <class Format>
void store_latent(Pass& pass, const RotateOp& op) {
  const KvLayout<Format> layout(op.heads, op.cache.is_fp8);
  const int front = op.heads.size - op.heads.latent_size;
  pass.for_each_row([&](long index) {
    const Row& row = pass.row(index);
    if (!row.writes) return;
    float* floats = pass.own.floats.reserve(2 * layout.key_size + op.rotary.size);
    float* key = floats + layout.key_size;
    std::copy_n(op.rows[index], op.heads.size, key);
    if (op.key_norm) rms_norm(key + front, op.heads.latent_size, op.key_norm, key + front);
    rotate_head(key, find_angles(pass, op.rotary, row, key + layout.key_size), op.rotary.size / 2);
    store_head(pass, op, layout, row, 0, key, key + front, floats);
  });
}

}  // namespace headrace
