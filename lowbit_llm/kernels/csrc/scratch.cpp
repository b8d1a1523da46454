#include "scratch.h"

#include <memory>
#include <new>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace {

struct Release {
  std::align_val_t alignment;
  void operator()(void* data) const { ::operator delete(data, alignment); }
};

struct Block {
  std::unique_ptr<void, Release> data;
  int64_t bytes = 0;
};

Block aligned_block(int64_t bytes, int64_t alignment) {
  const std::align_val_t aligned{static_cast<size_t>(alignment)};
  return {{::operator new(bytes, aligned), Release{aligned}}, bytes};
}

Block new_block(int64_t bytes) {
#if defined(__linux__)
  // With small pages, each token of a tile has its own, and a prompt takes 3% longer.
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes >= kHugePage / 4) {
    Block block = aligned_block((bytes + kHugePage - 1) / kHugePage * kHugePage, kHugePage);
    madvise(block.data.get(), block.bytes, MADV_HUGEPAGE);
    return block;
  }
#endif
  return aligned_block(bytes, 64);
}

}  // namespace

void* Scratch::take_bytes(int64_t bytes) {
  thread_local std::vector<Block> blocks;
  if (taken_ == static_cast<int>(blocks.size())) blocks.emplace_back();
  Block& block = blocks[taken_++];
  if (block.bytes < bytes) {
    block = Block{};
    block = new_block(bytes);
  }
  return block.data.get();
}
