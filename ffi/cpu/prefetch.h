#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/memory.h"

namespace numr {

// Fetches a range a little at a time, so that memory traffic overlaps a loop that works in the
// cache. The range need not be valid memory.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const std::byte* begin, int64_t bytes, int64_t steps)
      : next_(reinterpret_cast<uintptr_t>(begin)), end_(next_), step_(bytes / steps) {}

  void Step() {
    for (end_ += step_; next_ < end_; next_ += kCacheLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_));
    }
  }

 private:
  uintptr_t next_ = 0, end_ = 0, step_ = 0;
};

}  // namespace numr
