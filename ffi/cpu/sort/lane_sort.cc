// A vector's worth of rows is gathered into a panel, whose vector i holds element i of each row.
// A network sorts the panel, and the rows are scattered back. Contiguous rows get there by
// transposition in registers; rows along a leading axis already lie that way.
#include "cpu/sort/lane_sort.h"

#include "cpu/sort/network.h"
#include "cpu/transpose.h"

namespace numr {
namespace {

// Calls visit(first column) for strips that cover `length` columns. The last steps back to fit.
template <typename Word, typename Visit>
NUMR_INLINE void ForEachStrip(int64_t length, Visit&& visit) {
  const int64_t last = std::max<int64_t>(length - kPieceLanes<Word>, 0);
  for (int64_t column = 0; column < last; column += kPieceLanes<Word>) visit(column);
  visit(last);
}

// Whether the vector of rows from `row` on is adjacent in memory.
template <typename Word>
bool Adjacent(AxisShape shape, int64_t row) {
  return row % shape.inner + kLanes<Word> <= shape.inner;
}

template <typename Word>
void Gather(const Word* words, AxisShape shape, int64_t row, Vec<Word>* panel) {
  const auto [outer, length, inner] = shape;
  const Word* const first = words + shape.RowStart(row);
  if (inner == 1) {
    ForEachStrip<Word>(length, [=](int64_t i) { LoadStrip(first + i, shape.length, panel + i); });
  } else if (Adjacent<Word>(shape, row)) {
    for (int64_t i = 0; i < length; ++i) panel[i] = Load(first + i * inner);
  } else {
    for (int lane = 0; lane < kLanes<Word> && row + lane < shape.rows(); ++lane) {
      const Word* const from = words + shape.RowStart(row + lane);
      for (int64_t i = 0; i < length; ++i) panel[i][lane] = from[i * inner];
    }
  }
}

template <typename Word>
void Scatter(const Vec<Word>* panel, AxisShape shape, int64_t row, Word* words) {
  const auto [outer, length, inner] = shape;
  Word* const first = words + shape.RowStart(row);
  if (inner == 1 && length < kPieceLanes<Word>) {
    // The last row overruns into the next ones, which may not have been read yet.
    const Vec<Word> next = Load(first + kLanes<Word> * length);
    StoreStrip(panel, first, length);
    Store(first + kLanes<Word> * length, next);
  } else if (inner == 1) {
    ForEachStrip<Word>(length, [=](int64_t i) { StoreStrip(panel + i, first + i, shape.length); });
  } else if (Adjacent<Word>(shape, row)) {
    for (int64_t i = 0; i < length; ++i) Store(first + i * inner, panel[i]);
  } else {
    for (int lane = 0; lane < kLanes<Word> && row + lane < shape.rows(); ++lane) {
      Word* const to = words + shape.RowStart(row + lane);
      for (int64_t i = 0; i < length; ++i) to[i * inner] = panel[i][lane];
    }
  }
}

}  // namespace

template <typename Word>
void LaneSorter<Word>::Sort(const Word* in, AxisShape shape, bool add_tags, int64_t keep,
                            Word* out) {
  const int64_t length = shape.length;
  const int64_t size = std::bit_ceil(uint64_t(length));
  const int64_t prefix = std::bit_ceil(std::max<uint64_t>(keep, kNetworkBlock));
  auto* const panel = reinterpret_cast<Vec<Word>*>(
      panel_.Reserve(std::max<int64_t>(size, kPieceLanes<Word>) * kLanes<Word>));
  const Vec<Word> padding = Splat(kGreatestWord<Word>);
  std::fill(panel + length, panel + size, padding);  // networks leave it where it is

  for (int64_t row = 0; row < shape.rows(); row += kLanes<Word>) {
    Gather(in, shape, row, panel);
    if (length < kPieceLanes<Word>) std::fill(panel + length, panel + size, padding);
    if (add_tags) {
      Vec<Word> tag{};
      for (int64_t i = 0; i < length; ++i, tag += 1) panel[i] |= tag;
    }
    prefix < size ? SortPanelPrefix(panel, prefix, length) : SortPanel(panel, size, length);
    Scatter(panel, shape.WithLength(keep), row, out);
  }
}

template class LaneSorter<int32_t>;
template class LaneSorter<int64_t>;

}  // namespace numr
