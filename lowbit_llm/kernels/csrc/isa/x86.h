// The x86 intrinsics, or SIMDe's stand-ins for them in tests.
#pragma once

#if defined(LOWBIT_EMULATE_X86)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include "tile_stand_ins.h"
#include "x86_stand_ins.h"
#define LOWBIT_PIN(value)
#else
#include <immintrin.h>
#define LOWBIT_PIN(value) asm volatile("" : "+v"(value))
#endif
