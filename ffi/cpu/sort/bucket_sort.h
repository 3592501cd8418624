#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "cpu/sort/cell_sort.h"
#include "cpu/sort/histogram.h"
#include "cpu/sort/words.h"

namespace numr {

// Sorts one row of any length, across threads.
template <typename Word>
class BucketSorter {
 public:
  // `storage`, if not null, is room for the row. The sink may overwrite the part that it is given.
  void Sort(const WordRow<Word>& row, Word* storage, Workers workers) {
    Sort(row, storage, nullptr, workers);
  }

 private:
  struct Bucket {
    int64_t begin;
    int64_t size;
    WordRange<Word> range;
  };

  void Sort(const WordRow<Word>& row, Word* storage, Word* spare, Workers workers);
  void Distribute(const WordRow<Word>& row, Word* storage, Workers workers);
  void SortPart(const WordRow<Word>& row, int64_t first, int64_t size, Word* storage, Word* spare,
                Workers workers);

  Histogram histogram_;
  std::vector<Bucket> buckets_;
  std::vector<CellSorter<Word>> cell_sorters_;  // one per worker
  Scratch<uint16_t> bucket_of_;
  Scratch<int64_t> cursors_;
  Scratch<Word> storage_;
};

}  // namespace numr
