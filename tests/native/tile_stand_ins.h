// AMX's tile instructions, as Intel's manual defines them, with the faults that they would raise.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace stand_in {

struct Tiles {
  uint8_t configuration[64];
  uint8_t data[8][16][64];

  int row_bytes(int tile) const { return configuration[16 + 2 * tile]; }
  int rows(int tile) const {
    if (configuration[0] != 1 || configuration[48 + tile] == 0) std::abort();
    return configuration[48 + tile];
  }
};
inline thread_local Tiles tiles;

inline void tile_loadconfig(const void* from) {
  tiles = {};
  std::memcpy(tiles.configuration, from, 64);
}
inline void tile_release() { tiles = {}; }
inline void tile_zero(int tile) { std::memset(tiles.data[tile], 0, 64 * tiles.rows(tile)); }
inline void tile_loadd(int tile, const void* from, size_t stride) {
  for (int row = 0; row < tiles.rows(tile); ++row)
    std::memcpy(tiles.data[tile][row], (const char*)from + row * stride, tiles.row_bytes(tile));
}
inline void tile_stored(int tile, void* to, size_t stride) {
  for (int row = 0; row < tiles.rows(tile); ++row)
    std::memcpy((char*)to + row * stride, tiles.data[tile][row], tiles.row_bytes(tile));
}
template <class Left>
void tile_products(int sums, int left, int right) {
  const int depth = tiles.rows(right);
  if (tiles.rows(sums) != tiles.rows(left) || tiles.row_bytes(left) != 4 * depth ||
      tiles.row_bytes(sums) != tiles.row_bytes(right)) {
    std::abort();
  }
  const auto &a = tiles.data[left], &b = tiles.data[right];
  for (int row = 0; row < tiles.rows(sums); ++row) {
    int32_t lanes[16];
    std::memcpy(lanes, tiles.data[sums][row], sizeof lanes);
    for (int quad = 0; quad < depth; ++quad) {
      for (int at = 0, end = tiles.row_bytes(sums); at < end; ++at)
        lanes[at / 4] +=
            static_cast<Left>(a[row][4 * quad + at % 4]) * static_cast<int8_t>(b[quad][at]);
    }
    std::memcpy(tiles.data[sums][row], lanes, sizeof lanes);
  }
}

}  // namespace stand_in

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_stream_loadd
#undef _tile_dpbssd
#undef _tile_dpbusd
#define _tile_loadconfig stand_in::tile_loadconfig
#define _tile_release stand_in::tile_release
#define _tile_zero stand_in::tile_zero
#define _tile_loadd stand_in::tile_loadd
#define _tile_stored stand_in::tile_stored
#define _tile_stream_loadd stand_in::tile_loadd
#define _tile_dpbssd stand_in::tile_products<int8_t>
#define _tile_dpbusd stand_in::tile_products<uint8_t>
