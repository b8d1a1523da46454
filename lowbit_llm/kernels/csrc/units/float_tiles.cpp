// Attention's products. Each output is one chain of multiply-adds, whatever the vectors' width.
#define LOWBIT_TILE_UNIT
#include "unit.h"

namespace {

constexpr int kProductRows = 6;

template <int Rows, int Vectors, class Element>
LOWBIT_INLINE void product_tile(const Product<Element>& product, int64_t row, int64_t column) {
  const float* left = product.left + row * product.left_stride;
  float* out = product.out + row * product.out_stride + column;
  Floats sums[Rows][Vectors];
  LOWBIT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    LOWBIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] =
          product.accumulate ? load<Floats>(out + r * product.out_stride + v * kLanes) : Floats{};
    }
  }
  const LaterRows* const later = row == 0 ? product.later : nullptr;
  for (int64_t i = 0; i < product.depth; ++i) {
    const int64_t at = i * product.right_stride + column;
    Floats right[Vectors];
    LOWBIT_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (later && v * kLanes * sizeof(Element) % kLineBytes == 0)
        prefetch(nullptr, later->row(i) + (column + v * kLanes) * sizeof(Element));
      right[v] = load_cached(product.right + at + v * kLanes);
    }
    LOWBIT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats factor = splat(left[r * product.left_stride + i]);
      LOWBIT_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(factor, right[v], sums[r][v]);
    }
  }
  LOWBIT_UNROLL
  for (int r = 0; r < Rows; ++r) {
    LOWBIT_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + r * product.out_stride + v * kLanes, sums[r][v]);
  }
}

// Covers columns [column, columns) of `Rows` rows with the widest tiles that fit.
template <int Rows, int Vectors, class Element>
void product_columns(const Product<Element> product, int64_t row, int64_t column, int64_t columns) {
  for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
    product_tile<Rows, Vectors>(product, row, column);
  }
  if constexpr (Vectors > 1) {
    if (column < columns) product_columns<Rows, Vectors / 2>(product, row, column, columns);
  }
}

template <int Rows = kProductRows, class Element>
LOWBIT_INLINE void run_product(const Product<Element>& product, int64_t row, int64_t rows,
                               int64_t columns) {
  constexpr int kVectors = Rows == 1 ? 8 : 4 * Rows + 4 <= kVectorRegisters ? 4 : 2;
  for (; row + Rows <= rows; row += Rows) product_columns<Rows, kVectors>(product, row, 0, columns);
  if constexpr (Rows > 1) run_product<Rows - 1>(product, row, rows, columns);
}

}  // namespace

void LOWBIT_ISA::multiply_floats(const Product<float>& product, int64_t rows, int64_t columns) {
  run_product(product, 0, rows, columns);
}
void LOWBIT_ISA::multiply_floats(const Product<uint16_t>& product, int64_t rows, int64_t columns) {
  run_product(product, 0, rows, columns);
}
void LOWBIT_ISA::multiply_floats(const Product<int8_t>& product, int64_t rows, int64_t columns) {
  run_product(product, 0, rows, columns);
}

LOWBIT_END_TARGET
