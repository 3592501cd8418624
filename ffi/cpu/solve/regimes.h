// The two ways to run a batch, which solve.cc chooses between. Neither sees an empty batch.
#pragma once

#include <algorithm>

#include "common/solve_problem.h"
#include "cpu/parallel.h"

namespace numr {

// Many small matrices: one per SIMD lane.
template <typename T>
void SolveInLanes(const SolveProblem& problem, const Broadcast& batch, Workers workers);

// One matrix at a time, each with all the right sides that share it.
template <typename T>
void SolveByMatrix(const SolveProblem& problem, const Broadcast& batch, Workers workers);

inline bool Factorises(const SolveProblem& p) {
  return p.method == p.kLu || p.method == p.kCholesky;
}

// Rough, for one matrix, in multiply-adds.
inline int64_t SolveWork(const SolveProblem& p, int64_t right_sides) {
  const int64_t size = p.method == p.kPermute ? p.rows : p.rows * p.columns;
  return size * ((Factorises(p) ? std::min(p.rows, p.columns) / 3 : 0) + right_sides + 8) + 100;
}

}  // namespace numr
