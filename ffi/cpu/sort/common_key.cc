#include "cpu/sort/common_key.h"

#include <vector>

#include "cpu/sort/histogram.h"

namespace numr {
namespace {

constexpr int64_t kShortestRow = 512;  // beside which sampling costs little
// A split costs about as much as a key does that one word in so many has.
constexpr int kRarestShare = 6;
constexpr int kCandidates = 16, kStretch = 8;  // of the sample

using Parts = std::array<int64_t, 3>;

// Calls visit(vector, its lanes below the key, those with it, those above it).
template <typename Word, typename Visit>
NUMR_INLINE void Classify(const Word* words, int64_t count, WordRange<Word> key, Visit visit) {
  const auto step = [&](int64_t at, uint64_t lanes) NUMR_INLINE_LAMBDA {
    const Vec<Word> v = Load(words + at);
    const uint64_t below = GreaterBits(Splat(key.low), v) & lanes,
                   above = GreaterBits(v, Splat(key.high)) & lanes;
    visit(v, below, lanes ^ below ^ above, above);
  };
  int64_t at = 0;
  for (; at + kLanes<Word> < count; at += kLanes<Word>) step(at, LowBits(kLanes<Word>));
  step(at, LowBits(count - at));
}

template <typename Word>
WordRange<Word> WordsWith(Word key, int tag_bits) {
  return {key, Word(key | TagMask<Word>(tag_bits))};
}

}  // namespace

template <typename Word>
std::optional<Word> CommonKey(const Word* sample, int tag_bits) {
  Word best = 0;
  int most = 0;
  for (int i = 0; i < kKeySample; i += kKeySample / kCandidates) {
    const Word key = sample[i] & ~TagMask<Word>(tag_bits);
    int count = 0;
    Classify(sample, kKeySample, WordsWith(key, tag_bits),
             [&](auto, uint64_t, uint64_t with, uint64_t) { count += std::popcount(with); });
    if (count > most) best = key, most = count;
  }
  return most * kRarestShare > kKeySample ? std::optional(best) : std::nullopt;
}

template <typename Word>
std::optional<Parts> SplitAtCommonKey(const WordRow<Word>& row, Word* out, Workers workers) {
  if (row.size < kShortestRow) return std::nullopt;
  Word sample[kKeySample];
  for (int i = 0; i < kKeySample; i += kStretch)
    row.source(row.size / kKeySample * i, kStretch, sample + i);
  const std::optional<Word> common = CommonKey(sample, row.tag_bits);
  if (!common) return std::nullopt;
  const WordRange<Word> key = WordsWith(*common, row.tag_bits);

  workers = workers.For(row.size);
  const Chunks chunks{row.size, workers.Tasks(row.size / kWordBlock)};
  std::vector<Parts> starts(chunks.count + 1);
  ParallelFor(workers, chunks.count, [&](int64_t chunk, int) {
    int64_t lesser = 0, greater = 0;
    ForEachWordBlock(row.source, chunks, chunk, [&](int64_t, int64_t count, const Word* words) {
      Classify(words, count, key, [&](auto, uint64_t below, uint64_t, uint64_t above) {
        lesser += std::popcount(below), greater += std::popcount(above);
      });
    });
    starts[chunk + 1] = {lesser, chunks.Size(chunk) - lesser - greater, greater};
  });
  for (int64_t chunk = 0; chunk < chunks.count; ++chunk) {
    for (int part = 0; part < 3; ++part) starts[chunk + 1][part] += starts[chunk][part];
  }
  // Going on after a misleading sample could take quadratic time.
  const Parts sizes = starts.back(), offsets = {0, sizes[0], sizes[0] + sizes[1]};
  if (2 * kRarestShare * sizes[1] < row.size) return std::nullopt;

  ParallelFor(workers, chunks.count, [&](int64_t chunk, int) {
    Parts next = starts[chunk];
    ForEachWordBlock(row.source, chunks, chunk, [&](int64_t, int64_t count, const Word* words) {
      // Compress overwrites what follows, which in `out` is another task's.
      alignas(kCacheLineBytes) Word parts[3][kWordBlock + kLanes<Word>];
      Word* ends[] = {parts[0], parts[1], parts[2]};
      Classify(words, count, key, [&](Vec<Word> v, auto... lanes) NUMR_INLINE_LAMBDA {
        Word** end = ends;
        ((*end = Compress(v, lanes, *end), ++end), ...);
      });
      for (int part = 0; part < 3; ++part) {
        std::copy(parts[part], ends[part], out + offsets[part] + next[part]);
        next[part] += ends[part] - parts[part];
      }
    });
  });
  return sizes;
}

template std::optional<int32_t> CommonKey(const int32_t*, int);
template std::optional<int64_t> CommonKey(const int64_t*, int);
template std::optional<Parts> SplitAtCommonKey(const WordRow<int32_t>&, int32_t*, Workers);
template std::optional<Parts> SplitAtCommonKey(const WordRow<int64_t>&, int64_t*, Workers);

}  // namespace numr
