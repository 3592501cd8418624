#pragma once

#include "common/sort_problem.h"
#include "cpu/parallel.h"

namespace numr {

// Solves a one-row problem that wants only values, if these repeat a lot. It gives up, usually
// within the first thousand elements, if they do not.
bool SortIfRepetitive(const SortProblem& problem, Workers workers);

}  // namespace numr
