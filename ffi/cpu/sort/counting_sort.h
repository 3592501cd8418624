#pragma once

#include "cpu/parallel.h"
#include "cpu/sort/histogram.h"
#include "cpu/sort/words.h"

namespace numr {

// Sorts one row of untagged words that have few possible values: 8- and 16-bit keys, and wider
// ones that happen to lie close together.
class CountingSorter {
 public:
  // Whether it beats the other sorters on `size` words whose greatest exceeds the least by `span`.
  static bool Suits(int64_t size, uint64_t span);

  // Comes first; the source must outlive the other two calls.
  void Count(WordSource<int32_t> source, int64_t size, WordRange<int32_t> range, Workers workers);
  void WriteWords(WordSink<int32_t> sink, int64_t keep, Workers workers) const;
  void WriteIndices(WordSource<int32_t> source, Output indices, int64_t keep, Workers workers);

 private:
  Histogram histogram_;
  WordRange<int32_t> range_{};
  RawScratch cursors_;
};

}  // namespace numr
