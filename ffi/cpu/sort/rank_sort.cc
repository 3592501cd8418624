// An element's rank is the number of others that come before it. Counting them takes quadratic
// time, but vectorises perfectly and needs no branches, tags or heap memory.
#include "cpu/sort/rank_sort.h"

#include <algorithm>

#include "cpu/simd.h"

namespace numr {
namespace {

constexpr int64_t kLongestRow = 160;
// About what setting up the other algorithms costs.
constexpr int64_t kMostVectorComparisons = 2000;

template <typename Int>
void RankRows(const SortProblem& problem) {
  using Key = WideKey<Int>;
  constexpr int kCount = kLanes<Key>;
  const auto [outer, length, inner] = problem.shape;
  const KeyOrder<Int> key_of(problem.dtype, problem.order);
  Key keys[kLongestRow + kCount], sources[kLongestRow];
  for (int64_t row = 0; row < outer * inner; ++row) {
    const Int* const in = problem.input.as<Int>() + problem.shape.RowStart(row);
    for (int64_t i = 0; i < length; ++i) keys[i] = key_of(in[i * inner]);
    Store(keys + length, Vec<Key>{});
    for (int64_t first = 0; first < length; first += kCount) {
      const int64_t end = std::min(first + kCount, length);
      const Vec<Key> own = Load(keys + first), position = Iota<Key>() + Key(first);
      Vec<Key> rank = Splat(Key(first));  // a true comparison is -1
      for (int64_t j = 0; j < first; ++j) rank += keys[j] > own;
      for (int64_t j = first; j < end; ++j) {
        rank -= (own > keys[j]) | ((own == keys[j]) & (position > Key(j)));
      }
      for (int64_t j = end; j < length; ++j) rank -= own > keys[j];
      for (int64_t i = first; i < end; ++i) sources[rank[i - first]] = i;
    }
    int64_t at = problem.output_shape().RowStart(row);
    for (int64_t i = 0; i < problem.keep; ++i, at += inner) {
      if (problem.values) problem.values.as<Int>()[at] = in[sources[i] * inner];
      if (problem.indices.bytes == 4) problem.indices.as<int32_t>()[at] = sources[i];
      if (problem.indices.bytes == 8) problem.indices.as<int64_t>()[at] = sources[i];
    }
  }
}

}  // namespace

bool SortIfTiny(const SortProblem& problem) {
  const int64_t length = problem.shape.length;
  const int64_t lanes = problem.dtype.bytes == 8 ? kLanes<int64_t> : kLanes<int32_t>;
  constexpr int64_t kPerElement = 8;  // reading and writing one, in comparisons
  if (length > kLongestRow ||
      problem.shape.size() * (length / lanes + kPerElement) > kMostVectorComparisons) {
    return false;
  }
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() { RankRows<Signed<Bits>>(problem); });
  return true;
}

}  // namespace numr
