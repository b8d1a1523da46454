// For any little-endian CPU: only the compiler's own 128-bit vectors.

LOWBIT_BEGIN_BASELINE
namespace {

constexpr int kLanes = 4;
constexpr int kVectorRegisters = 16;
constexpr int kTileTokens = 4;
constexpr int kDirectTokens = 1;

#include "../../generic/vector.h"

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

LOWBIT_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}
LOWBIT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
LOWBIT_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }
LOWBIT_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }

LOWBIT_INLINE Floats load_halves(const void* from) {
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  const Words half = __builtin_convertvector(load<Halves>(from), Words);
  const Words size = half & 0x7fff;
  // The exponent's bias grows by 112; infinity and NaN need all its bits set.
  const Words normal =
      (size << 13) + (size >= 0x7c00 ? Words{} + (224u << 23) : Words{} + (112u << 23));
  const Words subnormal = (Words)(to_floats((Ints)size) * 0x1p-24f);
  return (Floats)((size < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

LOWBIT_INLINE void store_halves(void* to, Floats value) {
  const Floats size = magnitude(value);
  const Words bits = (Words)size;
  const Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // Next to 0.5, one unit in the last place is float16's smallest step.
  const Words subnormal = (Words)(size + 0.5f) - (Words)splat(0.5f);
  Words half = size < 0x1p-14f ? subnormal : normal;
  half = size >= 65520.f ? Words{} + 0x7c00 : half;
  half = size != size ? Words{} + 0x7e00 : half;
  half |= (Words)value >> 16 & 0x8000;
  for (int lane = 0; lane < kLanes; ++lane) {
    store(static_cast<uint8_t*>(to) + 2 * lane, static_cast<uint16_t>(half[lane]));
  }
}

LOWBIT_INLINE Floats load_int8s(const int8_t* from) {
  return to_floats(Ints{from[0], from[1], from[2], from[3]});
}
LOWBIT_INLINE Bytes to_int8s(const Ints* four) {
  Bytes packed = {};
  for (int i = 0; i < 4 * kLanes; ++i)
    packed[i] = static_cast<uint8_t>(four[i / kLanes][i % kLanes]);
  return packed;
}

inline Bytes look_up(Bytes table, Bytes index) {
  uint8_t entries[sizeof(Bytes)], bytes[sizeof(Bytes)];
  store(entries, table);
  store(bytes, index);
  for (uint8_t& byte : bytes) byte = entries[byte];
  return load<Bytes>(bytes);
}
LOWBIT_INLINE void pin(Ints&) {}

LOWBIT_INLINE HalfWords signed_even_bytes(Bytes bytes) {
  return (HalfWords)((Shorts)((HalfWords)bytes << 8) >> 8);
}
LOWBIT_INLINE HalfWords signed_odd_bytes(Bytes bytes) { return (HalfWords)((Shorts)bytes >> 8); }

LOWBIT_INLINE HalfWords pair_products(Bytes unsigned_bytes, Bytes signed_bytes) {
  return ((HalfWords)unsigned_bytes & 255) * signed_even_bytes(signed_bytes) +
         ((HalfWords)unsigned_bytes >> 8) * signed_odd_bytes(signed_bytes);
}
LOWBIT_INLINE HalfWords signed_pair_products(Bytes left, Bytes right) {
  return signed_even_bytes(left) * signed_even_bytes(right) +
         signed_odd_bytes(left) * signed_odd_bytes(right);
}
LOWBIT_INLINE Ints widen_pairs(HalfWords sums) {
  return ((Ints)((Words)sums << 16) >> 16) + ((Ints)sums >> 16);
}

#include "../../generic/dot_pairs.h"

}  // namespace
