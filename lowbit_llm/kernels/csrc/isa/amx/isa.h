// Sapphire Rapids and later: AVX-512 VNNI, with prompts multiplied on the matrix unit.
#include "../x86.h"

LOWBIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,amx-tile,amx-int8")
namespace {

#include "../avx512_vnni/operations.h"

constexpr int kTileTokens = 16;
constexpr int kDirectTokens = 6;

#define LOWBIT_MANY_TOKENS "../isa/amx/many_tokens.h"
// A few tokens wait for memory, so they gain nothing from the matrix unit.
#define LOWBIT_PACKED_TILES_OF avx512_vnni

}  // namespace
