// How the codes of a block of 16 rows by 64 inputs lie in lines of 64 bytes. A "quad" is four
// consecutive inputs; bytes 4r..4r+3 of a line belong to row r, so a 32-bit lane is one row's quad.

constexpr int kLineBytes = 4 * kPanelRows;
constexpr int kQuads = kGroupSize / 4;

// Levels within +-32 are "narrow": without VNNI their products can be summed in 16 bits.
constexpr int kNarrowBound = 32;
inline bool is_narrow(const Format& format) { return format.level_bound <= kNarrowBound; }

// Kernels see each level plus this, as an unsigned byte.
constexpr int level_bias(bool narrow) { return narrow ? kNarrowBound : 128; }

// For look_up: the 16 bytes repeated across a vector.
LOWBIT_INLINE Bytes repeat_table(const uint8_t* entries) {
  uint8_t repeated[sizeof(Bytes)];
  for (size_t at = 0; at < sizeof repeated; at += 16) std::memcpy(repeated + at, entries, 16);
  return load<Bytes>(repeated);
}

LOWBIT_INLINE Bytes biased_levels(const Format& format) {
  return repeat_table(reinterpret_cast<const uint8_t*>(format.levels)) +
         static_cast<uint8_t>(level_bias(is_narrow(format)));
}

// Bits cross between neighbouring bytes, so the result needs a mask. A negative count shifts left.
LOWBIT_INLINE Bytes shift_right(Bytes bytes, int count) {
  return (Bytes)(count >= 0 ? (HalfWords)bytes >> count : (HalfWords)bytes << -count);
}

// Codes<Bits> reads one quad of biased levels from a step of kLines lines, which holds
// kQuadsPerStep quads, and writes a whole step of codes.
template <int Bits>
struct Codes;

// The low nibbles hold one quad and the high nibbles the next.
template <>
struct Codes<4> {
  static constexpr int kLines = 1, kQuadsPerStep = 2;
  static LOWBIT_INLINE Bytes from_nibbles(Bytes line, int quad, Bytes table) {
    return look_up(table, shift_right(line, quad % 2 * 4) & 15);
  }
  static LOWBIT_INLINE Bytes unpack(const Bytes* lines, int quad, Bytes table) {
    return from_nibbles(lines[quad / 2], quad, table);
  }
  static LOWBIT_INLINE void pack(const Words* quads, uint8_t* lines) {
    store(lines, quads[0] | quads[1] << 4);
  }
};

// A line holds four quads, the first in its lowest bits.
template <>
struct Codes<2> {
  static constexpr int kLines = 1, kQuadsPerStep = 4;
  static LOWBIT_INLINE Bytes unpack(const Bytes* lines, int quad, Bytes table) {
    return look_up(table, shift_right(lines[0], 2 * quad) & 3);
  }
  static LOWBIT_INLINE void pack(const Words* quads, uint8_t* lines) {
    store(lines, quads[0] | quads[1] << 2 | quads[2] << 4 | quads[3] << 6);
  }
};

// Three lines of nibbles, whose top bits, lowest first, form a fourth. The table repeats its eight
// levels, so that a lookup ignores the top bit.
template <>
struct Codes<3> {
  static constexpr int kLines = 3, kQuadsPerStep = 8;
  static LOWBIT_INLINE Bytes unpack(const Bytes* lines, int quad, Bytes table) {
    if (quad < 6) return Codes<4>::unpack(lines, quad, table);
    Bytes fourth = {};
    LOWBIT_UNROLL
    for (int i = 0; i < 3; ++i) {
      fourth |= shift_right(lines[i] & 0x88, 3 - i);
    }
    return Codes<4>::from_nibbles(fourth, quad, table);
  }
  static LOWBIT_INLINE void pack(const Words* quads, uint8_t* lines) {
    const Words fourth = quads[6] | quads[7] << 4;
    for (int i = 0; i < 3; ++i) {
      store(lines + i * kLineBytes,
            quads[2 * i] | quads[2 * i + 1] << 4 | ((fourth << (3 - i)) & 0x88888888));
    }
  }
};

// Four lines of nibbles, and a line whose bit i is the fifth bit of quad i.
template <>
struct Codes<5> {
  static constexpr int kLines = 5, kQuadsPerStep = 8;
  static LOWBIT_INLINE Bytes unpack(const Bytes* lines, int quad, Bytes table) {
    const Bytes fifth = shift_right(lines[4], quad - 4) & 16;
    return Codes<4>::unpack(lines, quad, table) + fifth;
  }
  static LOWBIT_INLINE void pack(const Words* quads, uint8_t* lines) {
    Words fifth = {};
    for (int i = 0; i < 8; ++i) fifth |= (quads[i] >> 4 & 0x01010101) << i;
    store(lines + 4 * kLineBytes, fifth);
    for (int i = 0; i < 4; ++i) {
      store(lines + i * kLineBytes, (quads[2 * i] & 0x0f0f0f0f) | (quads[2 * i + 1] & 0x0f0f0f0f)
                                                                      << 4);
    }
  }
};

// Three lines hold three quads in their low six bits; their top bits, lowest first, form a fourth.
template <>
struct Codes<6> {
  static constexpr int kLines = 3, kQuadsPerStep = 4;
  static LOWBIT_INLINE Bytes unpack(const Bytes* lines, int quad, Bytes) {
    if (quad < 3) return lines[quad] & 63;
    Bytes fourth = {};
    LOWBIT_UNROLL
    for (int i = 0; i < 3; ++i) {
      fourth |= shift_right(lines[i] & 0xc0, 6 - 2 * i);
    }
    return fourth;
  }
  static LOWBIT_INLINE void pack(const Words* quads, uint8_t* lines) {
    for (int i = 0; i < 3; ++i) {
      store(lines + i * kLineBytes, quads[i] | ((quads[3] << (6 - 2 * i)) & 0xc0c0c0c0));
    }
  }
};

template <>
struct Codes<8> {
  static constexpr int kLines = 1, kQuadsPerStep = 1;
  static LOWBIT_INLINE Bytes unpack(const Bytes* lines, int, Bytes) { return lines[0]; }
  static LOWBIT_INLINE void pack(const Words* quads, uint8_t* lines) { store(lines, quads[0]); }
};
