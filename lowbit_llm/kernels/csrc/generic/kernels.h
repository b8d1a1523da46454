// Every kernel, written once. An instruction set includes this file inside an unnamed namespace,
// after generic/vector.h and these definitions:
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
//   Dot                         from dot_pairs.h or dot_quads.h

#include "arithmetic.h"
#include "codes.h"
#include "layouts.h"
#include "activations.h"
#include "tile.h"
#include "multiply.h"
#include "levels.h"
#include "feedback.h"
#include "quantize.h"
#include "decode.h"
#include "rowwise.h"
#include "kv_pages.h"
#include "attention.h"
#include "experts.h"
#include "layer.h"
#include "machine_limits.h"

constexpr Target kKernels{quantize, decode_rows, linear,     float_linear, rms_norm,     append,
                          attend,   run_experts, run_layers, read_memory,  multiply_peak};
