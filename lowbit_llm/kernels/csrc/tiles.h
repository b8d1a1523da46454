// The multiplies, as the other kernels call them. They are most of the code, so each instruction
// set compiles them apart from the rest: see units/.
#pragma once

#include <algorithm>

#include "format.h"

constexpr int kMostParts = 4, kMostPartsWithTotals = 2;

// One group of one token's inputs. The parts are those of the weights' format.
struct InputValues {
  int8_t values[kGroupSize];
};
struct InputScales {
  float scale;
  int32_t dot_start[kMostParts];      // cancels the levels' bias
  float total[kMostPartsWithTotals];  // read it through input_total
};
struct alignas(16) InputGroup : InputValues, InputScales {};

struct Destination {
  float* values;  // [tokens][stride]
  int64_t stride;
  bool accumulate;
};

// Tiles [begin, end) of a matrix's rows. They are part of [share_begin, share_end), which a worker
// expects to take in order, and therefore fetches ahead.
struct Tiles {
  int64_t begin, end, share_begin = begin, share_end = end;

  // Tiles that are taken over from another worker stand alone.
  Tiles in_share(int64_t first, int64_t last) const {
    return first <= begin && end <= last ? Tiles{begin, end, first, last} : *this;
  }
  // Those among `count` tiles from `first`, numbered from there.
  Tiles within(int64_t first, int64_t count) const {
    const auto own = [&](int64_t tile) { return std::clamp<int64_t>(tile - first, 0, count); };
    return {own(begin), own(end), own(share_begin), own(share_end)};
  }
};

// Some tiles times every token. `inputs` are laid out as RoundedInput says.
struct TileRun {
  const Matrix& matrix;
  Tiles tiles;
  InputGroup* inputs;
  int64_t tokens;
  Destination destination;
  const uint8_t* following;  // null, or as many bytes as the matrix has, to fetch meanwhile
  bool in_windows;           // how the Prefetcher takes the matrix
};

// Rows that are read later. Row i lies at starts[i % kCount] + i / kCount * stride.
struct LaterRows {
  static constexpr int kCount = 8;
  uintptr_t starts[kCount];
  int64_t stride;  // in bytes

  static LaterRows in_order(const void* first, int64_t row_bytes) {
    LaterRows rows{{}, kCount * row_bytes};
    for (int i = 0; i < kCount; ++i)
      rows.starts[i] = reinterpret_cast<uintptr_t>(first) + i * row_bytes;
    return rows;
  }
  uintptr_t row(uint64_t i) const { return starts[i % kCount] + i / kCount * stride; }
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
  const LaterRows* later = nullptr;  // one is fetched for each row of `right`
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
