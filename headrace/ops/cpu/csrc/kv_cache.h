// The layout of one layer's KV cache.
//
// For each block and KV head: keys [size / 2][token][2], values [token / 2][size][2], then one
// scale per key and per value where the format has them. Both are a Tile's columns as they lie.
//
// Latent attention stores only keys, in two parts: the rotary front with the key's scale, and the
// latent with the value's. The two can differ by orders of magnitude.
//
// In FP8 a block is widened to that layout when it is read. It always has scales, and each of its lines
// of 64 bytes holds two of the wide ones: the first in its even bytes, and the second in its odd ones.
#pragma once

#include "interface.h"
#include "kv_fp8.h"
#include "tile.h"

namespace headrace {

// The shape of one layer's attention: see ops/parts.py.
struct Heads {
  int32_t num_heads, num_kv_heads, size, latent_size;

  int fan() const { return num_heads / num_kv_heads; }
  int value_size() const { return latent_size ? latent_size : size; }
};

constexpr int kHeadPadding = 16, kScalesBytes = 2 * kBlockSize * sizeof(float);

template <class Format>
struct KvLayout {
  KvLayout(const Heads& heads, bool is_fp8)
      : is_latent(heads.latent_size),
        is_fp8(is_fp8),
        num_heads(heads.num_kv_heads),
        front_size(round_up(heads.size - heads.latent_size, kHeadPadding)),
        value_size(round_up(heads.value_size(), kHeadPadding)),
        key_size(front_size + (is_latent ? value_size : 0)),
        values_offset(2 * kBlockSize * front_size),
        scales_offset(values_offset + 2 * kBlockSize * value_size),
        wide_bytes(scales_offset + (has_scales() ? kScalesBytes : 0)),
        head_bytes(is_fp8 ? scales_offset / 2 + kScalesBytes : wide_bytes) {}

  bool has_scales() const { return Format::kScaled || is_fp8; }

  char* keys(const Cache& cache, long block, int head) const {
    return cache.data + (block * num_heads + head) * head_bytes;
  }
  float* value_scales(char* keys) const { return reinterpret_cast<float*>(keys + scales_offset) + kBlockSize; }

  // Of a latent key, this is the front.
  void write_key(char* keys, int token, const uint16_t* encoded, float scale) const {
    write_pairs(keys, 0, token, encoded, front_size);
    write_scale(keys, token, scale);
  }

  void write_value(char* keys, int token, const uint16_t* encoded, float scale) const {
    if (is_latent) {
      write_pairs(keys, values_offset, token, encoded, value_size);
    } else if (is_fp8) {
      const long first = values_offset / 2 + token / 2 * value_size * 2 + token % 2;
      for (long i = 0; i < value_size; i += kHeadPadding) {
        char* line = keys + byte_of(first + 2 * i);
        for (long j = 0; j < kHeadPadding; j++) line[4 * j] = encoded[i + j];
      }
    } else {
      auto* values = reinterpret_cast<uint16_t*>(keys + values_offset) + token / 2 * value_size * 2;
      for (long i = 0; i < value_size; i++) values[2 * i + token % 2] = encoded[i];
    }
    write_scale(keys, kBlockSize + token, scale);
  }

  // Of an FP8 block. Meanwhile it fetches the block `ahead`.
  [[gnu::noinline]] void widen(const char* keys, const char* ahead, char* wide) const {
    const long size = scales_offset / 2;
    for (long line = 0; line < size; line += 64) {
      fetch_line(ahead + line);
      for (long i = 0; i < 64; i += 4 * kLanes) {
        const Widened numbers = Fp8<Format>::widen(load<Words>(keys + line + i));
        store(wide + 2 * line + i, numbers.even);
        store(wide + 2 * line + 64 + i, numbers.odd);
      }
    }
    for (long line = 0; line < kScalesBytes; line += 64) fetch_line(ahead + size + line);
    std::memcpy(wide + 2 * size, keys + size, kScalesBytes);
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

  const bool is_latent, is_fp8;
  const long num_heads, front_size, value_size, key_size;
  const long values_offset, scales_offset, wide_bytes;  // of a block's head in 16 bits
  const long head_bytes;                                // as it is stored

 private:
  // Where an FP8 block has the wide one's number.
  static long byte_of(unsigned long number) { return number / 64 * 64 + number % 32 * 2 + number / 32 % 2; }

  void write_pairs(char* keys, long offset, int token, const uint16_t* encoded, long size) const {
    if (is_fp8) {
      char* first = keys + offset / 2 + 4 * token;
      for (long i = 0; i < size; i += 4) {
        unrolled<4>([&](int j) { first[i * kBlockSize + j % 2 * 2 + j / 2] = encoded[i + j]; });
      }
    } else {
      char* first = keys + offset + 4 * token;
      for (long i = 0; i < size / 2; i++) store(first + i * kBlockSize * 4, load<uint32_t>(encoded + 2 * i));
    }
  }

  void write_scale(char* keys, int index, float scale) const {
    if (has_scales()) store(keys + head_bytes - kScalesBytes + index * sizeof(float), scale);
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
