// The C interface of the native library. kernels/structs.py mirrors these structs field for field.
// Callers check every shape: nothing behind this interface does.
#pragma once

#include "format.h"

constexpr int kPageTokens = 64;  // tokens in one page of the KV cache
constexpr int kMaxHeadSize = 256;

// How the quantizer finds a group's scale: it maps the weight of largest magnitude to each target.
// One target is used as it is; of several, the best wins and is refitted by least squares.
struct Rounding {
  const float* targets;
  int64_t target_count;
  // Optional, for a rotated format whose targets come in fours. Row i holds how much of each
  // earlier column's error column i makes up for, and on the diagonal what its own error costs.
  const float* feedback;  // [padded columns][feedback_stride]
  int64_t feedback_stride;
};

// x / sqrt(mean(x^2) + epsilon) * (weight + weight_offset). A null weight means no norm.
struct Norm {
  const float* weight;
  float epsilon, weight_offset;
};

// A page holds, for each layer and KV head, keys [head_size][kPageTokens] and then values
// [kPageTokens][head_size] in float16, or in int8 followed by float32 key and value scales.
struct Attention {
  int32_t heads, kv_heads, head_size;  // head_size is a multiple of 16
  int32_t window;                      // keys that a query sees, itself included; 0: all
  float scale, soft_cap;               // soft_cap 0: none
  int32_t int8_cache;
  int32_t cache_layer;  // this layer's place in a page
};

// One row of a batch. Padding is neither passed nor cached.
struct Sequence {
  uint8_t* const* pages;  // enough for past + tokens
  int64_t past, tokens;
};

enum Activation : int32_t {
  kSilu = 0,
  kGeluTanh = 1,
  kClampedSwish = 2,  // gpt-oss: gate at most 7, up within +-7 and plus one, slope 1.702
};

// The experts of a mixture. A matrix has all experts' rows, each expert's padded to whole panels.
struct Experts {
  Matrix gate_up, down;  // an expert's rows of gate_up are its gate's and then its up's
  int32_t count, per_token;
  int32_t hidden_size, activation;
};

// Chooses the experts with the largest softmax of `weight` [experts][hidden size] times the input.
struct Router {
  const float* weight;  // null: the layer has a plain MLP
  int32_t renormalize;  // the chosen experts' shares sum to one
};

struct Layer {
  Norm attention_norm, query_norm, key_norm, attention_output_norm, mlp_norm, mlp_output_norm;
  Matrix qkv[3], attention_output, gate_up[2], down;  // the outputs of qkv and gate_up concatenate
  int32_t qkv_count, gate_up_count;
  Attention attention;
  int32_t rotary_table;        // index into Batch::rotary, or -1 for none
  int32_t rotary_interleaved;  // pairs are (2i, 2i + 1) instead of (i, i + size / 2)
  int32_t activation;
  Router router;
  Experts experts;
};

struct RotaryTable {
  const float *cos, *sin;  // [tokens][size], of which the first size / 2 are read
  int64_t size;
};

struct Batch {
  float* hidden;  // [tokens of all sequences][hidden size], updated in place
  const Sequence* sequences;
  int64_t sequence_count;
  const RotaryTable* rotary;
  // With one sequence, the last layer of the call finishes only this many final tokens and just
  // caches the others. Negative: all.
  int64_t finished_tokens;
};

// What a call returns. The last two are flags, of calls that finished but cached something badly.
enum Status : int32_t {
  kOk = 0,
  kOutOfMemory = 1,
  kNotFinite = 2,
  kOutsideFloat16 = 4,  // a key or value is too large or too small for float16
  kKeyOutliers = 8,     // a key's largest values leave the others next to no int8 steps
};

#if defined(_WIN32)
#define LOWBIT_API extern "C" __declspec(dllexport)
#else
#define LOWBIT_API extern "C" __attribute__((visibility("default")))
#endif

// Instruction sets of this build that this CPU runs, fastest first; null past the last. `isa`
// indexes them.
LOWBIT_API const char* lowbit_isa_name(int isa);
// The same, whether or not this build has them.
LOWBIT_API const char* lowbit_cpu_isa_name(int index);
// One that the CPU has and the operating system refused, or null.
LOWBIT_API const char* lowbit_refused_isa();

// Packs source [row_count][columns] into rows first_row.. of `matrix`; first_row starts a panel.
// The format has one float16 scale per group, ascending levels and no input order.
LOWBIT_API int lowbit_quantize(int isa, int threads, const Matrix* matrix, const Rounding* rounding,
                               const float* source, int64_t first_row, int64_t row_count);
// output [count][columns] = the float values of the listed rows.
LOWBIT_API int lowbit_decode_rows(int isa, int threads, const Matrix* matrix, const int64_t* rows,
                                  int64_t count, float* output);
// output [columns][rows] = all its float values.
LOWBIT_API int lowbit_decode_transposed(int isa, int threads, const Matrix* matrix, float* output);
// output [tokens][rows] = input [tokens][columns] * matrix^T + bias.
LOWBIT_API int lowbit_linear(int isa, int threads, const Matrix* matrix, const float* input,
                             int64_t tokens, float* output);
// The same for a float weight [rows][columns], without bias, summed in a fixed order.
LOWBIT_API int lowbit_float_linear(int isa, int threads, const float* weight, int64_t rows,
                                   int64_t columns, const float* input, int64_t tokens,
                                   float* output);
LOWBIT_API int lowbit_rms_norm(int isa, int threads, const Norm* norm, int64_t width,
                               const float* input, int64_t tokens, float* output);
// Stores keys and values [tokens][kv_heads][head_size] after each sequence's past.
LOWBIT_API int lowbit_append(int isa, int threads, const Attention* attention,
                             const Sequence* sequences, int64_t sequence_count, const float* keys,
                             const float* values);
// Causal attention of queries [tokens][heads][head_size], whose own keys are already cached.
LOWBIT_API int lowbit_attend(int isa, int threads, const Attention* attention,
                             const Sequence* sequences, int64_t sequence_count,
                             const float* queries, float* output);
// output [tokens][hidden size] = the sum of each token's chosen experts, weighted by their shares.
// `chosen` and `shares` are [tokens][per_token].
LOWBIT_API int lowbit_run_experts(int isa, int threads, const Experts* experts, const float* input,
                                  int64_t tokens, const int64_t* chosen, const float* shares,
                                  float* output);
LOWBIT_API int lowbit_run_layers(int isa, int threads, const Layer* layers, int64_t layer_count,
                                 const Batch* batch);

// The machine's limits, for benchmarks: reads `bytes` once with prefetch; runs `steps` steps of
// register-only int8 multiplies on each thread and reports how many multiply-adds that made.
LOWBIT_API int lowbit_read_memory(int isa, int threads, const uint8_t* data, int64_t bytes);
LOWBIT_API int lowbit_multiply_peak(int isa, int threads, int64_t steps, int64_t* multiply_adds);
