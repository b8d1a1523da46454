#include "scratch.h"

#include <memory>
#include <new>
#include <vector>

namespace {

constexpr std::align_val_t kAlignment{64};

struct Release {
  void operator()(void* data) const { ::operator delete(data, kAlignment); }
};

struct Block {
  std::unique_ptr<void, Release> data;
  int64_t bytes = 0;
};

}  // namespace

void* Scratch::take_bytes(int64_t bytes) {
  thread_local std::vector<Block> blocks;
  if (taken_ == static_cast<int>(blocks.size())) blocks.emplace_back();
  Block& block = blocks[taken_++];
  if (block.bytes < bytes) {
    block = Block{};
    block.data.reset(::operator new(bytes, kAlignment));
    block.bytes = bytes;
  }
  return block.data.get();
}
