// Cascade Lake, Zen 4 and later.
#include "../x86.h"

LOWBIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace {

#include "operations.h"

constexpr int kTileTokens = 8;
constexpr int kDirectTokens = 24;

#define LOWBIT_PAIRED_INPUTS "../isa/avx512_vnni/paired_inputs.h"
#define LOWBIT_MANY_TOKENS "../isa/avx512_vnni/many_tokens.h"

}  // namespace
