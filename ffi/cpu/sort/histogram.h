#pragma once

#include <numeric>

#include "common/shapes.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/sort/words.h"

namespace numr {

// Calls visit(first position, count, words) on consecutive blocks of one chunk of a source.
template <typename Word, typename Visit>
NUMR_INLINE void ForEachWordBlock(WordSource<Word> source, Chunks chunks, int64_t chunk,
                                  Visit&& visit) {
  alignas(kCacheLineBytes) Word block[kWordBlock];
  const int64_t end = chunks.Begin(chunk + 1);
  for (int64_t first = chunks.Begin(chunk); first < end; first += kWordBlock) {
    const int64_t count = std::min(kWordBlock, end - first);
    source(first, count, block);
    visit(first, count, block);
  }
}

// How many words of each chunk of a row fall in each cell. Separate counts per chunk let threads
// count without sharing, and later write each cell's words in input order.
class Histogram {
 public:
  template <typename Word>
  void Count(WordSource<Word> source, int64_t size, CellMap<Word> map, Workers workers) {
    cells_ = map.cells();
    stride_ = RoundUp(cells_, kCacheLineBytes);
    chunks_ = {size, std::max(workers.Tasks(size / (kWordsPerCounter * cells_) + 1),
                              CeilDiv(size, kLongestChunk))};
    counts_ = counts_storage_.Reserve(chunks_.count * stride_);
    ParallelFor(workers, chunks_.count, [&](int64_t chunk, int) {
      uint32_t* const counts = counts_ + chunk * stride_;
      std::fill_n(counts, cells_, 0);
      ForEachWordBlock(source, chunks_, chunk, [&](int64_t, int64_t count, const Word* words) {
        const CellMap<Word> cell_of = map;  // a copy that the stores below cannot alias
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; ++i) ++counts[cell_of(words[i])];
      });
    });

    starts_ = starts_storage_.Reserve(cells_ + 1);
    std::fill_n(starts_, cells_ + 1, 0);
    for (int64_t chunk = 0; chunk < chunks_.count; ++chunk) {
      for (int64_t cell = 0; cell < cells_; ++cell) starts_[cell + 1] += counts(chunk)[cell];
    }
    std::partial_sum(starts_, starts_ + cells_ + 1, starts_);
  }

  int64_t cells() const { return cells_; }
  Chunks chunks() const { return chunks_; }
  const uint32_t* counts(int64_t chunk) const { return counts_ + chunk * stride_; }
  // Entry c, for c up to cells(), is the number of words in the cells before c.
  const int64_t* starts() const { return starts_; }

 private:
  // Clearing and merging a chunk's counters must stay small beside filling them.
  static constexpr int64_t kWordsPerCounter = 8;
  static constexpr int64_t kLongestChunk = std::numeric_limits<uint32_t>::max();

  Scratch<uint32_t> counts_storage_;
  Scratch<int64_t> starts_storage_;
  uint32_t* counts_ = nullptr;
  int64_t* starts_ = nullptr;
  int64_t cells_ = 0;
  int64_t stride_ = 0;
  Chunks chunks_{};
};

}  // namespace numr
