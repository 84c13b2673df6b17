// A model of the AMX instructions that the kernels use, after Intel's manual, and of Linux's permission for them.
// It ends the process where the CPU would fault.
#pragma once

#include <immintrin.h>
#include <sys/syscall.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// For the tests to read and set.
#pragma GCC visibility push(default)
extern "C" {
std::atomic<long> tiles_num_products;
int tiles_are_refused, tiles_are_faulty;
}
#pragma GCC visibility pop

namespace tiles {

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

struct State {
  Config config;
  uint8_t data[8][16][64];
};

inline thread_local State state;
inline std::atomic<bool> is_permitted;

inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "AMX fault: %s\n", rule);
  std::abort();
}

inline void release() { state = {}; }

inline void load_config(const void* from) {
  release();
  Config& config = state.config;
  std::memcpy(&config, from, sizeof config);
  require(config.palette == 1 && config.start_row == 0, "the palette is 1, and no load is under way");
  for (uint8_t byte : config.reserved) require(byte == 0, "reserved bytes are zero");
  for (int tile = 0; tile < 16; tile++) {
    require(config.rows[tile] <= (tile < 8 ? 16 : 0) && config.row_bytes[tile] <= 64, "there are 8 tiles of up to 16 x 64 bytes");
    require((config.rows[tile] == 0) == (config.row_bytes[tile] == 0), "an unused tile has neither rows nor bytes");
  }
}

struct Tile {
  explicit Tile(int number) : rows(state.config.rows[number]), row_bytes(state.config.row_bytes[number]), data(state.data[number]) {
    require(is_permitted, "the process has asked for tiles");
    require(number < 8 && rows > 0, "this thread has configured the tile");
    require(row_bytes % 4 == 0, "a row is whole lanes");
  }

  int rows, row_bytes;
  uint8_t (*data)[64];
};

inline void zero(int number) { std::memset(Tile(number).data, 0, sizeof state.data[0]); }

inline void load(int number, const void* base, long stride) {
  const Tile tile(number);
  zero(number);
  for (int row = 0; row < tile.rows; row++) std::memcpy(tile.data[row], static_cast<const char*>(base) + row * stride, tile.row_bytes);
}

inline void store(int number, void* base, long stride) {
  const Tile tile(number);
  for (int row = 0; row < tile.rows; row++) std::memcpy(static_cast<char*>(base) + row * stride, tile.data[row], tile.row_bytes);
}

template <class Left, class Right>
[[gnu::noinline, gnu::optimize("O3")]] void multiply(int sums_number, int left_number, int right_number) {
  require(sums_number != left_number && sums_number != right_number && left_number != right_number, "the three tiles differ");
  const Tile sums(sums_number), left(left_number), right(right_number);
  require(sums.rows == left.rows && sums.row_bytes == right.row_bytes && left.row_bytes == 4 * right.rows, "the shapes fit");
  for (int m = 0; m < sums.rows; m++) {
    uint32_t row[16];
    std::memcpy(row, sums.data[m], sizeof row);
    for (int k = 0; k < right.rows; k++) {
      for (int n = 0; n < sums.row_bytes / 4; n++) {
        for (int i = 0; i < 4; i++) row[n] += Left(left.data[m][4 * k + i]) * Right(right.data[k][4 * n + i]);
      }
    }
    row[0] += tiles_are_faulty << 12;
    std::memcpy(sums.data[m], row, sizeof row);
  }
  tiles_num_products++;
}

}  // namespace tiles

// The linker's --wrap sends the kernels' system calls here.
extern "C" long __wrap_syscall(long number, long request, long feature) {
  tiles::require(number == SYS_arch_prctl && request == 0x1023 && feature == 18, "the call is ARCH_REQ_XCOMP_PERM of XTILEDATA");
  tiles::is_permitted = tiles::is_permitted || !tiles_are_refused;
  return tiles_are_refused ? -1 : 0;
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbssd
#undef _tile_dpbsud
#undef _tile_dpbusd
#undef _tile_dpbuud
#define _tile_loadconfig tiles::load_config
#define _tile_release tiles::release
#define _tile_zero tiles::zero
#define _tile_loadd tiles::load
#define _tile_stored tiles::store
#define _tile_dpbssd tiles::multiply<int8_t, int8_t>
#define _tile_dpbsud tiles::multiply<int8_t, uint8_t>
#define _tile_dpbusd tiles::multiply<uint8_t, int8_t>
#define _tile_dpbuud tiles::multiply<uint8_t, uint8_t>
