// A contiguous row is counted by the population of its bit masks. Along a leading axis, each column
// has a counter as wide as an element, so that a vector of elements adds to a vector of counters.
#include <atomic>
#include <mutex>
#include <variant>

#include "common/search_problems.h"
#include "cpu/parallel.h"
#include "cpu/search/compact.h"

namespace numr {
namespace {

constexpr int64_t kBytesPerCycle = 8;
constexpr int64_t kColumnBytes = 4096;  // of counters in work: a page of each row
constexpr int64_t kRowsPerFlush = 255;  // what the narrowest counter holds

template <typename Int, typename Count>
void CountRows(const Int* input, Int bits, int64_t rows, int64_t length, Count* counts,
               Workers workers) {
  const auto test = TestNonzero(input, bits);
  if (length <= kMaskBits && length > 0) {
    // One mask serves as many rows as it covers, and reads ahead into the next ones.
    const int64_t per_mask = kMaskBits / length;
    workers = workers.For(rows * (2 + length * sizeof(Int) / kBytesPerCycle));
    return ParallelRanges(workers, rows, kMaskBits, [&](int64_t row, int64_t end) {
      while (row < end) {
        uint64_t mask = test(row * length, std::min(kMaskBits, (rows - row) * length));
        const int64_t stop = std::min(row + per_mask, end), shift = length % kMaskBits;
        const uint64_t one_row = LowBits(length);
#pragma GCC unroll 4
        for (; row < stop; ++row, mask >>= shift) counts[row] = std::popcount(mask & one_row);
      }
    });
  }
  const auto body = [&](std::monostate, int64_t row, Workers within) {
    const int64_t first = row * length, whole = length / kMaskBits * kMaskBits;
    std::atomic<int64_t> count = 0;
    if (within.count() == 1) {
      count.store(CountWhere(test, first, first + whole), std::memory_order_relaxed);
    } else {
      ParallelRanges(within, whole, kPositionBlock, [&](int64_t begin, int64_t end) {
        count += CountWhere(test, first + begin, first + end);
      });
    }
    // The last mask steps back to fit.
    const int64_t tail = length - whole;
    counts[row] = count + (tail ? std::popcount(test(first + length - kMaskBits, kMaskBits) >>
                                                (kMaskBits - tail))
                                : 0);
  };
  ParallelRows<std::monostate>(workers, rows, length * sizeof(Int) / kBytesPerCycle + 10, body);
}

// Adds to counts[0, columns) the nonzeros of `rows` rows that lie `stride` apart.
template <typename Int, typename Count>
void AddColumns(const Int* input, Int bits, int64_t rows, int64_t stride, int64_t columns,
                Count* counts) {
  constexpr int64_t kWidth = kColumnBytes / sizeof(Int), kRowsPerFold = 16;
  // Narrow rows are taken several at a time, if there are enough to pay for folding the counters.
  const int64_t group =
      columns == stride ? std::max<int64_t>(std::min(kWidth / 4 / columns, rows / kRowsPerFold), 1)
                        : 1;
  Unsigned<Int> counters[kWidth];
  for (int64_t row = 0; row < rows;) {
    std::fill_n(counters, group * columns, 0);
    for (int64_t step = 0; step < kRowsPerFlush && row < rows; ++step, row += group) {
      const Int* const elements = input + row * stride;
      const int64_t width = std::min(group, rows - row) * columns;
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) counters[i] += (elements[i] & bits) != 0;
    }
    for (int64_t g = 0; g < group; ++g) {
      for (int64_t c = 0; c < columns; ++c) counts[c] += counters[g * columns + c];
    }
  }
}

template <typename Int, typename Count>
void CountColumns(const Int* input, Int bits, AxisShape shape, Count* counts, Workers workers) {
  constexpr int64_t kWidth = kColumnBytes / sizeof(Int);
  const int64_t tiles = CeilDiv(shape.inner, kWidth);
  const int64_t cycles =
      shape.length * std::min(shape.inner, kWidth) * sizeof(Int) / kBytesPerCycle + 50;
  ParallelRows<std::monostate>(
      workers, shape.outer * tiles, cycles, [&](auto, int64_t piece, Workers within) {
        const int64_t first = piece % tiles * kWidth,
                      columns = std::min(kWidth, shape.inner - first);
        const Int* const tile = input + piece / tiles * shape.slab() + first;
        Count* const totals = counts + piece / tiles * shape.inner + first;
        std::fill_n(totals, columns, 0);
        if (within.count() == 1)
          return AddColumns(tile, bits, shape.length, shape.inner, columns, totals);
        std::mutex mutex;
        ParallelRanges(within, shape.length, kRowsPerFlush / 4, [&](int64_t begin, int64_t end) {
          std::vector<Count> part(columns);
          AddColumns(tile + begin * shape.inner, bits, end - begin, shape.inner, columns,
                     part.data());
          const std::lock_guard lock(mutex);
          for (int64_t c = 0; c < columns; ++c) totals[c] += part[c];
        });
      });
}

}  // namespace

void CountNonzero(DType dtype, AxisShape shape, Input input, Output counts,
                  const Workers& workers) {
  VisitWidth(dtype.bytes, [&]<typename Bits>() {
    using Int = Signed<Bits>;
    const Int bits = dtype.nonzero_bits();
    VisitIndex(counts.bytes, [&]<typename Count>() {
      shape.inner == 1
          ? CountRows(input.as<Int>(), bits, shape.outer, shape.length, counts.as<Count>(), workers)
          : CountColumns(input.as<Int>(), bits, shape, counts.as<Count>(), workers);
    });
  });
}

}  // namespace numr
