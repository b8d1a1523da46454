// The part of the C interface that describes a model: a list of ops over buffers of floats.
// ops/definitions.py has the same ops with their checks, and ops/twins.py says what each computes.
#pragma once

#include "format.h"

constexpr int kPageTokens = 64;  // tokens in one page of the KV cache
constexpr int kMaxHeadSize = 256;
constexpr int kMaxPools = 4;
constexpr int kMaxMatrices = 4;
constexpr int kMaxTaps = 8;
constexpr int kStateColumns = 16;  // value columns of a delta rule's state that are stored together

// Buffers are [tokens][width]. These two are the caller's, and the others are working memory.
constexpr int kHiddenBuffer = 0;
constexpr int kLogitsBuffer = 1;

// `count` heads of `size` columns in a buffer. They lie in runs of `run` heads, `stride` apart.
struct Slice {
  int32_t buffer, offset, size, count, run, stride;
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
  int32_t pool, cache_layer;  // which of a sequence's pages, and this layer's place in each
};

// Where an op's floats start in a sequence's recurrent state, and in each entry of its log.
struct RecurrentPlace {
  int64_t state_at, log_at;
};

enum class Activation : int32_t {
  kSilu,
  kGeluTanh,
  kClampedSwish,  // gpt-oss: gate at most 7, up within +-7 and plus one, slope 1.702
};

// The experts of a mixture. A matrix has all experts' rows, each expert's padded to whole panels.
struct Experts {
  Matrix gate_up, down;  // an expert's rows of gate_up are its gate's and then its up's
  int32_t count, per_token, hidden_size;
  Activation activation;
};

struct Embed {
  Matrix table;
  const float* scale;  // one number, or null
  Slice destination;
};

struct Project {
  Slice source;
  Norm norm;
  Matrix weights[kMaxMatrices];  // their outputs lie side by side
  int32_t weights_count;
  Slice destination;
  int32_t accumulate;
};

struct FloatProject {
  Slice source;
  const float* weight;  // [outputs][inputs]
  Slice destination;
};

struct GatedMlp {
  Slice source;
  Norm norm;
  Matrix gate_up[2];  // gate and up, or one matrix with both
  int32_t gate_up_count;
  Matrix down;
  Activation activation;
  Slice destination;
  int32_t accumulate;
};

struct Normalize {
  Slice source;
  Norm norm;
  Slice gate;  // without heads: none
  Slice destination;
  int32_t accumulate;
};

struct AddGated {
  Slice source, gate, destination;
};

struct WriteKV {
  Slice queries, keys, values;
  Norm query_norm, key_norm;
  int32_t rotary_table;        // index into Step::rotary, or -1 for none
  int32_t rotary_interleaved;  // pairs are (2i, 2i + 1) instead of (i, i + size / 2)
  Attention attention;
};

struct Attend {
  Slice queries;
  Slice gate;  // without heads: none
  Attention attention;
  Slice destination;
};

// The state is the last inputs, [taps - 1][channels]. A log entry is one token's input.
struct Conv {
  Slice sources[3];
  int32_t sources_count;
  const float* weight;  // [channels][taps]
  int32_t taps;
  RecurrentPlace store;
  Slice destination;
};

// The state is [value heads][value size / kStateColumns][key size][kStateColumns]. A log entry
// holds, for each value head, the key, the correction of the values, and the decay.
struct DeltaRule {
  Slice queries, keys, values, beta, time_step;
  const float *log_rate, *time_step_bias;  // [value heads]
  RecurrentPlace store;
  Slice destination;
};

// A token's routing is the shares of its experts and then their numbers, as floats.
struct Route {
  Slice scores;
  int32_t renormalize;  // the chosen experts' shares sum to one
  Slice routing;
};

struct RoutedExperts {
  Slice source, routing;
  Experts experts;
  Slice destination;
  int32_t accumulate;
};

struct Select {
  int32_t buffers;  // so many, from the first, are in use
};

enum class OpKind : int32_t {
  kEmbed,
  kProject,
  kFloatProject,
  kGatedMlp,
  kNormalize,
  kAddGated,
  kWriteKV,
  kAttend,
  kConv,
  kDeltaRule,
  kRoute,
  kRoutedExperts,
  kSelect,
};

struct Op {
  OpKind kind;
  const void* arguments;  // the struct with that name
};

// A step reads one recurrent state and writes another, so that the first stays valid. The last
// `tentative` tokens go into a log instead of the state, and the next step applies as many entries
// of it as were accepted. The two states may be the same memory.
struct Recurrence {
  const float *state, *log;
  float *new_state, *new_log;
  int64_t logged, tentative;
  int64_t log_width;  // floats in an entry
};

// One row of a batch. Padding is neither passed nor cached.
struct Sequence {
  uint8_t* const* pages[kMaxPools];  // for past + tokens; null where a window has left them behind
  int64_t past, tokens;
  int64_t keep;  // the last tokens that Select keeps
  Recurrence recurrence;
};

struct RotaryTable {
  const float *cos, *sin;  // [tokens][size], of which the first size / 2 are read
  int64_t size;
};

struct Step {
  const Sequence* sequences;
  int64_t sequence_count;
  const int64_t* token_ids;  // of all sequences
  const RotaryTable* rotary;
  float* hidden;  // null: working memory
  float* logits;
  const int32_t* buffer_widths;
  int64_t buffer_count;
};
