// Skylake's Xeons, which have AVX-512 without VNNI. Only the tiles use it. All else is AVX2's,
// whose bits these CPUs therefore share.
#include "../x86.h"

#if defined(LOWBIT_TILE_UNIT)
LOWBIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace {
#include "operations.h"
#include "pairs.h"
#else
LOWBIT_BEGIN_TARGET("avx2,fma,f16c")
namespace {
#include "../avx2/operations.h"
#include "../avx2/pairs.h"
#endif

constexpr int kTileTokens = 6;
constexpr int kDirectTokens = 18;

#define LOWBIT_TILE_ROWS 32
#define LOWBIT_ONLY_INTEL true

}  // namespace
