#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/memory.h"
#include "cpu/simd.h"

namespace numr {

// Enough for a prefetch to arrive in time.
inline constexpr int64_t kPrefetchLead = 4096;

// Fetches kBytes from `at` on, which need not be valid memory.
template <int kBytes>
NUMR_INLINE void Prefetch(uintptr_t at) {
  Unroll<(kBytes - 1) / kCacheLineBytes + 1>([&](auto line) NUMR_INLINE_LAMBDA {
    __builtin_prefetch(reinterpret_cast<const void*>(at + line * kCacheLineBytes));
  });
}

// For each step of a loop that reads an array in order, kCount elements at a time. One that does
// little else outruns the hardware's own prefetching, and gets half the bandwidth.
template <int kCount, typename T>
NUMR_INLINE void PrefetchAhead(const T* at) {
  Prefetch<kCount * sizeof(T)>(reinterpret_cast<uintptr_t>(at) + kPrefetchLead);
}

// Fetches a range a little at a time, so that memory traffic overlaps a loop that works in the
// cache. The range need not be valid memory.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const std::byte* begin, int64_t bytes, int64_t steps)
      : next_(reinterpret_cast<uintptr_t>(begin)), step_(bytes / steps) {}

  // Each step fetches equally many lines, even if some twice, so that the branch is predictable.
  NUMR_INLINE void Step() {
    constexpr int kBytes = 4 * kCacheLineBytes;
    for (uintptr_t at = 0; at < step_; at += kBytes) Prefetch<kBytes>(next_ + at);
    next_ += step_;
  }

 private:
  uintptr_t next_ = 0, step_ = 0;
};

}  // namespace numr
