#pragma once

#include <algorithm>

#include "cpu/parallel.h"

namespace numr {

// Sets every `stride`th element, `count` in all.
template <typename T>
void ParallelFill(T* out, int64_t count, T value, Workers workers, int64_t stride = 1) {
  constexpr int64_t kBytesPerCycle = 8, kGrain = 4096;
  if (count <= 0) return;
  workers = workers.For(count * stride * sizeof(T) / kBytesPerCycle);
  ParallelRanges(workers, count, kGrain, [=](int64_t begin, int64_t end) {
    if (stride == 1) return std::fill(out + begin, out + end, value);
    for (int64_t i = begin; i < end; ++i) out[i * stride] = value;
  });
}

}  // namespace numr
