// Intrinsics that SIMDe 0.7 lacks, lane by lane as Intel's manual defines them.
#pragma once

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

}  // namespace stand_in

#undef _mm512_dpbusd_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#define _mm256_dpbusd_avx_epi32 stand_in::dpbusd
#define _mm512_dpbusd_epi32 stand_in::dpbusd
#define _mm512_cvtph_ps stand_in::cvtph_ps
#define _mm512_cvtps_ph(floats, rounding) stand_in::cvtps_ph(floats)
#define _mm512_cvtepi8_epi32 stand_in::cvtepi8_epi32
