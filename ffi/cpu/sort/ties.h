// Two repairs for elements that tie as words, but are not the same.
#pragma once

#include "common/sort_problem.h"
#include "cpu/parallel.h"
#include "cpu/sort/key_codec.h"

namespace numr {

// For sorted words whose packing dropped key bits: orders those that tie by their whole keys.
// `words` holds `shape.length` sorted words of each row of `problem`, or part of its only row.
// Afterwards only the tags mean anything.
template <typename Word>
void BreakPrefixTies(const SortProblem& problem, const KeyCodec& codec, Packing packing,
                     AxisShape shape, Word* words);

// For values that were decoded from keys: gives the zeros and NaNs their own bits, in input order.
void RestoreTiedBits(const SortProblem& problem, const KeyCodec& codec, Workers workers);

}  // namespace numr
