// Sapphire Rapids and later: AVX-512 VNNI, with prompts and packed pages on the matrix unit.
#include "../x86.h"

LOWBIT_BEGIN_TARGET(
    "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,amx-tile,amx-int8")
namespace {

#include "../avx512_vnni/operations.h"
#include "tile_registers.h"

constexpr int kTileTokens = 16;
constexpr int kDirectTokens = 8;

#define LOWBIT_MATRIX_UNIT true
#define LOWBIT_MANY_TOKENS "../isa/amx/many_tokens.h"
#define LOWBIT_PACKED_KEYS "../isa/amx/packed_keys.h"
// A few tokens wait for memory, so they gain nothing from the matrix unit.
#define LOWBIT_PACKED_TILES_OF avx512_vnni

}  // namespace
