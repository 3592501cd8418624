#pragma once

#include "common/sort_problem.h"
#include "cpu/parallel.h"

namespace numr {

// Solves a one-row problem if its input is already in order, or in reverse order. On other input it
// gives up at the first pair that rules out both, which is usually within one vector.
bool SortIfPresorted(const SortProblem& problem, Workers workers);

}  // namespace numr
