// Sparse, masked and skewed data repeats one key very often. Counting or scattering it makes each
// step wait for the last one's store, so such a key is set apart first, with vectors.
#pragma once

#include <array>
#include <optional>

#include "cpu/parallel.h"
#include "cpu/sort/words.h"

namespace numr {

inline constexpr int kKeySample = 64;

// A key, with a zero tag, that enough of the kKeySample words have.
template <typename Word>
std::optional<Word> CommonKey(const Word* sample, int tag_bits);

// If the row has a common key, writes to `out` the words below it, with it and above it, each in
// input order, and returns how many there are of each.
template <typename Word>
std::optional<std::array<int64_t, 3>> SplitAtCommonKey(const WordRow<Word>& row, Word* out,
                                                       Workers workers);

}  // namespace numr
