#include "cpu/sort/ties.h"

#include <vector>

#include "cpu/sort/bucket_sort.h"

namespace numr {
namespace {

// The first i >= from whose word has the same key as the one `stride` further on, or else `count`.
template <typename Word>
int64_t FindTie(const Word* words, int64_t from, int64_t count, int64_t stride, int tag_bits) {
  const Word key_bits = ~TagMask<Word>(tag_bits);
  for (; from + stride + kLanes<Word> <= count; from += kLanes<Word>) {
    const Vec<Word> difference = (Load(words + from) ^ Load(words + from + stride)) & key_bits;
    const uint64_t ties = NonzeroBits(difference) ^ LowBits(kLanes<Word>);
    if (ties) return from + std::countr_zero(ties);
  }
  for (; from + stride < count; ++from) {
    if (((words[from] ^ words[from + stride]) & key_bits) == 0) return from;
  }
  return count;
}

// Ties are rare in most data, and most of the rest are true duplicates, already in order. A run
// that is not gets the next bits of its keys in place of the ones it shares, and is sorted again.
template <typename Word, typename Bits>
class TieBreaker {
 public:
  TieBreaker(const KeyCodec& codec, int tag_bits, int64_t stride)
      : codec_(codec), tag_bits_(tag_bits), stride_(stride) {}

  void Break(const Bits* row, Word* words, int64_t count, int dropped_bits) {
    for (int64_t begin = 0; (begin = FindTie(words, begin, count, 1, tag_bits_)) < count;) {
      const Word prefix = words[begin] >> tag_bits_;
      const Bits first = Element(row, words[begin]);
      int64_t end = begin + 1;
      bool duplicates = true;
      for (; end < count && words[end] >> tag_bits_ == prefix; ++end) {
        duplicates &= Element(row, words[end]) == first;
      }
      if (!duplicates) SortRun(row, words + begin, end - begin, dropped_bits);
      begin = end;
    }
  }

 private:
  static constexpr int64_t kShortRun = 16;  // std::sort is an insertion sort up to here

  Word Tag(Word word) const { return word & TagMask<Word>(tag_bits_); }
  Bits Element(const Bits* row, Word word) const { return row[Tag(word) * stride_]; }

  void SortRun(const Bits* row, Word* run, int64_t count, int dropped_bits) {
    const int still_dropped = std::max(dropped_bits - (kBitsOf<Word> - tag_bits_), 0);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t rest = codec_.Key(Element(row, run[i])) & LowBits(dropped_bits);
      run[i] = Word(rest >> still_dropped << tag_bits_ ^ kLeastWord<Word>) | Tag(run[i]);
    }
    if (count <= kShortRun) {
      std::sort(run, run + count);
    } else {
      const auto source = [&](int64_t at, int64_t n, Word* out) { std::copy_n(run + at, n, out); };
      const auto sink = [&](int64_t at, int64_t n, Word* in) { std::copy_n(in, n, run + at); };
      const auto range = WordRange<Word>::Of(run, count, tag_bits_);
      sorter_.Sort({count, range, tag_bits_, source, sink}, nullptr, Workers());
    }
    if (still_dropped > codec_.zero_bits()) Break(row, run, count, still_dropped);
  }

