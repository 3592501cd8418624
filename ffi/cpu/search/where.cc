// The output is walked in runs, over each of which an operand is contiguous or constant. One loop
// serves both: it takes short steps, and a constant operand is a single step's worth of copies that
// never advances.
//
// Where the innermost axis is short, a run covers several axes. An operand that is
// neither contiguous nor constant over them is expanded in the L1 cache by a list of permutations,
// which is the same for every run.
#include <algorithm>
#include <numeric>

#include "common/search_problems.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/simd_intrinsics.h"

namespace numr {
namespace {

constexpr int kStep = 4;               // vectors
constexpr int64_t kShortestRun = 64;   // elements: fewer do not repay a run's set-up
constexpr int64_t kExpandedRun = 512;  // elements: with their permutations, they fit the L1 cache
constexpr int64_t kLongestRun = 8192;  // elements: longer axes are cut, for threads to share
// Skipping less of an operand costs more, by upsetting the prefetcher, than reading it does.
constexpr size_t kLeastSkippedBytes = 2048;
// A smaller operand stays in the cache, where prefetching it only slows the loop.
constexpr size_t kLeastPrefetchedBytes = 256 << 10;
constexpr int64_t kBytesPerCycle = 2;  // of output, which the cache must first fetch

// A run takes the axes before `axis` whole, and `chunk` positions of that one, or what is left.
struct Runs {
  Runs(const Broadcast& batch, int64_t shortest) : batch(batch) {
    const Broadcast::Axis inner = batch.axis(0), outer = batch.axis(1);
    // Longer rows too are joined if many repeat alike, since one expansion then serves them all.
    bool repeats = 2 * inner.size <= kExpandedRun && inner.size * outer.size >= kLongestRun;
    for (int i = 0; i < 3; ++i) repeats &= inner.strides[i] != 0 || outer.strides[i] == 0;
    // Only an operand that holds copies for several devices can have a stride above 1.
    const bool plain = inner.size >= shortest && !repeats && std::ranges::max(inner.strides) <= 1;
    while (!plain && unit * batch.axis(axis).size < batch.size() &&
           unit * batch.axis(axis).size <= kExpandedRun) {
      unit *= batch.axis(axis++).size;
    }
    line = unit * batch.axis(axis).size;
    chunk = std::min(line, plain ? kLongestRun : kExpandedRun) / unit;
    // Runs of whole vectors stay aligned.
    const int64_t aligned = shortest / std::gcd(unit, shortest);
    if (chunk * unit < line && chunk > aligned) chunk -= chunk % aligned;
    per_line = CeilDiv(line, chunk * unit);
  }

  int64_t count() const { return batch.size() / line * per_line; }

  // Calls visit(first element, length, the operands' first items) for runs [begin, end).
  template <typename Visit>
  NUMR_INLINE void ForEach(int64_t begin, int64_t end, Visit visit) const {
    // Whole lines follow one another along the next axis.
    const bool whole = per_line == 1;
    const Broadcast::Axis along = batch.axis(axis + whole);
    const int64_t longest = chunk * unit, advance = whole ? 1 : chunk;
    const int64_t sweep = along.size * (whole ? line : unit);
    int64_t at = begin / per_line * line + begin % per_line * longest;
    while (begin < end) {
      auto items = batch.Items(at);
      for (const int64_t stop = (at / sweep + 1) * sweep; at < stop && begin < end; ++begin) {
        const int64_t length = std::min(longest, stop - at);
        visit(at, length, items);
        at += length;
        Unroll<3>([&](auto i) NUMR_INLINE_LAMBDA { items[i] += advance * along.strides[i]; });
      }
    }
  }

