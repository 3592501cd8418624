// One pass counts the words in fine cells of their range. Neighbouring cells are grouped into
// buckets of about equal size, whatever the distribution, and a second pass scatters the words to
// their buckets in input order. Each bucket is then sorted in the cache by one thread. Thus a long
// row crosses the memory bus only a few times, and every pass is parallel.
//
// A bucket that is too large for the cell sorter starts over on its own, much narrower, range.
#include "cpu/sort/bucket_sort.h"

#include "cpu/scatter.h"
#include "cpu/sort/common_key.h"

namespace numr {
namespace {

// The cell sorter is fastest on buckets that about fit the L1 cache with their tables.
constexpr int64_t kBucketWords = 4096;
// The scatter keeps one cache line per bucket in flight, and slows down past this many.
constexpr int64_t kMostBuckets = 512;
// Normally distributed floats are about ten times denser than average at their densest.
constexpr int64_t kCellsPerBucket = 16;

constexpr int64_t kCyclesPerWord = 5;

}  // namespace

template <typename Word>
void BucketSorter<Word>::Distribute(const WordRow<Word>& row, Word* storage, Workers workers) {
  const int64_t goal = std::clamp<int64_t>(row.size / kMostBuckets, kBucketWords, kCellSortLimit);
  const int64_t most_cells = std::min(row.size / goal, 4 * kMostBuckets) * kCellsPerBucket;
  const CellMap<Word> map(row.range, most_cells, row.tag_bits);
  histogram_.Count(row.source, row.size, map, workers);

  const int64_t cells = histogram_.cells();
  const int64_t* const starts = histogram_.starts();
  uint16_t* const bucket_of = bucket_of_.Reserve(cells);
  std::vector<int64_t> first_cells;
  buckets_.clear();
  for (int64_t begin = 0, end; begin < cells; begin = end) {
    end = begin + 1;
    if (starts[end] == starts[begin]) continue;
    while (end < cells && starts[end + 1] - starts[begin] <= goal) ++end;
    while (starts[end] == starts[end - 1]) --end;
    std::fill(bucket_of + begin, bucket_of + end, buckets_.size());
    first_cells.push_back(begin);
    buckets_.push_back({starts[begin], starts[end] - starts[begin], map.Bounds(begin, end)});
  }
  first_cells.push_back(cells);

  const Chunks chunks = histogram_.chunks();
  const int64_t stride = RoundUp(buckets_.size(), kCacheLineBytes);
  int64_t* const all_cursors = cursors_.Reserve(chunks.count * stride);
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    int64_t cursor = buckets_[bucket].begin;
    for (int64_t chunk = 0; chunk < chunks.count; ++chunk) {
      all_cursors[chunk * stride + bucket] = cursor;
      if (chunk + 1 == chunks.count) break;
      const uint32_t* const counts = histogram_.counts(chunk);
      cursor += std::accumulate(counts + first_cells[bucket], counts + first_cells[bucket + 1], 0u);
    }
  }

  ParallelFor(workers, chunks.count, [&](int64_t chunk, int) {
    int64_t* const cursors = all_cursors + chunk * stride;
    ForEachWordBlock(row.source, chunks, chunk, [=](int64_t, int64_t count, const Word* words) {
      uint16_t cell_of[kWordBlock];
      map.Cells(words, count, cell_of);
      ScatterToBins(
          count, cursors, [&](int64_t i) { return bucket_of[cell_of[i]]; },
          [=](int64_t i, size_t place) {
            storage[place] = words[i];
            __builtin_prefetch(storage + place + kCacheLineBytes / sizeof(Word), 1);
          });
    });
  });
}

// Nested sorts move the words back and forth between their parts of `storage` and `spare`.
template <typename Word>
void BucketSorter<Word>::SortPart(const WordRow<Word>& row, int64_t first, int64_t size,
                                  Word* storage, Word* spare, Workers workers) {
  Word* const words = storage + first;
  if (size == 0) return;
  if (IsSorted(words, size)) return row.sink(first, size, words);
  const auto source = [&](int64_t begin, int64_t count, Word* out) {
    std::copy_n(words + begin, count, out);
  };
  const auto sink = [&](int64_t begin, int64_t count, Word* sorted) {
    row.sink(first + begin, count, sorted);
  };
  const auto range = WordRange<Word>::Of(words, size, row.tag_bits);
  BucketSorter().Sort({size, range, row.tag_bits, source, sink}, spare ? spare + first : nullptr,
                      words, workers);
}

template <typename Word>
void BucketSorter<Word>::Sort(const WordRow<Word>& row, Word* storage, Word* spare,
                              Workers workers) {
  workers = workers.For(row.size * kCyclesPerWord);
  if (std::ssize(cell_sorters_) < workers.count()) cell_sorters_.resize(workers.count());
  if (!storage) storage = storage_.Reserve(row.size);
  if (const auto sizes = SplitAtCommonKey(row, storage, workers)) {
    const auto [below, with, above] = *sizes;
    row.sink(below, with, storage + below);
    SortPart(row, 0, below, storage, spare, workers);
    return SortPart(row, below + with, above, storage, spare, workers);
  }
  if (row.size <= kCellSortLimit) {
    row.source(0, row.size, storage);
    return row.sink(0, row.size, cell_sorters_[0].Sort(storage, row.size, row.range, row.tag_bits));
  }

  Distribute(row, storage, workers);
  // A bucket that would leave the other workers idle waits until they can all share it.
  const auto needs_all_workers = [&](const Bucket& bucket) {
    return bucket.size > kCellSortLimit && 2 * bucket.size * workers.count() > row.size &&
           !IsSorted(storage + bucket.begin, bucket.size);
  };
  std::vector<char> postponed(buckets_.size());
  // Consecutive buckets go to one worker: they share cache lines, and prefetch each other.
  const Chunks groups{std::ssize(buckets_), 4 * workers.Tasks(buckets_.size())};
  ParallelFor(workers, groups.count, [&](int64_t group, int worker) {
    for (int64_t i = groups.Begin(group); i < groups.Begin(group + 1); ++i) {
      const Bucket& bucket = buckets_[i];
      if (bucket.size <= kCellSortLimit) {
        row.sink(bucket.begin, bucket.size,
                 cell_sorters_[worker].Sort(storage + bucket.begin, bucket.size, bucket.range,
                                            row.tag_bits));
      } else if (!(postponed[i] = needs_all_workers(bucket))) {
        SortPart(row, bucket.begin, bucket.size, storage, spare, Workers());
      }
    }
  });
  for (size_t i = 0; i < buckets_.size(); ++i) {
    if (postponed[i]) SortPart(row, buckets_[i].begin, buckets_[i].size, storage, spare, workers);
  }
}

template class BucketSorter<int32_t>;
template class BucketSorter<int64_t>;

}  // namespace numr
