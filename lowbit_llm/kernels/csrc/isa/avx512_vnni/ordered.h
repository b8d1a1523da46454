// Single instructions that stay in the order in which they are written. Left to themselves,
// compilers reorder a tile until it spills, which costs a third of its speed.

namespace ordered {

#if defined(LOWBIT_EMULATE_X86)
inline Ints load_line(const uint8_t* line) { return load<Ints>(line); }
inline Ints repeat_word(const void* word) { return splat_int(load<int32_t>(word)); }
inline Ints add_to_each(Ints lanes, int32_t term) { return lanes + term; }
inline Floats multiply_each(Floats lanes, float factor) { return lanes * factor; }
inline Ints add_bytes(Ints left, Ints right) { return (Ints)((Bytes)left + (Bytes)right); }
inline Ints add_products(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
  return add_quad_products(sums, (Bytes)unsigned_bytes, signed_bytes);
}
#else
LOWBIT_INLINE Ints load_line(const uint8_t* line) {
  using Line = const uint8_t[kLineBytes];
  Ints lanes;
  asm volatile("vmovdqu32 %1, %0" : "=v"(lanes) : "m"(*reinterpret_cast<Line*>(line)));
  return lanes;
}
LOWBIT_INLINE Ints repeat_word(const void* word) {
  using Word = const uint8_t[4];
  Ints lanes;
  asm volatile("vpbroadcastd %1, %0" : "=v"(lanes) : "m"(*static_cast<Word*>(word)));
  return lanes;
}
LOWBIT_INLINE Ints add_to_each(Ints lanes, const int32_t& term) {
  Ints sums;
  asm volatile("vpaddd %2%{1to16%}, %1, %0" : "=v"(sums) : "v"(lanes), "m"(term));
  return sums;
}
LOWBIT_INLINE Floats multiply_each(Floats lanes, const float& factor) {
  Floats products;
  asm volatile("vmulps %2%{1to16%}, %1, %0" : "=v"(products) : "v"(lanes), "m"(factor));
  return products;
}
LOWBIT_INLINE Ints add_bytes(Ints left, Ints right) {
  Ints sums;
  asm volatile("vpaddb %2, %1, %0" : "=v"(sums) : "v"(left), "v"(right));
  return sums;
}
LOWBIT_INLINE Ints add_products(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}
#endif

}  // namespace ordered
