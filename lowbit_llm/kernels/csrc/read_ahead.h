// For weights in a mapped file that is larger than memory.
#pragma once

#include <algorithm>
#include <cstdint>

#if !defined(_WIN32)
#include <sys/mman.h>
#include <unistd.h>
#endif

// Starts reading whatever of these bytes is not in memory. A page fault would wait for one piece
// after the other, and read a neighbour's bytes too.
inline void read_ahead([[maybe_unused]] const uint8_t* data, [[maybe_unused]] int64_t bytes) {
#if !defined(_WIN32)
  // Linux cuts a request off at the disk's read-ahead size, which is seldom smaller than this.
  constexpr uintptr_t kPiece = 128 << 10;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), end = start + bytes;
  for (uintptr_t at = start - start % sysconf(_SC_PAGESIZE); at < end; at += kPiece)
    madvise(reinterpret_cast<void*>(at), std::min(kPiece, end - at), MADV_WILLNEED);
#endif
}
