// Haswell, Zen 1 and later.
#include "../x86.h"

LOWBIT_BEGIN_TARGET("avx2,fma,f16c")
namespace {

#include "operations.h"
#include "pairs.h"

constexpr int kTileTokens = 6;
constexpr int kDirectTokens = 6;

}  // namespace
