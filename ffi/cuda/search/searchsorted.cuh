#pragma once

#include "common/search_problems.h"
#include "cuda/workers.h"

namespace numr {

// What `unique` adds to a search in which each table has a row of queries of its own.
struct DistinctSearch {
  Input lengths;  // of each table; its last entry stands in for all later ones
  // Optional, with `listed` entries per table that start as all ones: the first query to find each.
  Output first_queries;
  int64_t listed = 0, queries = 0;
};

// The problem's positions are optional here.
void SearchSorted(const SearchProblem& problem, const DistinctSearch& distinct,
                  const Broadcast& batch, const Workers& workers);

}  // namespace numr
