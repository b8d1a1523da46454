// The part of the C interface that describes a model: a list of ops over buffers of floats.
// ops/definitions.py has the same ops with their checks, and ops/twins.py says what each computes.
#pragma once

#include "format.h"

constexpr int kPageTokens = 64;  // tokens in one page of the KV cache
constexpr int kMaxHeadSize = 512;
constexpr int kMaxPools = 4;
constexpr int kMaxMatrices = 4;
constexpr int kMaxTaps = 16;
constexpr int kStateColumns = 16;   // value columns of a recurrent state that are stored together
constexpr int kArrivalStride = 16;  // so that each rank writes to cache lines of its own

// Buffers are [tokens][width]. These three are the caller's, and the others are working memory.
constexpr int kHiddenBuffer = 0;
constexpr int kOutputBuffer = 1;
constexpr int kSideBuffer = 2;  // further inputs, and what one layer leaves for another

// `count` heads of `size` columns in a buffer. They lie in runs of `run` heads, `stride` apart.
// An optional slice that is absent has no heads.
struct Slice {
  int32_t buffer, offset, size, count, run, stride;
};

enum class NormKind : int32_t { kNone, kRms, kLayer };

// x / sqrt(mean(x^2) + epsilon) * (weight + weight_offset) + bias. A layer norm first subtracts the
// mean.
struct Norm {
  NormKind kind;
  const float *weight, *bias;  // [width], or null
  int32_t width;               // one head's, or all heads' if each has its own weights
  float epsilon, weight_offset;
};

// A page holds, for each layer and KV head, keys [head_size][kPageTokens] and then values
// [kPageTokens][value_size] in float16, or in int8 followed by float32 key and value scales.
// A packed page holds the panels of two matrices with float32 scales instead, and then a float32
// scale for each value. The keys' has a row for each token. The values' has a column, and scales of
// one.
struct Attention {
  int32_t heads, kv_heads, head_size, value_size;  // sizes are multiples of 16
  int32_t window;                                  // keys that a query sees, with its own; 0: all
  int32_t is_chunked;                              // a window starts at a multiple of its length
  int32_t sees_whole_span;                         // even behind the window; see Step::ahead
  float scale, soft_cap;                           // soft_cap 0: none
  int32_t int8_cache;
  int32_t packed_bits;        // 4 or 8 for packed pages, whose sizes are multiples of 64; or 0
  int32_t keys_by_token;      // keys lie as values do, so that single ones can be gathered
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
  kIdentity,
  kGelu,
  kRelu,
  kReluSquared,
  kSigmoid,
  kSoftplus,
  kTanh,
  kClamp,          // to +-1
  kSigmoidOfRoot,  // of the signed square root
};

// The experts of a mixture. A matrix has all experts' rows, each expert's padded to whole panels.
struct Experts {
  Matrix gate_up, down;  // an expert's rows of gate_up are its gate's and then any of its up's
  int32_t count, per_token, hidden_size;
  Activation activation;
  int32_t has_up;
  int32_t scales_input;  // an expert's share multiplies its input instead of its output
};

// What joins the ranks of a split model. In a round, each writes its parts to a board, waits for
// the others, and reads theirs. Rounds alternate between two boards, so one barrier in each is
// enough.
struct Link {
  float* boards;  // [2][board_floats]
  int64_t board_floats;
  // [ranks][kArrivalStride]: the last round that each rank has written. With null, the boards are
  // not shared memory, and `wait` sends and receives their used floats.
  int64_t* arrivals;
  void* wait;  // void(), called for as long as a rank is late. It may set `has_failed`.
  int64_t round, used_floats;
  int32_t rank, ranks;
  int32_t has_failed;  // rounds then end at once, and leave the other ranks' parts undefined
};

// The experts [first, end) that this rank computes. Without a link: all.
struct ExpertShare {
  Link* link;
  int32_t first, end;
};

// Columns of a buffer that one rank has computed.
struct Part {
  int32_t buffer, offset, size, rank;
};

