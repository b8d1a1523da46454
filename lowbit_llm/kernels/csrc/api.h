// The C interface of the native library. kernels/structs.py reads it from these headers.
// Callers check every shape: nothing behind this interface does.
#pragma once

#include "format.h"
#include "ops.h"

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

// What a call returns. The last two are flags, of calls that finished but cached something badly.
enum Status : int32_t {
  kOk = 0,
  kOutOfMemory = 1,
  kNotFinite = 2,
  kOutsideFloat16 = 4,  // a key or value is too large or too small for float16
  kKeyOutliers = 8,     // a key's largest values leave the others next to no int8 steps
};

// What the ops of one kind have cost. Of ops that share a phase, the last is charged with it.
struct OpCost {
  int64_t calls, nanoseconds, barriers;
  int64_t fewest_items;  // that the workers had to share in any phase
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
// Stores keys and values [tokens][kv_heads][their size] after each sequence's past.
LOWBIT_API int lowbit_append(int isa, int threads, const Attention* attention,
                             const Sequence* sequences, int64_t sequence_count, const float* keys,
                             const float* values);
// Causal attention of queries [tokens][heads][head_size], whose own keys are already cached.
LOWBIT_API int lowbit_attend(int isa, int threads, const Attention* attention,
                             const Sequence* sequences, int64_t sequence_count,
                             const float* queries, float* output);
// output [tokens][hidden size] = the sum of each token's experts, weighted by their shares.
// `routing` is [tokens][2 * per_token], as Route writes it.
LOWBIT_API int lowbit_run_experts(int isa, int threads, const Experts* experts, const float* input,
                                  int64_t tokens, const float* routing, float* output);
LOWBIT_API int lowbit_run(int isa, int threads, const Op* ops, int64_t count, const Step* step);
// Until it is called with null, this thread's lowbit_run adds to costs [OpKind].
LOWBIT_API int lowbit_profile(int isa, int threads, OpCost* costs);
// From now on, each worker of this thread's calls stays on the CPUs whose bits are set in its row
// of masks [threads][mask_bytes].
LOWBIT_API int lowbit_pin_workers(int isa, int threads, const uint8_t* masks, int64_t mask_bytes);
// Ends a round in which the caller has written to the first `floats` of the link's next board.
LOWBIT_API int lowbit_meet(int isa, int threads, Link* link, int64_t floats);

// The machine's limits, for benchmarks: reads `bytes` once with prefetch; runs `steps` steps of
// register-only int8 multiplies on each thread and reports how many multiply-adds that made.
LOWBIT_API int lowbit_read_memory(int isa, int threads, const uint8_t* data, int64_t bytes);
LOWBIT_API int lowbit_multiply_peak(int isa, int threads, int64_t steps, int64_t* multiply_adds);
