// Each row is first reduced to a few candidates, in input order, which Sort then ranks.
//
// The reduction reads the row once, to take the maximum of each block. The k greatest elements lie
// in the k blocks with the greatest maxima, and are no less than the least of those maxima. So only
// these blocks are read again, and in random data little more than k elements pass. Unlike a
// running threshold, this does not slow down on ascending input.
//
// Long rows go a span at a time, which bounds the scratch memory, and are shared among threads.
#include <cmath>
#include <numeric>
#include <vector>

#include "common/sort_problem.h"
#include "cpu/gather.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/sort/select.h"
#include "cpu/transpose.h"

namespace numr {
namespace {

// A span's blocks are read again from the L2 or L3 cache.
constexpr int64_t kSpanBytes = 1 << 20;
// Spans are at least this many times longer than k, so that their fixed costs stay small.
constexpr int64_t kSpanPerCandidate = 64;

// A shuffle that takes the even (or odd) blocks of kSize lanes from two vectors in turn.
template <typename V, int kSize, int kOdd>
constexpr int AlternateBlocks(int lane) {
  return lane + kOdd * kSize + (lane & kSize ? kLanesOf<V> - kSize : 0);
}

// Lane i of the result is the maximum of v[i].
template <int kCount, typename V>
NUMR_INLINE V FoldMaxima(const V* v) {
  if constexpr (kCount == 1) {
    return v[0];
  } else {
    constexpr int kHalf = kCount / 2;
    V folded[kHalf];
    for (int i = 0; i < kHalf; ++i) {
      const V a = v[i], b = v[i + kHalf];
      folded[i] = Max(Shuffle<AlternateBlocks<V, kHalf, 0>>(a, b),
                      Shuffle<AlternateBlocks<V, kHalf, 1>>(a, b));
    }
    return FoldMaxima<kHalf>(folded);
  }
}

// Keeps the best candidates of one row, as its spans arrive in order.
template <typename Int>
class Reducer {
 public:
  using Key = WideKey<Int>;

  // Between k and `capacity` candidates are kept. Keys are greatest for the best elements.
  Reducer(KeyOrder<Int> order, int64_t k, int64_t capacity)
      : order_(order), k_(k), capacity_(capacity) {}

  // Scratch that the reducers of one thread share.
  struct Workspace {
    Selector<Key> selector;
    Scratch<Key> keys;
    Scratch<int32_t> chosen, positions;
  };

  void Add(const Int* span, int64_t length, int64_t first_position, Workspace& space) {
    // Selecting among the maxima costs about as much as rereading the chosen blocks.
    const int64_t block =
        std::max<int64_t>(std::bit_floor(uint64_t(std::sqrt(4.0 * length / k_))), kLanes<Int>);
    const int64_t blocks = length / block;
    const bool blocked = blocks >= 2 * k_;
    int32_t* const positions = space.positions.Reserve((blocked ? (k_ + 1) * block : k_) + kSlack);
    int64_t found;
    if (blocked) {
      found = FilterBlocks(span, length, block, space, positions);
    } else {
      Key* const keys = space.keys.Reserve(length + kSlack);
      const KeyOrder<Int> order = order_;
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) keys[i] = order.Distinct(span[i]);
      found = std::min(k_, length);
      space.selector.Select(keys, length, found, positions);
    }

    const int64_t count = count_ + found;
    if (std::ssize(keys_) < count + kSlack)
      keys_.resize(count + kSlack), positions_.resize(count + kSlack);
    for (int64_t i = 0; i < found; ++i) {
      keys_[count_ + i] = order_.Distinct(span[positions[i]]);
      positions_[count_ + i] = first_position + positions[i];
    }
    count_ = count;
    if (count_ <= capacity_) return;
    int32_t* const chosen = space.chosen.Reserve(k_ + kSlack);
    space.selector.Select(keys_.data(), count_, k_, chosen);
    for (count_ = 0; count_ < k_; ++count_) {
      keys_[count_] = keys_[chosen[count_]];
      positions_[count_] = positions_[chosen[count_]];
    }
  }

  // Writes `capacity` candidates and starts a new row. The padding repeats the worst of them: it
  // comes later than k others that are no worse, so it is never chosen.
  void Finish(Int* values, int32_t* positions, int64_t stride) {
    Key worst = keys_[0];
    for (int64_t i = 0; i < count_; ++i) {
      values[i * stride] = order_.BitsOf(keys_[i]);
      positions[i * stride] = positions_[i];
      worst = std::min(worst, keys_[i]);
    }
    for (int64_t i = count_; i < capacity_; ++i) values[i * stride] = order_.BitsOf(worst);
    count_ = 0;
  }

