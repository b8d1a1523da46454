// The part of the C interface that describes packed matrices.
#pragma once

#include <cstdint>

constexpr int kGroupSize = 64;  // inputs that share one scale, and the width of the rotation
constexpr int kPanelRows = 16;  // weight rows that are stored interleaved
constexpr int kMaxAdapterRank = 256;

// Byte scales are int8 multiples of a float16 factor, which kGroupsPerFactor groups share.
// Exponent scales are two to the power of an int8.
enum class ScaleType : int32_t { kHalf, kFloat, kByte, kExponent };
constexpr int kGroupsPerFactor = 4;
// A minimum in steps is stored as a multiple of the scale.
enum class Minimum : int32_t { kNone, kPlain, kInSteps };

// A weight is scale * level (+ minimum). docs/formats.md describes the bytes.
struct Format {
  int32_t bits;   // 2 to 5: the low four bits index `levels`; 6 and 8: level = code - 2^(bits - 1)
  int32_t parts;  // scales per group: 1, 2 or 4
  ScaleType scale_type;
  Minimum minimum;
  int32_t rotated;      // each group of inputs passes through a Hadamard matrix
  int32_t level_bound;  // the largest |level|
  float headroom;       // above 1, a level plus a paired input fits a byte: see is_paired
  int8_t levels[16];    // with fewer than 4 bits, repeated
};

// Adds scale * up * down * input to a matrix's output. Both are float16, in panels of 16 outputs.
struct Adapter {
  const uint16_t* down;  // [rank / 16][columns, padded to a whole group][16]
  const uint16_t* up;    // [panels][rank][16]
  int32_t rank;          // a multiple of 16; 0: no adapter
  float scale;
};

struct Matrix {
  Format format;
  int64_t rows, columns;
  const float* input_scale;    // [columns, padded to a whole group]
  const int32_t* input_order;  // the input that each stored column multiplies, or null
  uint8_t* panels;             // [panel][group][block]
  const float* bias;           // [rows], or null
  Adapter adapter;             // only lowbit_run applies it
  int32_t is_paged;            // it is a view of a file that does not fit in memory
};
