// The steps of a bitonic network, on words (words.cuh) in a thread's registers.
#pragma once

#include "cuda/sort/words.cuh"

namespace numr {

template <typename Word>
NUMR_DEVICE Word FromPartner(Word word, int mask) {
  if constexpr (std::is_same_v<Word, LongWord>) {
    return {FromPartner(word.position, mask), FromPartner(word.low, mask),
            FromPartner(word.high, mask)};
  } else {
    return __shfl_xor_sync(kAllLanes, word, mask);
  }
}

template <typename Word>
NUMR_DEVICE Word Choose(Word mine, Word other, bool least) {
  if constexpr (sizeof(Word) == 4) {
    return least ? min(mine, other) : max(mine, other);  // one instruction
  } else {
    return (other < mine) == least ? other : mine;
  }
}

// Orders each item j with item j ^ mask.
template <typename Word, int kItems>
NUMR_DEVICE void CompareInThread(Word (&words)[kItems], int mask) {
#pragma unroll
  for (int j = 0; j < kItems; ++j) {
    if (j > (j ^ mask)) continue;
    const Word a = words[j], b = words[j ^ mask];
    words[j] = Choose(a, b, true), words[j ^ mask] = Choose(b, a, false);
    if constexpr (sizeof(Word) > 4) words[j ^ mask] = b < a ? a : b;  // shares the comparison
  }
}

// Sorts words that rise and then fall, or the reverse.
template <typename Word, int kItems>
NUMR_DEVICE void MergeInThread(Word (&words)[kItems]) {
#pragma unroll
  for (int mask = kItems / 2; mask > 0; mask /= 2) CompareInThread(words, mask);
}

// Sorts each run of 2^levels words. Every merge starts by comparing mirror images, so that all runs
// ascend.
template <typename Word, int kItems, int kLevels = CeilLog2(kItems)>
NUMR_DEVICE void SortInThread(Word (&words)[kItems], int levels = kLevels) {
#pragma unroll
  for (int level = 1; level <= kLevels; ++level) {
    if (level > levels) return;
    CompareInThread(words, (1 << level) - 1);
#pragma unroll
    for (int bit = level - 2; bit >= 0; --bit) CompareInThread(words, 1 << bit);
  }
}

}  // namespace numr