 private:
  static constexpr int64_t kSlack =
      std::max<int64_t>(Selector<Key>::kSlack, kLanes<Int>) + kPositionSlack;

  // Lane-wise maxima of a block, with narrow lanes folded into the Key lanes that hold them.
  NUMR_INLINE static Vec<Key> LaneMaxima(const Int* block, int64_t size, KeyOrder<Int> order) {
    PrefetchAhead<kLanes<Int>>(block);
    Vec<Int> best = order.Distinct(Load(block));
#pragma GCC unroll 2
    for (int64_t i = kLanes<Int>; i < size; i += kLanes<Int>) {
      PrefetchAhead<kLanes<Int>>(block + i);
      best = Max(best, order.Distinct(Load(block + i)));
    }
    constexpr int kSpare = kBitsOf<Key> - kBitsOf<Int>;
    Vec<Key> wide = Vec<Key>(best) >> kSpare;
    for (int shift = kBitsOf<Int>; shift <= kSpare; shift += kBitsOf<Int>) {
      wide = Max(wide, Vec<Key>(Vec<Unsigned<Key>>(best) << shift) >> kSpare);
    }
    return wide;
  }

  // Lists, in order, the positions of a superset of the span's k greatest elements.
  int64_t FilterBlocks(const Int* span, int64_t length, int64_t block, Workspace& space,
                       int32_t* positions) const {
    const KeyOrder<Int> order = order_;
    const int64_t blocks = length / block;
    Key* const maxima = space.keys.Reserve(blocks + kSlack);
    for (int64_t first = 0; first < blocks; first += kLanes<Key>) {
      Vec<Key> lanes[kLanes<Key>];
      for (int64_t i = 0; i < kLanes<Key>; ++i) {
        lanes[i] = LaneMaxima(span + std::min(first + i, blocks - 1) * block, block, order);
      }
      Store(maxima + first, FoldMaxima<kLanes<Key>>(lanes));
    }

    int32_t* const chosen = space.chosen.Reserve(k_ + kSlack);
    const Vec<Int> threshold = Splat(Int(space.selector.Select(maxima, blocks, k_, chosen)));
    int32_t* end = positions;
    const auto filter = [&](int64_t at, uint64_t lanes) NUMR_INLINE_LAMBDA {
      const uint64_t passes = ~GreaterBits(threshold, order.Distinct(Load(span + at))) & lanes;
      end = AppendSetBits<kLanes<Int>>(passes, at, end);
    };
    constexpr uint64_t kAllLanes = LowBits(kLanes<Int>);
    for (int64_t i = 0; i < k_; ++i) {
      const int64_t first = chosen[i] * block;
      for (int64_t at = first; at < first + block; at += kLanes<Int>) filter(at, kAllLanes);
    }
    // What follows the last whole block is always searched. The last vector steps back to fit.
    for (int64_t at = blocks * block; at < length; at += kLanes<Int>) {
      const int64_t back = std::max<int64_t>(at + kLanes<Int> - length, 0);
      filter(at - back, kAllLanes >> back << back);
    }
    return end - positions;
  }

