// Sums weights, or ones, by bin. The row is cut into chunks that each fill a private table, and the
// tables are then added in order. The cuts depend on the shape and the number of workers alone, so
// float sums are the same on every run.
//
// Consecutive additions to one bin would wait for each other. A small table therefore has several
// interleaved copies, which successive elements use in turn.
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

inline constexpr int64_t kBinBlock = 1024;

struct Ones {
  constexpr int operator[](int64_t) const { return 1; }
};

template <typename Sum>
class Tally {
 public:
  // Writes the `bins` sums to `totals` or, if that is null, returns them in scratch memory. It uses
  // no more than `scratch_bytes` if one table fits in that.
  template <typename Weights, typename Total>
  const Total* Run(BinSource source, Weights weights, int64_t length, int64_t bins, Total* totals,
                   int64_t scratch_bytes, Workers workers) {
    const bool interleave = bins * kCopies * sizeof(Sum) <= kInterleavedBytes &&
                            length >= kElementsPerSum * kCopies * bins;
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
        interleave ? Add<kCopies>(block, count, weights, first, table)
                   : Add<1>(block, count, weights, first, table);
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
  static constexpr size_t kInterleavedBytes = 24 << 10;  // within the L1 cache
  static constexpr int64_t kElementsPerSum = 4;          // to pay for clearing and merging it

  template <int kTableCopies, typename Weights>
  static void Add(const uint32_t* bins, int64_t count, Weights weights, int64_t first, Sum* table) {
    constexpr int kBatch = 8;  // all loads go before the stores, as in ScatterToBins
    int64_t i = 0;
    for (; i + kBatch <= count; i += kBatch) {
      size_t slots[kBatch];
      Sum terms[kBatch];
      Unroll<kBatch>([&](auto j) NUMR_INLINE_LAMBDA {
        slots[j] = size_t{bins[i + j]} * kTableCopies + j % kTableCopies;
        terms[j] = weights[first + i + j];
      });
      Unroll<kBatch>([&](auto j) NUMR_INLINE_LAMBDA { table[slots[j]] += terms[j]; });
    }
    for (; i < count; ++i) table[size_t{bins[i]} * kTableCopies] += weights[first + i];
  }

  Scratch<Sum> tables_;
};

}  // namespace numr
