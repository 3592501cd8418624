// Sums weights, or ones, by bin. The row is cut into chunks that each fill a private table, and the
// tables are then added in order. The cuts depend on the shape and the number of workers alone, so
// float sums are the same on every run.
//
// Consecutive additions to one bin would wait for each other. For data that starts out skewed, a
// table therefore has several interleaved copies, which successive elements use in turn.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/shapes.h"
#include "cpu/function_ref.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace numr {

// Writes the bins of elements [begin, begin + count). One past the last bin drops an element.
using BinSource = FunctionRef<void(int64_t begin, int64_t count, uint32_t* bins)>;

inline constexpr int64_t kBinBlock = 512;

struct Ones {
  constexpr int operator[](int64_t) const { return 1; }
};

// Adds term_of(i) to a copy of bin bin_of(i), for i in [0, count).
template <int kCopies, typename BinOf, typename TermOf, typename Sum>
NUMR_INLINE void AddToBins(int64_t count, BinOf bin_of, TermOf term_of, Sum* table) {
  constexpr int kBatch = 8;  // all loads go before the stores, as in ScatterToBins
  int64_t i = 0;
  for (; i + kBatch <= count; i += kBatch) {
    size_t slots[kBatch];
    Sum terms[kBatch];
    Unroll<kBatch>([&](auto j) NUMR_INLINE_LAMBDA {
      slots[j] = size_t(bin_of(i + j)) * kCopies + j % kCopies;
      terms[j] = term_of(i + j);
    });
    Unroll<kBatch>([&](auto j) NUMR_INLINE_LAMBDA { table[slots[j]] += terms[j]; });
  }
  for (; i < count; ++i) table[size_t(bin_of(i)) * kCopies] += term_of(i);
}

template <typename Sum>
class Tally {
 public:
  // Writes the `bins` sums to `totals` or, if that is null, returns them in scratch memory. It uses
  // no more than `scratch_bytes` if one table fits in that.
  template <typename Weights, typename Total>
  const Total* Run(BinSource source, Weights weights, int64_t length, int64_t bins, Total* totals,
                   int64_t scratch_bytes, Workers workers) {
    const bool interleave = bins * kCopies * sizeof(Sum) <= kInterleavedBytes &&
                            length >= kElementsPerSum * kCopies * bins + kBinBlock &&
                            StartsSkewed(source);
    const int64_t copies = interleave ? kCopies : 1;
    const int64_t stride = RoundUp((bins + 1) * copies, kCacheLineBytes / sizeof(Sum));
    // Spare tasks even out the load, but only while their tables cost next to nothing.
    const int64_t wanted =
        std::max<int64_t>(workers.count(), length / (16 * kElementsPerSum * stride));
    const Chunks chunks{
        length, workers.Tasks(std::min<int64_t>(wanted, scratch_bytes / (stride * sizeof(Sum))))};
    Sum* const tables = tables_.Reserve(chunks.count * stride);

    ParallelFor(workers, chunks.count, [&](int64_t chunk, int) {
      Sum* const table = tables + chunk * stride;
      std::fill_n(table, stride, 0);
      const int64_t end = chunks.Begin(chunk + 1);
      for (int64_t first = chunks.Begin(chunk); first < end; first += kBinBlock) {
        alignas(kCacheLineBytes) uint32_t block[kBinBlock];
        const int64_t count = std::min(kBinBlock, end - first);
        source(first, count, block);
        const auto bin_of = [&](int64_t i) { return block[i]; };
        const auto term_of = [=](int64_t i) { return weights[first + i]; };
        interleave ? AddToBins<kCopies>(count, bin_of, term_of, table)
                   : AddToBins<1>(count, bin_of, term_of, table);
      }
      for (int64_t bin = 0; interleave && bin < bins; ++bin) {
        table[bin] = std::accumulate(table + bin * kCopies, table + (bin + 1) * kCopies, Sum{});
      }
    });

    if constexpr (std::is_same_v<Sum, Total>) totals = totals ? totals : tables;
    ParallelRanges(workers.For(bins * chunks.count), bins, kBinBlock,
                   [&](int64_t begin, int64_t end) {
                     for (; begin < end; begin += kBinBlock) {
                       const int64_t count = std::min(kBinBlock, end - begin);
                       Sum* const sums = tables + begin;
                       for (int64_t chunk = 1; chunk < chunks.count; ++chunk) {
#pragma omp simd
                         for (int64_t i = 0; i < count; ++i) sums[i] += sums[chunk * stride + i];
                       }
                       if (static_cast<void*>(totals) != tables)
                         std::copy_n(sums, count, totals + begin);
                     }
                   });
    return totals;
  }

 private:
  static constexpr int kCopies = 4;
  static constexpr size_t kInterleavedBytes = 512 << 10;  // only the crowded bins need the cache
  static constexpr int64_t kElementsPerSum = 4;           // to pay for clearing and merging it

  static bool StartsSkewed(BinSource source) {
    uint32_t bins[kBinBlock];
    source(0, kBinBlock, bins);
    int repeats = 0;
    for (int i = 1; i < kBinBlock; ++i) repeats += bins[i] == bins[i - 1];
    return repeats > kBinBlock / 32;
  }

  Scratch<Sum> tables_;
};

}  // namespace numr
