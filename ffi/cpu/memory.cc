#include "cpu/memory.h"

#include <sys/mman.h>

#include <new>

#include "common/shapes.h"

namespace numr {

void AdviseHugePages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;  // it might not hold even one
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = RoundUp(address, kHugePage);
  madvise(reinterpret_cast<void*>(begin), (address + bytes - begin) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

void RawScratch::Grow(int64_t bytes) {
  block_.reset();
  capacity_ = -1;
  // Plain malloc has per-thread caches, which aligned_alloc bypasses.
  block_.reset(std::malloc(bytes + kCacheLineBytes));
  if (!block_) throw std::bad_alloc();
  data_ = reinterpret_cast<std::byte*>(
      RoundUp(reinterpret_cast<intptr_t>(block_.get()), kCacheLineBytes));
  capacity_ = bytes;
  AdviseHugePages(data_, bytes);
}

}  // namespace numr