  const Broadcast& batch;
  int axis = 0;
  int64_t unit = 1, line;  // elements in the whole axes, and in those with `axis`
  int64_t chunk, per_line;
};

// How an operand of type T lies over a run.
template <typename T>
class Pattern {
 public:
  Pattern(Input data, const Runs& runs, int operand)
      : data_(data.as<T>()), extent_(runs.batch.Extent(operand)) {
    const auto size = [&](int i) { return i < runs.axis ? runs.batch.axis(i).size : runs.chunk; };
    for (int64_t i = 0, inner = 1; i <= runs.axis && size(i) > 1; inner *= size(i++)) {
      contiguous_ &= runs.batch.axis(i).strides[operand] == inner;
      constant_ &= runs.batch.axis(i).strides[operand] == 0;
    }
    if (contiguous_ || constant_) return;
    int64_t sources[kExpandedRun], length = 1;
    sources[0] = 0;
    for (int i = 0; i <= runs.axis; length *= size(i++)) {
      const int64_t stride = runs.batch.axis(i).strides[operand], end = length * size(i);
      for (int64_t j = length; j < end; ++j) sources[j] = sources[j - length] + stride;
    }
    // Each move fills as much of a vector as one load of the operand can.
    moves_.reserve(length / kLoaded + 1 + kStep);
    for (int64_t first = 0, end; first < length; first = end) {
      int64_t low = sources[first], high = low;
      for (end = first + 1; end < std::min(length, first + kLanes<T>); ++end) {
        if (std::max(high, sources[end]) - std::min(low, sources[end]) >= kLoaded) break;
        low = std::min(low, sources[end]), high = std::max(high, sources[end]);
      }
      Move& move = moves_.emplace_back();
      move.from = low, move.to = first;
      for (int64_t i = 0; i < (end - first) * kUnits; ++i)
        move.order[i] = (sources[first + i / kUnits] - low) * kUnits + i % kUnits;
      furthest_ = std::max(furthest_, low);
    }
    moves_.insert(moves_.end(), kStep, {.to = length});
    std::copy_backward(data_ + std::max<int64_t>(extent_ - kLoaded, 0), data_ + extent_,
                       end_ + kLoaded);
  }

  const T* data() const { return data_; }
  bool contiguous() const { return contiguous_; }
  bool constant() const { return constant_; }
  bool large() const { return extent_ * sizeof(T) >= kLeastPrefetchedBytes; }

  // Writes the run that starts at `item`, and may overwrite the rest of a whole run and a vector.
  void Expand(int64_t item, int64_t length, T* to) const {
    const auto apply = [&](auto address) NUMR_INLINE_LAMBDA {
      for (const Move* move = moves_.data(); move->to < length; move += kStep) {
        // Loads come first, as one that follows a store may wait for that store's address.
        Vec<Unit> moved[kStep];
        int64_t places[kStep];
        Unroll<kStep>([&](auto i) NUMR_INLINE_LAMBDA {
          const auto* const from = reinterpret_cast<const Unit*>(address(item + move[i].from));
          moved[i] =
              Permute(sizeof(Unit) == 1 ? SplatPiece(from) : Load(from), Load(move[i].order));
          places[i] = move[i].to;
        });
        Unroll<kStep>([&](auto i) { Store(reinterpret_cast<Unit*>(to + places[i]), moved[i]); });
      }
    };
    const T* const data = data_;
    const int64_t last = extent_ - kLoaded;  // from which a whole load stays inside
    if (item + furthest_ <= last) return apply([=](int64_t first) { return data + first; });
    apply([&](int64_t first) {
      return first <= last ? data + first : end_ + std::min(first - last, kLoaded);
    });
  }

 private:
  // Smaller units than 32 bits can be permuted only within a piece.
  using Unit = std::conditional_t<sizeof(T) < 4, uint8_t, uint32_t>;
  static constexpr int64_t kUnits = sizeof(T) / sizeof(Unit);
  static constexpr int64_t kLoaded = sizeof(Unit) == 1 ? kPieceLanes<T> : kLanes<T>;

  struct Move {
    Unit order[kLanes<Unit>] = {};
    int64_t from = 0, to = 0;
  };

  const T* const data_;
  const int64_t extent_;
  T end_[2 * kLoaded] = {};  // stands in for the operand's end, so that loads can pass it
  int64_t furthest_ = 0;     // of the loads, from the run's first item
  bool contiguous_ = true, constant_ = true;
  std::vector<Move> moves_;  // the last kStep write past the run
};

// A step of a run, from its element i on, is at data[i & mask].
template <typename T>
struct Stream {
  const T* data;
  int64_t mask;
  bool prefetched = false;

  bool constant() const { return mask == 0; }
  const T* At(int64_t i) const { return data + (i & mask); }
};

template <typename T>
class Reader {
 public:
  Reader(const Pattern<T>& pattern, T* buffer)
      : data_(pattern.data()),
        pattern_(pattern),
        buffer_(buffer),
        contiguous_(pattern.contiguous()),
        constant_(pattern.constant()),
        large_(pattern.large()) {}

