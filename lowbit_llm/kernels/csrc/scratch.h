// Working memory for one call.
#pragma once

#include <cstdint>

// Hands out 64-byte-aligned blocks. The calling thread keeps them for its next call, which saves a
// page fault per 4 KB, so a thread has one Scratch at a time. Throws std::bad_alloc: take every
// block before the team starts.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

 private:
  void* take_bytes(int64_t bytes);
  int taken_ = 0;
};