  KeyOrder<Int> order_;
  int64_t k_, capacity_;
  int64_t count_ = 0;
  std::vector<Key> keys_;
  std::vector<int32_t> positions_;
};

// Fills `candidates`, whose rows each hold `parts` lists of `capacity` values, and `origins`.
template <typename Int>
void Reduce(const SortProblem& problem, int64_t tile_columns, int64_t parts, int64_t capacity,
            Workers workers, Int* candidates, int32_t* origins) {
  const AxisShape shape = problem.shape, reduced = shape.WithLength(parts * capacity);
  const int64_t k = problem.keep, tiles = CeilDiv(shape.inner, tile_columns);
  const int64_t span =
      std::max<int64_t>(kSpanBytes / sizeof(Int) / tile_columns, k * kSpanPerCandidate);
  const KeyOrder<Int> order(problem.dtype, {!problem.order.descending, true});
  const int64_t pieces = shape.outer * tiles * parts;
  ParallelRanges(workers, pieces, 1, [&](int64_t begin, int64_t end) {
    std::vector<Reducer<Int>> reducers(tile_columns, Reducer<Int>(order, k, capacity));
    typename Reducer<Int>::Workspace space;
    RawScratch transposed;
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t part = piece % parts, tile = piece / parts;
      const int64_t first_column = tile % tiles * tile_columns;
      const int64_t row = tile / tiles * shape.inner + first_column;
      const int64_t columns = std::min(tile_columns, shape.inner - first_column);
      const Chunks row_parts{shape.length, parts};
      const Chunks spans{row_parts.Size(part), CeilDiv(row_parts.Size(part), span)};
      for (int64_t s = 0; s < spans.count; ++s) {
        const int64_t first = row_parts.Begin(part) + spans.Begin(s), length = spans.Size(s);
        Input rows = problem.input + shape.RowStart(row) + first * shape.inner;
        if (shape.inner > 1) {
          const Output copy = transposed.Reserve(columns * length, sizeof(Int));
          TransposeMatrix(rows, shape.inner, length, columns, copy, length);
          rows = copy;
        }
        for (int64_t c = 0; c < columns; ++c) {
          reducers[c].Add(rows.as<Int>() + c * length, length, first, space);
        }
      }
      const int64_t offset = reduced.RowStart(row) + part * capacity * shape.inner;
      for (int64_t c = 0; c < columns; ++c) {
        reducers[c].Finish(candidates + offset + c, origins + offset + c, shape.inner);
      }
    }
  });
}

// Sort prunes its networks to k. On many short rows that beats the fixed costs of reducing each.
bool ReductionPays(AxisShape shape, int64_t k) {
  constexpr int64_t kShortestReduced = 64, kLongestPruned = 2048;
  const bool fills_lanes = shape.rows() >= kLanes<int32_t> && kVectorBytes > 16;
  const double transposition = shape.inner > 1 ? 1.3 : 1;  // which only the reduction needs
  // Where the two take equally long, as fitted to timings.
  const int64_t pruned =
      std::min<int64_t>(transposition * kLanes<int32_t> * (16 + 10 * std::sqrt(k)), kLongestPruned);
  // For a greater share of the row, selecting and then sorting costs more than sorting it all.
  constexpr int64_t kLeastLengthPerK = 5;
  return kLeastLengthPerK * k <= shape.length &&
         shape.length >= (fills_lanes ? pruned : kShortestReduced);
}

}  // namespace

void TopK(const SortProblem& problem, const Workers& workers) {
  const AxisShape shape = problem.shape;
  const int64_t k = problem.keep;
  if (problem.output_shape().size() == 0) return;
  if (!ReductionPays(shape, k)) return Sort(problem, workers);

  // Room for the few that pass beyond k saves most rows a second selection.
  const int64_t capacity = std::min(k + k / 4 + 4, shape.length / 2);
  const int64_t tile_columns = std::min(shape.inner, kCacheLineBytes / problem.dtype.bytes);
  const int64_t tiles = shape.outer * CeilDiv(shape.inner, tile_columns);
  const Workers readers =
      workers.For(shape.size() * problem.dtype.bytes / 8 + shape.rows() * k * 32);
  // Rows are split only if there are too few to go round, as each part adds candidates.
  const int64_t parts = std::clamp<int64_t>(
      tiles >= 4 * readers.count() ? 1
                                   : readers.count() / std::gcd<int64_t>(tiles, readers.count()),
      1, std::max<int64_t>(shape.length / (8 * capacity), 1));

  SortProblem ranking = problem;
  ranking.shape.length = parts * capacity;
  RawScratch candidate_storage;
  Scratch<int32_t> origin_storage;
  const Output candidates = candidate_storage.Reserve(ranking.shape.size(), problem.dtype.bytes);
  int32_t* const origins = origin_storage.Reserve(ranking.shape.size());
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    Reduce(problem, tile_columns, parts, capacity, readers, candidates.as<Signed<Bits>>(), origins);
  });
  ranking.input = candidates;
  Sort(ranking, workers);
  if (!problem.indices) return;
  ParallelRanges(workers.For(shape.rows() * k), shape.outer, 1, [&](int64_t begin, int64_t end) {
    const SortProblem part = ranking.Slabs(begin, end - begin);
    GatherAlongRows(origins + begin * part.shape.slab(), part.shape, part.indices.as<int32_t>(), k,
                    std::identity(), part.indices.as<int32_t>());
  });
}

}  // namespace numr
