// The kernels as compiled for one instruction set.
//
// Each isa/*/target.cpp includes this header first and only then switches the compiler's target, so
// that no inline function of the standard library is emitted with instructions a CPU may lack.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "api.h"
#include "scratch.h"
#include "team.h"

struct Target {
  bool (*quantize)(int, const Matrix&, const Rounding&, const float*, int64_t, int64_t);
  void (*decode_rows)(int, const Matrix&, const int64_t*, int64_t, float*);
  void (*decode_transposed)(int, const Matrix&, float*);
  void (*linear)(int, const Matrix&, const float*, int64_t, float*);
  void (*float_linear)(int, const float*, int64_t, int64_t, const float*, int64_t, float*);
  void (*rms_norm)(int, const Norm&, int64_t, const float*, int64_t, float*);
  void (*append)(int, const Attention&, const Sequence*, int64_t, const float*, const float*);
  void (*attend)(int, const Attention&, const Sequence*, int64_t, const float*, float*);
  void (*run_experts)(int, const Experts&, const float*, int64_t, const int64_t*, const float*,
                      float*);
  void (*run_layers)(int, const Layer*, int64_t, const Batch&);
  void (*read_memory)(int, const uint8_t*, int64_t);
  int64_t (*multiply_peak)(int, int64_t);
};

extern const Target kPortableTarget, kAvx2Target, kAvxVnniTarget, kAvx512VnniTarget, kAmxTarget,
    kNeonTarget, kNeonDotprodTarget, kNeonI8mmTarget;

// With 512-bit vectors AMD has four pipes, of which two multiply, and Intel has two. They also
// differ in how they best read memory. Both tunings give the same bits.
extern const bool kTunedForAmd;

#define LOWBIT_PRAGMA(text) _Pragma(#text)
#if defined(LOWBIT_EMULATE_X86)
// Tests build with SIMDe's stand-ins to check instruction sets that their CPU lacks.
#define LOWBIT_BEGIN_TARGET(features)
#define LOWBIT_END_TARGET
#elif defined(__clang__)
#define LOWBIT_BEGIN_TARGET(features) \
  LOWBIT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define LOWBIT_END_TARGET LOWBIT_PRAGMA(clang attribute pop)
#else
#define LOWBIT_BEGIN_TARGET(features) \
  LOWBIT_PRAGMA(GCC push_options) LOWBIT_PRAGMA(GCC target(features))
#define LOWBIT_END_TARGET LOWBIT_PRAGMA(GCC pop_options)
#endif

#define LOWBIT_INLINE inline __attribute__((always_inline))
// Test builds define it as nothing, which compiles several times faster.
#ifndef LOWBIT_UNROLL
#define LOWBIT_UNROLL LOWBIT_PRAGMA(GCC unroll 16)
#endif
