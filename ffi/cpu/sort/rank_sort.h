#pragma once

#include "common/sort_problem.h"
#include "cpu/parallel.h"

namespace numr {

// Solves a tiny problem, as in the body of a scan, where any set-up would be most of the time.
// Returns false, having done nothing, for a larger one.
bool SortIfTiny(const SortProblem& problem);

}  // namespace numr
