#include "backends/kernels/cpu/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>

#include "backends/kernels/records.h"

namespace loraplex::cpu {

std::shared_ptr<std::byte> AllocatePages(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  size_t room = bytes + kHugePage;
  void* const mapping = mmap(nullptr, room, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  const auto release = [mapping, room](std::byte*) { munmap(mapping, room); };
  void* start = mapping;
  std::align(kHugePage, bytes, start, room);
  // The tail stays on small pages, so that an adapter holds no more than its own bytes.
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(start), release};
}

std::shared_ptr<std::byte> PageArena::Allocate(int64_t bytes) {
  constexpr int64_t kChunkBytes = 256 << 20;
  constexpr int64_t kCacheLine = 64;
  bytes = CeilDiv(bytes, kCacheLine) * kCacheLine;
  if (used_ + bytes > capacity_) {
    capacity_ = std::max(bytes, kChunkBytes);
    chunk_ = AllocatePages(capacity_);
    used_ = 0;
  }
  return {chunk_, chunk_.get() + std::exchange(used_, used_ + bytes)};
}

}  // namespace loraplex::cpu
