// Intrinsics that SIMDe 0.7 lacks, lane by lane as Intel's manual defines them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace stand_in {

template <class Vector>
Vector dpbusd(Vector sums, Vector unsigned_bytes, Vector signed_bytes) {
  uint32_t lanes[sizeof(Vector) / 4];
  uint8_t left[sizeof(Vector)];
  int8_t right[sizeof(Vector)];
  std::memcpy(lanes, &sums, sizeof lanes);
  std::memcpy(left, &unsigned_bytes, sizeof left);
  std::memcpy(right, &signed_bytes, sizeof right);
  for (size_t i = 0; i < sizeof left; ++i)
    lanes[i / 4] += static_cast<uint32_t>(left[i] * right[i]);
  std::memcpy(&sums, lanes, sizeof lanes);
  return sums;
}

// Applies a 256-bit conversion to each half.
template <class Result, class Half, class Whole, class Convert>
Result by_halves(Whole whole, Convert convert) {
  Half halves[2];
  std::memcpy(halves, &whole, sizeof halves);
  const decltype(convert(halves[0])) converted[2] = {convert(halves[0]), convert(halves[1])};
  Result result;
  std::memcpy(&result, converted, sizeof result);
  return result;
}

inline __m512 cvtph_ps(__m256i halves) {
  return by_halves<__m512, __m128i>(halves, [](__m128i half) { return _mm256_cvtph_ps(half); });
}
inline __m256i cvtps_ph(__m512 floats) {
  return by_halves<__m256i, __m256>(floats, [](__m256 half) { return _mm256_cvtps_ph(half, 0); });
}
inline __m512i cvtepi8_epi32(__m128i bytes) {
  return by_halves<__m512i, int64_t>(
      bytes, [](int64_t half) { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(half)); });
}

template <class Function>
__m512 by_lanes(__m512 first, __m512 second, Function function) {
  float lanes[2][16];
  std::memcpy(lanes[0], &first, sizeof first);
  std::memcpy(lanes[1], &second, sizeof second);
  for (int i = 0; i < 16; ++i) lanes[0][i] = function(lanes[0][i], lanes[1][i]);
  std::memcpy(&first, lanes[0], sizeof first);
  return first;
}
// Only as the kernels use it, which is to round down to whole numbers.
inline __m512 reduce_ps(__m512 values) {
  return by_lanes(values, values, [](float x, float) { return x - std::floor(x); });
}
inline __m512 scalef_ps(__m512 values, __m512 powers) {
  return by_lanes(values, powers, [](float x, float y) { return x * std::exp2(std::floor(y)); });
}

}  // namespace stand_in

#undef _mm512_dpbusd_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#undef _mm512_reduce_ps
#undef _mm512_scalef_ps
#define _mm512_reduce_ps(values, rounding) stand_in::reduce_ps(values)
#define _mm512_scalef_ps stand_in::scalef_ps
#define _mm256_dpbusd_avx_epi32 stand_in::dpbusd
#define _mm512_dpbusd_epi32 stand_in::dpbusd
#define _mm512_cvtph_ps stand_in::cvtph_ps
#define _mm512_cvtps_ph(floats, rounding) stand_in::cvtps_ph(floats)
#define _mm512_cvtepi8_epi32 stand_in::cvtepi8_epi32
