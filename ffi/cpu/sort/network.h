// Sorting networks on arrays of vectors. Each lane is sorted on its own, so there are no shuffles,
// no branches on the data, and nothing that depends on the vector width.
#pragma once

#include <array>
#include <bit>

#include "cpu/simd.h"

namespace numr {

template <typename V>
NUMR_INLINE void SortPair(V& low, V& high) {
  if constexpr (sizeof(LaneOf<V>) == 4 ? kVectorBytes > 16 : kVectorBytes == 64) {
    const V least = Min(low, high);
    high = Max(low, high);
    low = least;
  } else {  // no min and max instructions: share one comparison
    const V difference = (low ^ high) & (low > high);
    low ^= difference;
    high ^= difference;
  }
}

// Batcher's odd-even network for a power-of-two size, listed depth first so that few values are
// live at a time. With `merge_only`, it takes both halves as sorted.
struct OddEvenNetwork {
  struct Comparator {
    int low, high;
  };
  std::array<Comparator, 191> comparators{};  // enough for 32 inputs
  int count = 0;

  constexpr OddEvenNetwork(int size, bool merge_only) {
    merge_only ? Merge(0, size, 1) : Sort(0, size);
  }

 private:
  constexpr void Sort(int first, int size) {
    if (size < 2) return;
    Sort(first, size / 2);
    Sort(first + size / 2, size / 2);
    Merge(first, size, 1);
  }
  constexpr void Merge(int first, int size, int step) {
    if (size == 2) {
      comparators[count++] = {first, first + step};
      return;
    }
    Merge(first, size / 2, 2 * step);
    Merge(first + step, size / 2, 2 * step);
    for (int i = 1; i + 1 < size; i += 2) {
      comparators[count++] = {first + i * step, first + (i + 1) * step};
    }
  }
};

template <int kSize, bool kMergeOnly>
inline constexpr OddEvenNetwork kOddEvenNetwork(kSize, kMergeOnly);

template <int kSize, bool kMergeOnly = false, typename V>
NUMR_INLINE void SortVectors(V* v) {
  Unroll<kOddEvenNetwork<kSize, kMergeOnly>.count>([&](auto i) NUMR_INLINE_LAMBDA {
    constexpr auto kPair = kOddEvenNetwork<kSize, kMergeOnly>.comparators[i];
    SortPair(v[kPair.low], v[kPair.high]);
  });
}

template <int kSize, typename V>
NUMR_INLINE void MergeHalves(V* v) {
  SortVectors<kSize, true>(v);
}

// Longer panels are sorted in blocks of this many vectors, which then go through bitonic merges.
inline constexpr int kNetworkBlock = 16;

template <int kSize, typename V>
void SortBlock(V* panel) {
  V v[kSize];
  Unroll<kSize>([&](auto i) NUMR_INLINE_LAMBDA { v[i] = panel[i]; });
  SortVectors<kSize>(v);
  Unroll<kSize>([&](auto i) NUMR_INLINE_LAMBDA { panel[i] = v[i]; });
}

// The first kLevels levels of a bitonic merge of `size` vectors, in one trip through memory.
// With kMirror the halves are sorted, and the first level pairs them from the middle outwards.
template <int kLevels, bool kMirror, typename V>
NUMR_INLINE void BitonicPass(V* panel, int64_t size) {
  constexpr int kCount = 1 << kLevels;
  const int64_t step = size / kCount;
  for (int64_t i = 0; i < step; ++i) {
    V* const halves[] = {panel + i, panel + (kMirror ? step - 1 - i : i)};
    V v[kCount];
    Unroll<kCount>([&](auto j) NUMR_INLINE_LAMBDA { v[j] = halves[2 * j / kCount][j * step]; });
    Unroll<kLevels * kCount>([&](auto n) NUMR_INLINE_LAMBDA {
      constexpr int kLevel = n / kCount, kLow = n % kCount;
      constexpr int kHigh = kLow ^ (kMirror && kLevel == 0 ? kCount - 1 : kCount >> (kLevel + 1));
      if constexpr (kLow < kHigh) SortPair(v[kLow], v[kHigh]);
    });
    Unroll<kCount>([&](auto j) NUMR_INLINE_LAMBDA { halves[2 * j / kCount][j * step] = v[j]; });
  }
}

// Sorts a bitonic sequence or, with kMirror, two sorted halves. Vectors from `used` on are padding.
template <bool kMirror, typename V>
void BitonicMerge(V* panel, int64_t size, int64_t used) {
  // Three levels a pass fill half the registers. The split leaves 8 or 16 vectors for the last.
  const bool two_levels = std::countr_zero(uint64_t(size)) % 3 == 2;
  if (!kMirror && size == 16) return BitonicPass<4, false>(panel, 16);
  two_levels ? BitonicPass<2, kMirror>(panel, size) : BitonicPass<3, kMirror>(panel, size);
  const int64_t part = size >> (two_levels ? 2 : 3);
  for (int64_t first = 0; first < size && first < used; first += part) {
    part == 8 ? BitonicPass<3, false>(panel + first, 8)
              : BitonicMerge<false>(panel + first, part, used - first);
  }
}

// Sorts a panel whose size is a power of two. Vectors from `used` on hold the greatest value.
template <typename V>
void SortPanel(V* panel, int64_t size, int64_t used) {
  static_assert(kNetworkBlock == 16);
  switch (size) {
    case 1:
      return;
    case 2:
      return SortBlock<2>(panel);
    case 4:
      return SortBlock<4>(panel);
    case 8:
      return SortBlock<8>(panel);
    case 16:
      return SortBlock<16>(panel);
  }
  SortPanel(panel, size / 2, used);
  if (used <= size / 2) return;
  SortPanel(panel + size / 2, size / 2, used - size / 2);
  BitonicMerge<true>(panel, size, used);
}

// Like SortPanel, but only the first `keep` vectors come out right: a power of two, kNetworkBlock
// or more. The lesser of a sorted run and a reversed one are bitonic, and are the least of both.
template <typename V>
void SortPanelPrefix(V* panel, int64_t keep, int64_t used) {
  SortPanel(panel, keep, used);
  for (int64_t first = keep; first < used; first += keep) {
    V* const run = panel + first;
    SortPanel(run, keep, used - first);
    for (int64_t i = 0; i < keep; ++i) panel[i] = Min(panel[i], run[keep - 1 - i]);
    BitonicMerge<false>(panel, keep, keep);
  }
}

}  // namespace numr
