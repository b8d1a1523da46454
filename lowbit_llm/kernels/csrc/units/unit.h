// The start of every file in this folder. Each is compiled once for each instruction set, whose
// name is LOWBIT_ISA, and ends with LOWBIT_END_TARGET.
//
// Include any other header before this one. It switches the compiler's target, and no inline
// function that is shared with other files may be emitted with instructions that a CPU may lack.
//
// isa/NAME/isa.h includes generic/vector.h and defines, in an unnamed namespace:
//
//   kVectorRegisters
//   kTileTokens                 tokens per tile of unpacked weights
//   kDirectTokens               up to this many tokens, weights are unpacked in registers instead
//   fused_multiply_add          rounds once
//   multiply_add                rounds once or twice, whichever is quicker
//   greater, lesser             the second argument if either is NaN
//   load_halves, store_halves   float16, rounding to nearest even
//   load_int8s, to_int8s        the latter packs four vectors in order
//   look_up                     bytes 0..15 index a table that repeats every 16 bytes
//   pin                         keeps the compiler from reordering a sum, which spills registers
//   Dot                         from dot_pairs.h or dot_quads.h, which also give these three:
//   add_products, kQuadsAtOnce  sums[token][vector] += levels * inputs, for so many quads
//   rearrange                   puts sums into the order that add_products wants, and back
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "../tiles.h"

// With 512-bit vectors AMD has four pipes, of which two multiply, and Intel has two. They also
// differ in how they best read memory. Both tunings give the same bits.
extern const bool kTunedForAmd;

#define LOWBIT_PRAGMA(text) _Pragma(#text)
#if defined(LOWBIT_EMULATE_X86)
// Tests build with SIMDe's stand-ins to check instruction sets that their CPU lacks.
#define LOWBIT_BEGIN_TARGET(features)
#define LOWBIT_BEGIN_BASELINE
#define LOWBIT_END_TARGET
#elif defined(__clang__)
#define LOWBIT_BEGIN_TARGET(features) \
  LOWBIT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define LOWBIT_BEGIN_BASELINE LOWBIT_PRAGMA(clang attribute push)
#define LOWBIT_END_TARGET LOWBIT_PRAGMA(clang attribute pop)
#else
#define LOWBIT_BEGIN_TARGET(features) \
  LOWBIT_PRAGMA(GCC push_options) LOWBIT_PRAGMA(GCC target(features))
#define LOWBIT_BEGIN_BASELINE LOWBIT_PRAGMA(GCC push_options)
#define LOWBIT_END_TARGET LOWBIT_PRAGMA(GCC pop_options)
#endif

#define LOWBIT_INLINE inline __attribute__((always_inline))
// Test builds define it as nothing, which compiles several times faster.
#ifndef LOWBIT_UNROLL
#define LOWBIT_UNROLL LOWBIT_PRAGMA(GCC unroll 16)
#endif

#define LOWBIT_QUOTE(text) #text
#define LOWBIT_STRING(macro) LOWBIT_QUOTE(macro)
// clang-format off
#include LOWBIT_STRING(../isa/LOWBIT_ISA/isa.h)
// clang-format on

#ifndef LOWBIT_TILE_ROWS
#define LOWBIT_TILE_ROWS (2 * kLanes)
#endif
// Spares compiling the tiles that are tuned for AMD.
#ifndef LOWBIT_ONLY_INTEL
#define LOWBIT_ONLY_INTEL false
#endif
#ifndef LOWBIT_MATRIX_UNIT
#define LOWBIT_MATRIX_UNIT false
#endif
#ifndef LOWBIT_PACKED_TILES_OF
#define LOWBIT_PACKED_TILES_OF LOWBIT_ISA
#endif
LOWBIT_DECLARE_TILES(LOWBIT_ISA)
LOWBIT_DECLARE_TILES(LOWBIT_PACKED_TILES_OF)

namespace {
#include "../generic/arithmetic.h"
#include "../generic/codes.h"
#include "../generic/layouts.h"
#include "../generic/activations.h"
#include "../generic/prefetch.h"
#include "../generic/tile.h"
}  // namespace