// Which two columns of a head turn together.
enum class Pairing : int32_t {
  kHalves,            // i and i + size / 2
  kAdjacent,          // 2i and 2i + 1
  kAdjacentToHalves,  // the same, with the results stored as halves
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

// Each head has its own rows of the weight.
struct ProjectHeads {
  Slice source;
  Matrix weight;
  int32_t head_stride;  // in rows, a multiple of kPanelRows
  Slice destination;
};

struct FloatProject {
  Slice source;
  const float *weight, *bias;  // [outputs][inputs]; [outputs] or null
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
  Slice destination;
  int32_t accumulate;
};

struct Combine {
  Slice source, gate;  // one may be absent
  Slice destination;
  int32_t accumulate;
  Activation activation;
  float gate_scale, scale;
  const float* factor;  // one more scale, or null
};

struct Angles {
  int32_t rotary_table;
  Slice destination;
};

struct Rotate {
  Slice heads;
  Norm norm;
  Slice angles;
  Pairing pairing;
};

struct WriteKV {
  Slice queries;  // optional
  Slice keys, values;
  Norm query_norm, key_norm;
  int32_t rotary_table;  // index into Step::rotary, or -1 for none
  Pairing pairing;
  Attention attention;
};

// A page holds, for each layer, float16 keys [size][slots]: one for every `run` tokens, in the page
// of the run's last token.
struct ChooseKeys {
  Slice queries, keys;
  Slice head_weights;  // optional
  int32_t run, slots, pool, cache_layer;
  Slice destination;  // the numbers of the best runs, ascending, as floats; then infinity
};

struct Attend {
  Slice queries;
  Attention attention;
  Slice destination;
  const float* sinks;  // [heads], or null
  // Optional. These queries multiply the values, and the output is made of the keys.
  Slice value_queries;
  Slice chosen;  // optional, from ChooseKeys
  int32_t chosen_run;
};

// The state is the last inputs, [(taps - 1) * dilation][channels]. A log entry is one token's
// input.
struct Conv {
  Slice sources[3];
  int32_t sources_count;
  const float *weight, *bias;  // [channels][taps]; [channels] or null
  int32_t taps, dilation;
  Activation activation;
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

// Mamba 2's. Its state and log are laid out as the delta rule's.
struct Scan {
  Slice queries, keys, values, time_step;
  const float *log_rate, *time_step_bias, *skip;  // [value heads]
  float least_step, most_step;
  RecurrentPlace store;
  Slice destination;
};

// A token's routing is the shares of its experts and then their numbers, as floats.
struct Route {
  Slice scores;
  Slice routing;
  int32_t is_sigmoid;  // or else softmax
  const float* bias;   // [experts], added for the choice alone; or null
  int32_t groups, chosen_groups,
      best_of_group;    // a group's score is the sum of so many of its best
  int32_t renormalize;  // the chosen experts' shares are divided by their sum plus `epsilon`
  float epsilon, scale;
  const float* expert_scales;  // [experts], or null
};

struct RoutedExperts {
  Slice source, routing;
  Experts experts;
  Slice destination;
  int32_t accumulate;
  ExpertShare share;
};

// Afterwards every rank has all parts.
struct Gather {
  Link* link;
  const Part* parts;
  int32_t parts_count, width;  // the parts' sizes together, which fit a board
};

struct Select {
  int32_t buffers;  // so many, from the first, are in use
};

enum class OpKind : int32_t {
  kEmbed,
  kProject,
  kProjectHeads,
  kFloatProject,
  kGatedMlp,
  kNormalize,
  kCombine,
  kAngles,
  kRotate,
  kWriteKV,
  kChooseKeys,
  kAttend,
  kConv,
  kDeltaRule,
  kScan,
  kRoute,
  kRoutedExperts,
  kSelect,
  kGather,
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
  int64_t keep;       // the last tokens that Select keeps
  int64_t first_row;  // its first token's, in the step's rotary tables and `ahead`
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
  // The later tokens that each token sees, as an image's do: in layers without a window, and in
  // those with one. Null: none.
  const int32_t *ahead, *ahead_in_window;
  float* hidden;  // null: working memory
  float *output, *side;
  const int32_t* buffer_widths;
  int64_t buffer_count;
};
