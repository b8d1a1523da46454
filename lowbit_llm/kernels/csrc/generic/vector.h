// Vector types of kLanes lanes, and the operations that compilers provide on every target.
// An instruction set defines kLanes, includes this file, and adds what units/unit.h lists.

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfWords __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));

// Mapped checkpoints are not aligned, so every access goes through memcpy.
template <class Value>
LOWBIT_INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
LOWBIT_INLINE void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// The first `count` lanes; the others are zero. Any count is allowed.
LOWBIT_INLINE Floats load_first(const float* from, int64_t count) {
  if (count >= kLanes) return load<Floats>(from);
  float lanes[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) lanes[lane] = from[lane];
  return load<Floats>(lanes);
}

LOWBIT_INLINE void store_first(float* to, Floats value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// Subtracting zero keeps every value, -0 too, so the compiler leaves only the broadcast.
LOWBIT_INLINE Floats splat(float value) { return value - Floats{}; }
LOWBIT_INLINE Ints splat_int(int32_t value) { return value - Ints{}; }

template <size_t... Lane>
LOWBIT_INLINE Ints lane_numbers(std::index_sequence<Lane...>) {
  return Ints{Lane...};
}
LOWBIT_INLINE Ints lane_numbers() { return lane_numbers(std::make_index_sequence<kLanes>{}); }

template <int Stride, class Vector, size_t... Lane>
LOWBIT_INLINE Vector swap_lanes(Vector value, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(value, value, (Lane ^ Stride)...);
#else
  return __builtin_shuffle(value, Ints{(Lane ^ Stride)...});
#endif
}

// Lane i takes the value of lane i ^ Stride.
template <int Stride, class Vector>
LOWBIT_INLINE Vector swap_lanes(Vector value) {
  return swap_lanes<Stride>(value, std::make_index_sequence<kLanes>{});
}

LOWBIT_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
LOWBIT_INLINE Floats magnitude(Floats value) { return (Floats)((Ints)value & 0x7fffffff); }

constexpr int64_t divide_up(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return divide_up(value, step) * step; }

#define LOWBIT_STEP __attribute__((always_inline))

// Calls body(0) to body(Count - 1). Arrays that only such constants index stay in registers.
template <class Body, int... Index>
LOWBIT_INLINE void unrolled(Body&& body, std::integer_sequence<int, Index...>) {
  (body(std::integral_constant<int, Index>{}), ...);
}
template <int Count, class Body>
LOWBIT_INLINE void unrolled(Body&& body) {
  unrolled(body, std::make_integer_sequence<int, Count>{});
}