  const KeyCodec& codec_;
  const int tag_bits_;
  const int64_t stride_;
  BucketSorter<Word> sorter_;
};

// Writes the elements of a row that are `members` of one tie class over that class's place in the
// sorted row. It stores every element and advances only past members, so it does not branch on
// them.
template <typename Int, typename Test>
void CopyMembers(const Int* row, int64_t length, int64_t stride, Test member, Int* out,
                 int64_t count) {
  constexpr int64_t kBlock = 64;  // in a contiguous row, blocks without a member are skipped
  int64_t written = 0;
  for (int64_t first = 0; written < count; first += kBlock) {
    const int64_t end = std::min(first + kBlock, length);
    if (stride == 1 && end - first == kBlock) {
      Vec<Int> any{};
      for (int64_t i = first; i < end; i += kLanes<Int>) any |= member(Load(row + i));
      if (!NonzeroBits(any)) continue;
    }
    for (int64_t i = first; i < end && written < count; ++i) {
      out[written * stride] = row[i * stride];
      written += member(row[i * stride]);
    }
  }
}

template <typename Int, typename Test>
void RestoreClass(const SortProblem& problem, Int example, Test member, Workers workers) {
  const AxisShape shape = problem.shape;
  const KeyOrder<Int> key_of(problem.dtype, problem.order);
  const Int key = key_of.Merged(example);
  const auto place = [&](const Int* sorted, auto before) {
    int64_t low = 0;
    for (int64_t size = shape.length; size > 1; size -= size / 2) {
      low += before(key_of.Merged(sorted[(low + size / 2 - 1) * shape.inner])) * (size / 2);
    }
    return low + before(key_of.Merged(sorted[low * shape.inner]));
  };
  for (int64_t row = 0; row < shape.rows(); ++row) {
    const Int* const in = problem.input.as<Int>() + shape.RowStart(row);
    Int* const sorted = problem.values.as<Int>() + shape.RowStart(row);
    const int64_t begin = place(sorted, [=](Int other) { return other < key; });
    const int64_t end = place(sorted, [=](Int other) { return other <= key; });
    Int* const out = sorted + begin * shape.inner;
    const Chunks chunks{shape.length, workers.For(end - begin).Tasks(shape.length)};
    if (chunks.count == 1) {
      CopyMembers(in, shape.length, shape.inner, member, out, end - begin);
      continue;
    }
    std::vector<int64_t> starts(chunks.count + 1);  // only a contiguous row is given workers
    ParallelFor(workers, chunks.count, [&](int64_t chunk, int) {
      starts[chunk + 1] =
          std::count_if(in + chunks.Begin(chunk), in + chunks.Begin(chunk + 1), member);
    });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    ParallelFor(workers, chunks.count, [&](int64_t chunk, int) {
      CopyMembers(in + chunks.Begin(chunk), chunks.Size(chunk), 1, member, out + starts[chunk],
                  starts[chunk + 1] - starts[chunk]);
    });
  }
}

}  // namespace

template <typename Word>
void BreakPrefixTies(const SortProblem& problem, const KeyCodec& codec, Packing packing,
                     AxisShape shape, Word* words) {
  const int64_t size = shape.size(), inner = shape.inner;
  int64_t tie = FindTie(words, 0, size, inner, packing.tag_bits);
  if (tie == size) return;
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    TieBreaker<Word, Bits> breaker(codec, packing.tag_bits, inner);
    std::vector<char> done(inner == 1 ? 0 : shape.rows());
    std::vector<Word> copy(inner == 1 ? 0 : shape.length);
    while (tie < size) {
      const int64_t row = tie / shape.slab() * inner + tie % inner;
      const Bits* const elements = problem.input.as<Bits>() + problem.shape.RowStart(row);
      Word* const first = words + shape.RowStart(row);
      if (inner == 1) {
        breaker.Break(elements, first, shape.length, packing.dropped_bits);
        tie = (row + 1) * shape.length - 1;
      } else if (!std::exchange(done[row], true)) {
        for (int64_t i = 0; i < shape.length; ++i) copy[i] = first[i * inner];
        breaker.Break(elements, copy.data(), shape.length, packing.dropped_bits);
        for (int64_t i = 0; i < shape.length; ++i) first[i * inner] = copy[i];
      }
      tie = FindTie(words, tie + 1, size, inner, packing.tag_bits);
    }
  });
}

template void BreakPrefixTies(const SortProblem&, const KeyCodec&, Packing, AxisShape, int32_t*);
template void BreakPrefixTies(const SortProblem&, const KeyCodec&, Packing, AxisShape, int64_t*);

void RestoreTiedBits(const SortProblem& problem, const KeyCodec& codec, Workers workers) {
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    using Int = Signed<Bits>;
    constexpr Int kMagnitude = std::numeric_limits<Int>::max();
    const Int largest = problem.dtype.largest_number;
    const auto is_zero = [](auto bits) { return (bits & kMagnitude) == 0; };
    const auto is_nan = [=](auto bits) { return (bits & kMagnitude) > largest; };
    if (codec.loses_zero_signs()) RestoreClass<Int>(problem, 0, is_zero, workers);
    if (codec.loses_nan_bits()) RestoreClass<Int>(problem, kMagnitude, is_nan, workers);
  });
}

}  // namespace numr
