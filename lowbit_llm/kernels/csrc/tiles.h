// The multiplies, as the other kernels call them. They are most of the code, so each instruction
// set compiles them apart from the rest: see units/.
#pragma once

#include "format.h"

constexpr int kMostParts = 4, kMostPartsWithTotals = 2;

// The parts are those of the weights' format.
struct alignas(16) InputGroup {
  int8_t values[kGroupSize];
  float scale;
  int32_t dot_start[kMostParts];      // cancels the levels' bias
  float total[kMostPartsWithTotals];  // read it through input_total
};

struct Destination {
  float* values;  // [tokens][stride]
  int64_t stride;
  bool accumulate;
};

// Tiles [begin, end) of the matrix's rows, times every token. `inputs` are laid out as RoundedInput
// says.
struct TileRun {
  const Matrix& matrix;
  int64_t begin, end;
  InputGroup* inputs;
  int64_t tokens;
  Destination destination;
  const uint8_t* following = nullptr;  // as many bytes as the matrix has, to fetch meanwhile
};

// out[row][column] (+)= sum over i < depth of left[row][i] * right[i][column], in order of i.
template <class Element>
struct Product {
  const float* left;
  int64_t left_stride;
  const Element* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride, depth;
  bool accumulate;
  const Element* next_right;  // what is read next, prefetched at the same offsets
};

#define LOWBIT_DECLARE_TILES(isa)                                                        \
  namespace isa {                                                                        \
  /* For a few tokens, by formats with one scale per group and with several. */          \
  void multiply_packed_whole(const TileRun& run);                                        \
  void multiply_packed_parts(const TileRun& run);                                        \
  /* For many tokens: each tile is first unpacked into `buffer`. */                      \
  void multiply_unpacked(const TileRun& run, uint8_t* buffer);                           \
  /* Columns come in multiples of 16. uint16_t stands for float16. */                    \
  void multiply_floats(const Product<float>& product, int64_t rows, int64_t columns);    \
  void multiply_floats(const Product<uint16_t>& product, int64_t rows, int64_t columns); \
  void multiply_floats(const Product<int8_t>& product, int64_t rows, int64_t columns);   \
  }
