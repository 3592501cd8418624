// The sorting algorithms see only words: int32 or int64 values that order as the elements do.
// A word holds an element's key and, where indices are wanted, its position as a tag in the low
// bits, which makes every sort stable. key_codec.h converts between elements and words.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>

#include "common/dtype.h"
#include "cpu/function_ref.h"
#include "cpu/simd_intrinsics.h"

namespace numr {

template <typename Word>
inline constexpr Word kLeastWord = std::numeric_limits<Word>::min();
template <typename Word>
inline constexpr Word kGreatestWord = std::numeric_limits<Word>::max();

template <typename Word>
constexpr Word TagMask(int tag_bits) {
  return ~Word(~Unsigned<Word>{0} << tag_bits);
}

// Words are produced and consumed in blocks of this many, which stay in the L1 cache.
inline constexpr int64_t kWordBlock = 1024;

// Writes words [begin, begin + count) of a row.
template <typename Word>
using WordSource = FunctionRef<void(int64_t begin, int64_t count, Word* words)>;

// Takes the words of ranks [begin, begin + count), and may overwrite them.
template <typename Word>
using WordSink = FunctionRef<void(int64_t begin, int64_t count, Word* words)>;

// Inclusive bounds, not necessarily tight. The lower one has a zero tag.
template <typename Word>
struct WordRange {
  Word low;
  Word high;

  Unsigned<Word> span() const { return Unsigned<Word>(high) - Unsigned<Word>(low); }

  static WordRange Of(const Word* words, int64_t count, int tag_bits) {
    Vec<Word> low = Splat(words[0]), high = low;
    VisitAtLeastOnce(words, count, [&](Vec<Word> v) { low = Min(low, v), high = Max(high, v); });
    return {Word(ReduceMin(low) >> tag_bits << tag_bits), ReduceMax(high)};
  }
};

template <typename Word>
struct WordRow {
  int64_t size;
  WordRange<Word> range;
  int tag_bits;  // words with equal keys must arrive in the order of their tags
  WordSource<Word> source;
  // Called, perhaps from several threads, on disjoint pieces that never divide a key.
  WordSink<Word> sink;
};

// Cuts a range into cells of equal width, a power of two. Words of one key always share a cell.
template <typename Word>
class CellMap {
 public:
  // Up to `most_cells` >= 2 cells.
  CellMap(WordRange<Word> range, int64_t most_cells, int tag_bits)
      : range_(range),
        shift_(std::max<int>(tag_bits, std::bit_width(uint64_t{range.span()} / most_cells))) {}

  int shift() const { return shift_; }
  int64_t cells() const { return (*this)(range_.high) + 1; }
  size_t operator()(Word word) const { return WordRange<Word>{range_.low, word}.span() >> shift_; }

  // The cell of each word, for up to 65536 cells.
  void Cells(const Word* words, int64_t count, uint16_t* cell_of) const {
    const CellMap map = *this;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) cell_of[i] = map(words[i]);
  }

  // Bounds on the words in cells [begin, end).
  WordRange<Word> Bounds(int64_t begin, int64_t end) const {
    const auto start = [&](Unsigned<Word> cell) { return range_.low + (cell << shift_); };
    return {Word(start(begin)), end == cells() ? range_.high : Word(start(end) - 1)};
  }

 private:
  WordRange<Word> range_;
  int shift_;
};

// The first i >= from with words[i] > words[i + 1], or else `count`.
template <typename Word>
int64_t FindDescent(const Word* words, int64_t from, int64_t count) {
  for (; from + kLanes<Word> < count; from += kLanes<Word>) {
    const uint64_t descents = GreaterBits(Load(words + from), Load(words + from + 1));
    if (descents) return from + std::countr_zero(descents);
  }
  for (; from + 1 < count; ++from) {
    if (words[from] > words[from + 1]) return from;
  }
  return count;
}

template <typename Word>
bool IsSorted(const Word* words, int64_t count) {
  return FindDescent(words, 0, count) == count;
}

}  // namespace numr
