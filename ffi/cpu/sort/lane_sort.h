#pragma once

#include "common/shapes.h"
#include "cpu/memory.h"
#include "cpu/sort/words.h"

namespace numr {

// Sorts many short rows at once, one per SIMD lane.
template <typename Word>
class LaneSorter {
 public:
  // The words to allocate for an input or output. Whole vectors of rows are read and written.
  static int64_t Capacity(AxisShape shape) {
    return (shape.inner == 1 ? RoundUp(shape.outer, kLanes<Word>) * shape.length : shape.size()) +
           kLanes<Word>;
  }

  // Writes the least `keep` words of each row, in order. With `add_tags`, each word first gets its
  // position added. `in` and `out` may be the same array if all words are kept.
  void Sort(const Word* in, AxisShape shape, bool add_tags, int64_t keep, Word* out);

 private:
  Scratch<Word> panel_;
};

}  // namespace numr
