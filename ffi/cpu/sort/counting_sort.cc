// With a cell per key, the histogram alone determines the sorted words, which are written as runs.
// Indices take a second pass, which sends each position to the next free place of its key.
#include "cpu/sort/counting_sort.h"

#include "cpu/scatter.h"

namespace numr {

bool CountingSorter::Suits(int64_t size, uint64_t span) {
  // The counters must stay in the L2 cache, and not much outnumber the words.
  constexpr uint64_t kMostCells = 1 << 16;
  return span < kMostCells && span < uint64_t(size);
}

void CountingSorter::Count(WordSource<int32_t> source, int64_t size, WordRange<int32_t> range,
                           Workers workers) {
  range_ = range;
  histogram_.Count(source, size, CellMap<int32_t>(range, range.span() + 2, 0), workers);
}

void CountingSorter::WriteWords(WordSink<int32_t> sink, int64_t keep, Workers workers) const {
  constexpr int kStep = 2 * kLanes<int32_t>;  // most runs end in one step: a predictable branch
  const int64_t* const starts = histogram_.starts();
  ParallelRanges(workers, keep, 8 * kWordBlock, [&](int64_t begin, int64_t end) {
    alignas(kCacheLineBytes) int32_t block[kWordBlock + kStep];
    int64_t cell = std::upper_bound(starts, starts + histogram_.cells(), begin) - starts - 1;
    for (int64_t first = begin; first < end; first += kWordBlock) {
      const int64_t count = std::min(kWordBlock, end - first);
      for (int64_t filled = 0;; ++cell) {
        const Vec<int32_t> word = Splat<int32_t>(range_.low + cell);
        const int64_t run_end = std::min(starts[cell + 1] - first, count);
        do {
          Store(block + filled, word);
          Store(block + filled + kLanes<int32_t>, word);
        } while ((filled += kStep) < run_end);
        if ((filled = run_end) == count) break;
      }
      sink(first, count, block);
    }
  });
}

void CountingSorter::WriteIndices(WordSource<int32_t> source, Output indices, int64_t keep,
                                  Workers workers) {
  const Chunks chunks = histogram_.chunks();
  const int64_t cells = histogram_.cells(), stride = RoundUp(cells, kCacheLineBytes);
  VisitIndex(indices.bytes, [&]<typename SignedIndex>() {
    using Index = Unsigned<SignedIndex>;
    Index* const out = indices.as<Index>();
    Index* const all_cursors = cursors_.Reserve(chunks.count * stride, sizeof(Index)).as<Index>();
    std::copy_n(histogram_.starts(), cells, all_cursors);
    for (int64_t chunk = 1; chunk < chunks.count; ++chunk) {
      const Index* const before = all_cursors + (chunk - 1) * stride;
      std::transform(before, before + cells, histogram_.counts(chunk - 1),
                     all_cursors + chunk * stride, std::plus<>());
    }
    ParallelFor(workers, chunks.count, [&](int64_t chunk, int) {
      Index* const cursors = all_cursors + chunk * stride;
      const int64_t low = range_.low;
      ForEachWordBlock(source, chunks, chunk, [=](int64_t first, int64_t count, int32_t* words) {
        ScatterToBins(
            count, cursors, [=](int64_t i) { return words[i] - low; },
            [=](int64_t i, size_t rank) {
              if (rank < size_t(keep)) out[rank] = first + i;
            });
      });
    });
  });
}

}  // namespace numr
