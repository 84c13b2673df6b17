// The layout of one layer's KV cache.
//
// For each block and KV head: keys [size / 2][token][2], values [token / 2][size][2], then one
// scale per key and per value where the format has them. Both are a Tile's columns as they lie.
//
// Latent attention stores only keys, in two parts: the rotary front with the key's scale, and the
// latent with the value's. The two can differ by orders of magnitude.
#pragma once

#include "formats.h"
#include "interface.h"

namespace headrace {

// The shape of one layer's attention: see ops/parts.py.
struct Heads {
  int32_t num_heads, num_kv_heads, size, latent_size;

  int fan() const { return num_heads / num_kv_heads; }
  int value_size() const { return latent_size ? latent_size : size; }
};

constexpr int kHeadPadding = 16;

template <class Format>
struct KvLayout {
  explicit KvLayout(const Heads& heads)
      : is_latent(heads.latent_size),
        num_heads(heads.num_kv_heads),
        front_size(round_up(heads.size - heads.latent_size, kHeadPadding)),
        value_size(round_up(heads.value_size(), kHeadPadding)),
        key_size(front_size + (is_latent ? value_size : 0)),
        values_offset(2 * kBlockSize * front_size),
        scales_offset(values_offset + 2 * kBlockSize * value_size),
        head_bytes(scales_offset + (Format::kScaled ? 2 * kBlockSize * sizeof(float) : 0)) {}

  char* keys(const Cache& cache, long block, int head) const {
    return cache.data + (block * num_heads + head) * head_bytes;
  }
  float* key_scales(char* keys) const { return reinterpret_cast<float*>(keys + scales_offset); }
  float* value_scales(char* keys) const { return key_scales(keys) + kBlockSize; }

  // Of a latent key, this is the front.
  void write_key(char* keys, int token, const uint16_t* encoded, float scale) const {
    write_pairs(keys, token, encoded, front_size);
    if (Format::kScaled) key_scales(keys)[token] = scale;
  }

  void write_value(char* keys, int token, const uint16_t* encoded, float scale) const {
    if (is_latent) {
      write_pairs(keys + values_offset, token, encoded, value_size);
    } else {
      auto* values = reinterpret_cast<uint16_t*>(keys + values_offset) + token / 2 * value_size * 2;
      for (long i = 0; i < value_size; i++) values[2 * i + token % 2] = encoded[i];
    }
    if (Format::kScaled) value_scales(keys)[token] = scale;
  }

  // Lays a block's latents out as values. It transposes four tokens by four numbers at a time.
  [[gnu::noinline]] void extract_values(const char* keys, char* values) const {
    using Square = uint64_t __attribute__((vector_size(16)));
    const char* from = keys + values_offset;
    const long size = value_size;
    for (long i = 0; i < size; i += 4, from += 8 * kBlockSize) {
      for (long token = 0; token < kBlockSize; token += 4) {
        const Square a = swap_middles(load<Square>(from + 4 * token));
        const Square b = swap_middles(load<Square>(from + 4 * (kBlockSize + token)));
        store(values + 2 * token * size + 4 * i, Square{a[0], b[0]});
        store(values + 2 * (token + 2) * size + 4 * i, Square{a[1], b[1]});
      }
    }
  }

  const bool is_latent;
  const long num_heads, front_size, value_size, key_size, values_offset, scales_offset, head_bytes;

 private:
  static void write_pairs(char* columns, int token, const uint16_t* encoded, long size) {
    for (long i = 0; i < size / 2; i++) store(columns + (i * kBlockSize + token) * 4, load<uint32_t>(encoded + 2 * i));
  }

  // Turns each [token][number] of two by two into [number][token].
  template <class Square>
  static Square swap_middles(Square square) {
    using Eight = uint16_t __attribute__((vector_size(16)));
    const Eight x = (Eight)square;
    return (Square)Eight{x[0], x[2], x[1], x[3], x[4], x[6], x[5], x[7]};
  }
};

// Attention multiplies a block's stale slots by zero, so the cache must never hold an infinity or
// a NaN: it would reach the block's next owner. `floats` is scratch.
template <class Format>
[[gnu::noinline]] float encode_head(const float* head, int size, float* floats, uint16_t* out) {
  const int padded_size = round_up(size, kHeadPadding);
  for (int i = 0; i < size; i++) floats[i] = std::fabs(head[i]) < 1e18f ? head[i] : 0.0f;
  std::fill(floats + size, floats + padded_size, 0.0f);
  return encode<Format>(floats, padded_size, out);
}

}  // namespace headrace
