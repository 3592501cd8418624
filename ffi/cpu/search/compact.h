// Lists the positions where a test holds, in order and across threads: one pass counts them per
// chunk, which tells each chunk where its own go, and a second expands bit masks into positions.
//
// A test is called on a position and returns the bits of the 64 from there; it is also told how
// many of those exist, and may set bits past them.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/shapes.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/simd_intrinsics.h"

namespace numr {

inline constexpr int64_t kMaskBits = 64;
// Positions are handed on in blocks of up to this many, which stay in the L1 cache.
inline constexpr int64_t kPositionBlock = 1024;

// Builds a test from `bits_of(pointer)`, which gives the bits of one vector of elements, and may
// read kLookBack elements before it.
template <int kLookBack = 0, typename T, typename BitsOf>
auto TestElements(const T* elements, BitsOf bits_of) {
  return [=](int64_t first, int64_t count) NUMR_INLINE_LAMBDA {
    const T* at = elements + first;
    PrefetchAhead<kMaskBits>(at);
    T padded[kLookBack + kMaskBits];
    if (count < kMaskBits) [[unlikely]] {
      std::fill_n(padded, kLookBack + kMaskBits, T{});
      std::copy(at - kLookBack, at + count, padded);
      at = padded + kLookBack;
    }
    uint64_t bits = 0;
    Unroll<kMaskBits / kLanes<T>>(
        [&](auto i) NUMR_INLINE_LAMBDA { bits |= bits_of(at + i * kLanes<T>) << (i * kLanes<T>); });
    return bits;
  };
}

// The test for elements that have any of `bits` set.
template <typename Int>
auto TestNonzero(const Int* elements, Int bits) {
  return TestElements(elements, [bits](const Int* at) { return NonzeroBits(Load(at) & bits); });
}

template <typename Test>
int64_t CountWhere(const Test& test, int64_t begin, int64_t end) {
  int64_t count = 0;
  for (; begin + kMaskBits <= end; begin += kMaskBits)
    count += std::popcount(test(begin, kMaskBits));
  if (begin < end) count += std::popcount(test(begin, end - begin) & LowBits(end - begin));
  return count;
}

// Calls take(rank, count, base, offsets) for the positions of [begin, end), whose first has rank
// `rank`, as far as rank `limit`. Position rank + i is base + offsets[i]. Returns the next rank.
template <typename Test, typename Take>
int64_t CompactRange(const Test& test, int64_t begin, int64_t end, int64_t rank, int64_t limit,
                     const Take& take) {
  constexpr int64_t kLongestStretch = 1 << 30;  // offsets are int32
  // So many bits are found faster one by one. Doing it regardless keeps the branch predictable.
  constexpr int kFewBits = 4;
  int32_t offsets[kPositionBlock + kPositionSlack];
  while (begin < end && rank < limit) {
    const int64_t base = begin, stop = std::min(end, base + kLongestStretch);
    int32_t* next = offsets;
    for (; begin < stop && next + kMaskBits <= offsets + kPositionBlock; begin += kMaskBits) {
      const int64_t count = std::min(kMaskBits, stop - begin);
      const uint64_t bits = test(begin, count) & LowBits(count);
      if (const int found = std::popcount(bits); found > kFewBits) {
        next = AppendSetBits<kMaskBits>(bits, begin - base, next);
      } else {
        uint64_t rest = bits;
        for (int i = 0; i < kFewBits; ++i, rest &= rest - 1)
          next[i] = begin - base + std::countr_zero(rest);
        next += found;
      }
    }
    take(rank, std::min<int64_t>(next - offsets, limit - rank), base, offsets);
    rank += next - offsets;
  }
  return rank + CountWhere(test, std::min(begin, end), end);
}

// CompactRange over [0, length) from rank 0. Returns how many positions there are in all.
template <typename Test, typename Take>
int64_t Compact(const Test& test, int64_t length, int64_t limit, Workers workers,
                const Take& take) {
  const Chunks chunks{length, workers.Tasks(length / kPositionBlock)};
  if (chunks.count == 1) return CompactRange(test, 0, length, 0, limit, take);
  std::vector<int64_t> ranks(chunks.count + 1);
  ParallelFor(workers, chunks.count, [&](int64_t i, int) {
    ranks[i + 1] = CountWhere(test, chunks.Begin(i), chunks.Begin(i + 1));
  });
  std::partial_sum(ranks.begin(), ranks.end(), ranks.begin());
  // A short limit may leave work to the first chunks alone, or to none.
  ParallelFor(workers, std::lower_bound(ranks.begin(), ranks.end() - 1, limit) - ranks.begin(),
              [&](int64_t i, int) {
                if (ranks[i + 1] == ranks[i]) return;
                CompactRange(test, chunks.Begin(i), chunks.Begin(i + 1), ranks[i], limit, take);
              });
  return ranks.back();
}

}  // namespace numr
