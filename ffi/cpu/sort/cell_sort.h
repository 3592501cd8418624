#pragma once

#include <vector>

#include "cpu/memory.h"
#include "cpu/sort/lane_sort.h"
#include "cpu/sort/words.h"

namespace numr {

// Beyond this, a run and its tables outgrow the L2 cache. Cell numbers fit 16 bits.
inline constexpr int64_t kCellSortLimit = 65535;

// Sorts one run of up to kCellSortLimit words, on one thread.
template <typename Word>
class CellSorter {
 public:
  // Returns the sorted words: `words` itself, or scratch that lasts until the next call.
  // Words with equal keys must arrive in the order of their tags.
  Word* Sort(Word* words, int64_t count, WordRange<Word> range, int tag_bits);

 private:
  struct Run {
    int32_t begin;
    int32_t count;
  };

  Word* Distribute(const Word* words, Run run, WordRange<Word> range, int tag_bits,
                   Scratch<Word>& destination);
  void SortShortRuns(Word* words);

  Scratch<uint16_t> cell_of_;
  Scratch<uint32_t> cell_ends_;
  Scratch<Word> sorted_;
  Scratch<Word> staging_;
  std::vector<Run> short_runs_;  // unsorted cells for the lane sorter
  std::vector<Run> long_runs_;   // unsorted cells to distribute again
  LaneSorter<Word> lanes_;
};

}  // namespace numr
