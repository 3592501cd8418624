// The algorithms of the solver family on a GPU.
#pragma once

#include <limits>

#include "common/solve_problem.h"
#include "cuda/indexing.cuh"

namespace numr {

// The row that ends up at `row` after the swaps are made in order, or in reverse.
NUMR_DEVICE int RowBeforeSwaps(const int32_t* pivots, int swaps, int rows, int row, bool reversed) {
#pragma unroll 4
  for (int step = 0; step < swaps; ++step) {
    const int k = reversed ? step : swaps - 1 - step, other = CheckedPivot(pivots[k], k, rows);
    row = row == k ? other : row == other ? k : row;
  }
  return row;
}

// The bits of magnitudes order as they do, and put NaNs first as pivots.
template <typename T>
NUMR_DEVICE WideKey<T> Magnitude(T x) {
  return std::bit_cast<WideKey<T>>(x) & std::numeric_limits<WideKey<T>>::max();
}

// Returns false unless the problem is a large batch of tiny matrices that share nothing.
template <typename T>
bool SolveSingly(const SolveProblem& problem, const Broadcast& batch, const Workers& workers);

// Any stages but kPermute, for a matrix that fits in shared memory, and whose rows fit in
// registers.
template <typename T>
inline constexpr int kLargestInTeam = sizeof(T) == 4 ? 128 : 96;
template <typename T>
void SolveInTeams(const SolveProblem& problem, const Broadcast& batch, const Workers& workers);

// kTriangular at any size, one right side at a time. x may be b.
template <typename T>
void SubstituteByBlocks(const SolveProblem& problem, const Broadcast& batch,
                        const Workers& workers);

}  // namespace numr
