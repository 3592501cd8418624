#include "cpu/solve/solve.h"

#include "cpu/simd.h"
#include "cpu/solve/regimes.h"
namespace numr {
namespace {

template <typename T>
bool SuitsLanes(const SolveProblem& p, const Broadcast& batch) {
  // Beyond this the lanes' matrices leave the cache, while rows have grown long enough for vectors.
  constexpr int64_t kLargest = 64;
  // Without a factorisation to speed up, transposing into lanes costs as much as solving does.
  constexpr int64_t kLargestUnfactored = 32;
  const bool factors = p.method == p.kLu || p.method == p.kCholesky;
  const int64_t size = std::max(p.rows, p.columns);
  // Many right sides fill vectors by themselves.
  const int64_t sides = p.b ? batch.Run(1) * p.right_sides : 0;
  return 2 * batch.size() > kLanes<T> && p.rows > 0 &&
         size <= (factors ? kLargest : kLargestUnfactored) &&
         sides <= std::max<int64_t>(4 * kLanes<T>, size);
}

template <typename T>
void SolveAs(const SolveProblem& problem, const Broadcast& batch, Workers workers) {
  SuitsLanes<T>(problem, batch) ? SolveInLanes<T>(problem, batch, workers)
                                : SolveByMatrix<T>(problem, batch, workers);
}

}  // namespace

void Solve(const SolveProblem& problem, int float_bytes, const Broadcast& batch, Workers workers) {
  const bool empty = problem.rows * (problem.x ? problem.right_sides : problem.columns) == 0;
  if (batch.size() == 0 || (empty && !problem.wants_determinant())) return;
  float_bytes == 4 ? SolveAs<float>(problem, batch, workers)
                   : SolveAs<double>(problem, batch, workers);
}

}  // namespace numr
