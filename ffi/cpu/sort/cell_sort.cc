// A counting sort on the leading bits spreads the words over cells that hold only a few each.
// That leaves every word near its final place, so one sweep of small networks finishes the job:
// it sorts each block, then merges across each boundary between blocks.
//
// Cells that were too crowded for the sweep show up as descents. Short ones are batched through the
// lane sorter. Long ones start over on their own range, which is at least six bits narrower, so
// no input takes more than linear time.
#include "cpu/sort/cell_sort.h"

#include <functional>

#include "cpu/scatter.h"
#include "cpu/sort/network.h"
#include "cpu/transpose.h"

namespace numr {
namespace {

// The sweep sorts any cell of up to half a block.
template <typename Word>
constexpr int kSweepBlock = sizeof(Word) == 4 ? 32 : 16;
template <typename Word>
constexpr int64_t kSweepTile = kSweepBlock<Word> * kLanes<Word>;

// On average at least; where the words are densest, a cell gets several times as many.
template <typename Word>
constexpr int64_t kWordsPerCell = kSweepBlock<Word> / 16;

// Up to this length a network beats another distribution.
constexpr int64_t kShortRun = 128;

// Replaces counts by the sum of those before them. `cells` is a whole number of vectors.
void ExclusiveSums(uint32_t* counts, int64_t cells) {
  using V = Vec<uint32_t>;
  V total{};
  for (int64_t i = 0; i < cells; i += kLanes<uint32_t>) {
    const V own = Load(counts + i), sums = Scan(own, std::plus<>());
    Store(counts + i, total + sums - own);
    total += SplatLast(sums);
  }
}

// Lane j works on block j of a tile. The merge takes the upper half of block j - 1 from the next
// lane down, so the output lags by half a block: `words` needs that much room in front, and a tile
// and a half block behind.
template <typename Word>
void Sweep(Word* words, int64_t count) {
  using V = Vec<Word>;
  constexpr int kBlock = kSweepBlock<Word>, kHalf = kBlock / 2, kStrip = kPieceLanes<Word>;
  std::fill(words + count, words + RoundUp(count + kHalf, kSweepTile<Word>), kGreatestWord<Word>);
  V carried[kHalf];
  Unroll<kHalf>([&](auto i) { carried[i] = Splat(kLeastWord<Word>); });
  for (Word* tile = words; tile < words + count + kHalf; tile += kSweepTile<Word>) {
    V block[kBlock], straddle[kBlock];
    Unroll<kBlock / kStrip>([&](auto i) NUMR_INLINE_LAMBDA {
      LoadStrip(tile + i * kStrip, kBlock, block + i * kStrip);
    });
    SortVectors<kBlock>(block);
    Unroll<kHalf>([&](auto i) NUMR_INLINE_LAMBDA {
      straddle[i] = ShiftIn<1>(carried[i], block[kHalf + i]);
      straddle[kHalf + i] = block[i];
      carried[i] = block[kHalf + i];
    });
    MergeHalves<kBlock>(straddle);
    Unroll<kBlock / kStrip>([&](auto i) NUMR_INLINE_LAMBDA {
      StoreStrip(straddle + i * kStrip, tile - kHalf + i * kStrip, kBlock);
    });
  }
}

}  // namespace

// Distributes and sweeps `run` into `destination`, and notes the cells that remain unsorted.
template <typename Word>
Word* CellSorter<Word>::Distribute(const Word* words, Run run, WordRange<Word> range, int tag_bits,
                                   Scratch<Word>& destination) {
  const int64_t count = run.count;
  const CellMap<Word> map(range, count / kWordsPerCell<Word>, tag_bits);
  const int64_t cells = RoundUp(map.cells(), kLanes<uint32_t>);
  uint16_t* const cell_of = cell_of_.Reserve(count);
  uint32_t* const ends = cell_ends_.Reserve(cells);
  Word* const out = destination.Reserve(count + 3 * kSweepTile<Word>) + kSweepTile<Word>;
  words += run.begin;

  map.Cells(words, count, cell_of);
  std::fill_n(ends, cells, 0);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) ++ends[cell_of[i]];
  ExclusiveSums(ends, cells);
  ScatterToBins(
      count, ends, [=](int64_t i) { return cell_of[i]; },
      [=](int64_t i, size_t place) { out[place] = words[i]; });
  if (map.shift() == tag_bits) return out;  // a cell per key

  Sweep(out, count);
  for (int64_t i = 0; (i = FindDescent(out, i, count)) < count;) {
    const size_t cell = map(out[i]);
    const int32_t begin = cell == 0 ? 0 : ends[cell - 1];
    const Run unsorted{run.begin + begin, int32_t(ends[cell]) - begin};
    (unsorted.count <= kShortRun ? short_runs_ : long_runs_).push_back(unsorted);
    i = ends[cell];
  }
  return out;
}

// Runs of similar length share the lanes of one network.
template <typename Word>
void CellSorter<Word>::SortShortRuns(Word* words) {
  for (auto begin = short_runs_.begin(); begin != short_runs_.end();) {
    const auto size_class = [](Run run) { return CeilDiv(run.count, kNetworkBlock); };
    const int64_t blocks = size_class(*begin), length = blocks * kNetworkBlock;
    const auto end = std::partition(begin, short_runs_.end(),
                                    [&](Run run) { return size_class(run) == blocks; });
    Word* const rows = staging_.Reserve(lanes_.Capacity({kLanes<Word>, length, 1}));
    for (int64_t batch; (batch = std::min<int64_t>(end - begin, kLanes<Word>)); begin += batch) {
      std::fill_n(rows, batch * length, kGreatestWord<Word>);
      for (int64_t i = 0; i < batch; ++i) {
        std::copy_n(words + begin[i].begin, begin[i].count, rows + i * length);
      }
      lanes_.Sort(rows, {batch, length, 1}, false, length, rows);
      for (int64_t i = 0; i < batch; ++i) {
        std::copy_n(rows + i * length, begin[i].count, words + begin[i].begin);
      }
    }
  }
  short_runs_.clear();
}

template <typename Word>
Word* CellSorter<Word>::Sort(Word* words, int64_t count, WordRange<Word> range, int tag_bits) {
  if (IsSorted(words, count)) return words;
  const Run whole{0, int32_t(count)};
  if (count <= kShortRun) {
    short_runs_.push_back(whole);
  } else {
    words = Distribute(words, whole, range, tag_bits, sorted_);
  }
  while (!long_runs_.empty()) {
    const Run run = long_runs_.back();
    long_runs_.pop_back();
    // The sweep sorted whole words, so it has left each key's tags in order.
    const auto bounds = WordRange<Word>::Of(words + run.begin, run.count, tag_bits);
    std::copy_n(Distribute(words, run, bounds, tag_bits, staging_), run.count, words + run.begin);
  }
  SortShortRuns(words);
  return words;
}

template class CellSorter<int32_t>;
template class CellSorter<int64_t>;

}  // namespace numr
