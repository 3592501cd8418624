// Quickselect with vector compression finds the kth greatest key, and one more pass lists the
// positions that reach it. Each pivot is the member of a small sample that lies just past the
// wanted rank, on the side of the middle, so a round usually discards far more than half.
#include "cpu/sort/select.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "cpu/simd_intrinsics.h"

namespace numr {
namespace {

constexpr int kSample = 16;
// Random pivots need a handful of rounds. An input that takes this many was built to defeat them.
constexpr int kMostRounds = 48;

// The kth greatest of kSample keys: the least one that fewer than k others exceed.
template <typename Key>
Key RankSample(const Key* sample, int64_t k) {
  Vec<Key> least = Splat(std::numeric_limits<Key>::max());
  Unroll<kSample / kLanes<Key>>([&](auto i) {
    const Vec<Key> keys = Load(sample + i * kLanes<Key>);
    Vec<Key> greater{};
    Unroll<kSample>([&](auto j) { greater -= sample[j] > keys; });
    least = Min(least, greater < Key(k) ? keys : least);
  });
  return ReduceMin(least);
}

// Calls visit(first position, vector, bits of the lanes within `count`).
template <typename Key, typename Visit>
NUMR_INLINE void ForEachVector(const Key* keys, int64_t count, Visit&& visit) {
  int64_t i = 0;
  for (; i + kLanes<Key> < count; i += kLanes<Key>) visit(i, Load(keys + i), LowBits(kLanes<Key>));
  visit(i, Load(keys + i), LowBits(count - i));
}

}  // namespace

template <typename Key>
auto Selector<Key>::FindThreshold(const Key* keys, int64_t count, int64_t k) -> Threshold {
  Key* const survivors = survivors_.Reserve(count + kSlack);
  uint32_t random = 1;
  for (int round = 0; round < kMostRounds; ++round) {
    Key sample[kSample];
    int64_t rank = k;
    if (count <= kSample) {
      Unroll<kSample / kLanes<Key>>([&](auto i) {
        const auto present = Iota<Key>() + i * kLanes<Key> < Key(count);
        Store(sample + i * kLanes<Key>,
              present ? Load(keys + i * kLanes<Key>) : Splat(std::numeric_limits<Key>::min()));
      });
    } else {
      for (Key& key : sample) key = keys[(random = random * 747796405 + 1) * uint64_t(count) >> 32];
      rank = std::clamp<int64_t>(k * kSample / count + (2 * k < count ? 2 : -1), 1, kSample);
    }
    const Vec<Key> pivot = Splat(RankSample(sample, rank));

    int64_t greater = 0, less = 0;
    ForEachVector(keys, count, [&](int64_t, Vec<Key> v, uint64_t lanes) NUMR_INLINE_LAMBDA {
      greater += std::popcount(GreaterBits(v, pivot) & lanes);
      less += std::popcount(GreaterBits(pivot, v) & lanes);
    });
    if (greater < k && k <= count - less) return {pivot[0], k - greater};

    // Complementing both sides reverses a comparison. Writes never pass the vector just read.
    const Key flip = greater >= k ? 0 : -1;
    Key* end = survivors;
    ForEachVector(keys, count, [&](int64_t, Vec<Key> v, uint64_t lanes) NUMR_INLINE_LAMBDA {
      end = Compress(v, GreaterBits(v ^ flip, pivot ^ flip) & lanes, end);
    });
    if (flip) k -= count - less;
    keys = survivors;
    count = end - survivors;
  }
  std::sort(survivors, survivors + count, std::greater<>());
  const Key key = survivors[k - 1];
  return {key, survivors + k - std::find(survivors, survivors + k, key)};
}

template <typename Key>
Key Selector<Key>::Select(const Key* keys, int64_t count, int64_t k, int32_t* positions) {
  auto [key, ties] = FindThreshold(keys, count, k);
  const Vec<Key> threshold = Splat(key);
  ForEachVector(keys, count,
                [&, &ties = ties](int64_t i, Vec<Key> v, uint64_t lanes) NUMR_INLINE_LAMBDA {
                  uint64_t chosen = GreaterBits(v, threshold) & lanes;
                  if (ties > 0) {
                    uint64_t equal = ~(chosen | GreaterBits(threshold, v)) & lanes;
                    for (ties -= std::popcount(equal); ties < 0; ++ties)
                      equal ^= std::bit_floor(equal);
                    chosen |= equal;
                  }
                  positions = AppendSetBits<kLanes<Key>>(chosen, i, positions);
                });
  return key;
}

template class Selector<int32_t>;
template class Selector<int64_t>;

}  // namespace numr
