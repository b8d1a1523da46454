// The kernels as compiled for one instruction set.
#pragma once

#include "api.h"

struct Target {
  bool (*quantize)(int, const Matrix&, const Rounding&, const float*, int64_t, int64_t);
  void (*decode_rows)(int, const Matrix&, const int64_t*, int64_t, float*);
  void (*decode_transposed)(int, const Matrix&, float*);
  void (*linear)(int, const Matrix&, const float*, int64_t, float*);
  void (*float_linear)(int, const float*, int64_t, int64_t, const float*, int64_t, float*);
  int (*append)(int, const Attention&, const Sequence*, int64_t, const float*, const float*);
  void (*attend)(int, const Attention&, const Sequence*, int64_t, const float*, float*);
  void (*run_experts)(int, const Experts&, const float*, int64_t, const float*, float*);
  int (*run_program)(int, const Op*, int64_t, const Step&, OpCost*);
  void (*read_memory)(int, const uint8_t*, int64_t);
  int64_t (*multiply_peak)(int, int64_t);
};

// Each instruction set that is linked in has one of these, by which api.cpp finds it.
struct TargetRegistration {
  TargetRegistration(const char* isa, const Target& kernels);
};
