#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/memory.h"
#include "cpu/simd.h"

namespace numr {

// Fetches a range a little at a time, so that memory traffic overlaps a loop that works in the
// cache. The range need not be valid memory.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const std::byte* begin, int64_t bytes, int64_t steps)
      : next_(reinterpret_cast<uintptr_t>(begin)), step_(bytes / steps) {}

  // Each step fetches equally many lines, even if some twice, so that the branch is predictable.
  NUMR_INLINE void Step() {
    constexpr int kLines = 4;
    for (uintptr_t at = 0; at < step_; at += kLines * kCacheLineBytes) {
      Unroll<kLines>([&](auto line) NUMR_INLINE_LAMBDA {
        __builtin_prefetch(reinterpret_cast<const void*>(next_ + at + line * kCacheLineBytes));
      });
    }
    next_ += step_;
  }

 private:
  uintptr_t next_ = 0, step_ = 0;
};

}  // namespace numr