  NUMR_INLINE Stream<T> Read(int64_t item, int64_t length) {
    if (contiguous_) return {data_ + item, -1, large_};
    if (constant_) {
      const Vec<T> copies = Splat(data_[item]);
      Unroll<kStep>([&](auto i) { Store(buffer_ + i * kLanes<T>, copies); });
      return {buffer_, 0};
    }
    if (item != expanded_ || length > length_)
      pattern_.Expand(expanded_ = item, length_ = length, buffer_);
    return {buffer_, -1};
  }

 private:
  const T* const data_;
  const Pattern<T>& pattern_;
  T* const buffer_;
  const bool contiguous_, constant_, large_;
  int64_t expanded_ = -1, length_ = 0;  // of the run in the buffer
};

template <typename Condition, typename T>
NUMR_INLINE void Select(Stream<Condition> condition, Condition nonzero_bits, Stream<T> x,
                        Stream<T> y, int64_t count, T* out) {
  if (condition.constant() && count * sizeof(T) >= kLeastSkippedBytes) {
    x = y = *condition.data & nonzero_bits ? x : y;
  }
  using Wider = std::conditional_t<(sizeof(Condition) > sizeof(T)), Condition, T>;
  constexpr int kCount = kLanes<Wider>;
  const auto select = [&](int64_t at, int i) NUMR_INLINE_LAMBDA {
    const auto is_false =
        (Widen<Wider>(Load<Condition, kCount>(condition.At(at) + i)) & nonzero_bits) == 0;
    Store(out + at + i, __builtin_convertvector(is_false, Vec<Signed<T>, kCount>) < 0
                            ? Load<T, kCount>(y.At(at) + i)
                            : Load<T, kCount>(x.At(at) + i));
  };
  if (count < kCount) {
    for (int64_t i = 0; i < count; ++i) out[i] = *(*condition.At(i) & nonzero_bits ? x : y).At(i);
    return;
  }
  // The first vector overlaps the next, so that the others are stored aligned.
  int64_t at = -reinterpret_cast<uintptr_t>(out) / sizeof(T) % kCount;
  if (at > 0) select(0, 0);
  const auto steps = [&](auto... prefetched) NUMR_INLINE_LAMBDA {
    for (; at + kStep * kCount < count; at += kStep * kCount) {
      (PrefetchAhead<kStep * kCount>(prefetched.At(at)), ...);
      Unroll<kStep>([&](auto i) NUMR_INLINE_LAMBDA { select(at, i * kCount); });
    }
  };
  x.prefetched || y.prefetched ? steps(x, y) : steps();
  for (; at + kCount < count; at += kCount) select(at, 0);
  select(count - kCount, 0);  // the last goes back to fit
}

template <typename Condition, typename T>
void WhereAs(Condition nonzero_bits, Input condition, Input x, Input y, T* out,
             const Broadcast& batch, Workers workers) {
  const Runs runs(batch, std::max<int64_t>(kShortestRun, kLanes<T>));
  const Pattern<Condition> condition_pattern(condition, runs, 0);
  const Pattern<T> x_pattern(x, runs, 1), y_pattern(y, runs, 2);
  ParallelRanges(workers, runs.count(), 1, [&](int64_t begin, int64_t end) {
    alignas(kCacheLineBytes) Condition condition_buffer[kExpandedRun + kLanes<Condition>];
    alignas(kCacheLineBytes) T buffers[2][kExpandedRun + kLanes<T>];
    Reader conditions(condition_pattern, condition_buffer);
    Reader xs(x_pattern, buffers[0]), ys(y_pattern, buffers[1]);
    runs.ForEach(begin, end,
                 [&, out, nonzero_bits](int64_t at, int64_t length, auto items) NUMR_INLINE_LAMBDA {
                   Select(conditions.Read(items[0], length), nonzero_bits,
                          xs.Read(items[1], length), ys.Read(items[2], length), length, out + at);
                 });
  });
}

}  // namespace

void Where(DType condition_dtype, Input condition, Input x, Input y, Output out,
           const Broadcast& batch, const Workers& available) {
  if (batch.size() == 0) return;
  const Workers workers = available.For(batch.size() * out.bytes / kBytesPerCycle);
  VisitWidth(condition.bytes, [&]<typename Condition>() {
    VisitWidth(out.bytes, [&]<typename T>() {
      WhereAs<Condition>(condition_dtype.nonzero_bits(), condition, x, y, out.as<T>(), batch,
                         workers);
    });
  });
}

}  // namespace numr
