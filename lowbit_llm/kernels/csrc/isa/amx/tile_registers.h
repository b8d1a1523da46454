// The matrix unit's eight registers, each of up to 16 rows of 64 bytes.

constexpr int kUnitRows = 16;

// GCC's tile intrinsics do not tell the compiler which memory they touch. This makes it finish
// earlier writes and repeat later reads.
LOWBIT_INLINE void publish(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

struct TileShape {
  int rows, row_bytes;
};

// Gives the registers their shapes, in order, for as long as it lives.
class TileRegisters {
 public:
  explicit TileRegisters(std::initializer_list<TileShape> shapes) {
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } configuration;
    int tile = 0;
    for (const TileShape shape : shapes) {
      configuration.rows[tile] = shape.rows;
      configuration.row_bytes[tile++] = shape.row_bytes;
    }
    publish(&configuration);
    _tile_loadconfig(&configuration);
  }
  ~TileRegisters() { _tile_release(); }
};
