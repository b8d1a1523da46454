#if defined(__x86_64__)
#include "../../target.h"
#include "../x86.h"

LOWBIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,amx-tile,amx-int8")
namespace {

#include "../avx512_vnni/operations.h"

constexpr int kTileTokens = 16;
constexpr int kDirectTokens = 6;

#define LOWBIT_MANY_TOKENS "../isa/amx/many_tokens.h"
#include "../../generic/kernels.h"

}  // namespace
LOWBIT_END_TARGET

const Target kAmxTarget = kKernels;
#endif
