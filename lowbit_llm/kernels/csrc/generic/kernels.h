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
//   Dot                         from dot_pairs.h or dot_quads.h, which also give these three:
//   add_products, kQuadsAtOnce  sums[token][vector] += levels * inputs, for so many quads
//   rearrange                   puts sums into the order that add_products wants, and back

#ifndef LOWBIT_MANY_TOKENS
#define LOWBIT_MANY_TOKENS "many_tokens.h"
#endif

#include "arithmetic.h"
#include "codes.h"
#include "layouts.h"
#include "activations.h"
#include "tile.h"
#include LOWBIT_MANY_TOKENS
#include "multiply.h"
#include "adapters.h"
#include "levels.h"
#include "feedback.h"
#include "quantize.h"
#include "decode.h"
#include "rowwise.h"
#include "gated_projection.h"
#include "kv_pages.h"
#include "attention.h"
#include "experts.h"
#include "layer.h"
#include "machine_limits.h"

constexpr Target kKernels{
    quantize, decode_rows, decode_transposed, linear,     float_linear, rms_norm,
    append,   attend,      run_experts,       run_layers, read_memory,  multiply_peak};
