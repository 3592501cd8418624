#include "common/solve_problem.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/solve/regimes.h"

namespace numr {
namespace {

template <typename T>
bool SuitsLanes(const SolveProblem& p, const Broadcast& batch) {
  // Beyond this the lanes' matrices leave the cache, while rows have grown long enough for vectors.
  // It comes sooner in a batch of a few vectors, where idle lanes and threads count too.
  const int64_t largest = batch.size() >= 8 * kLanes<T> ? 96 : 64;
  // Without a factorisation to speed up, transposing into lanes costs as much as solving does.
  constexpr int64_t kLargestUnfactored = 32;
  const int64_t size = std::max(p.rows, p.columns);
  // Many right sides fill vectors by themselves.
  const int64_t sides = p.b ? batch.Run(1) * p.right_sides : 0;
  return 2 * batch.size() > kLanes<T> && p.rows > 0 &&
         size <= (Factorises(p) ? largest : kLargestUnfactored) &&
         sides <= std::max<int64_t>(4 * kLanes<T>, size);
}

template <typename T>
void SolveAs(const SolveProblem& problem, const Broadcast& batch, Workers workers) {
  SuitsLanes<T>(problem, batch) ? SolveInLanes<T>(problem, batch, workers)
                                : SolveByMatrix<T>(problem, batch, workers);
}

// For items that share a matrix but are not adjacent: keeps the factors, to make each only once.
void FactorThenSolve(SolveProblem p, int float_bytes, const Broadcast& batch, Workers workers) {
  const int64_t matrices = batch.Extent(0);
  RawScratch factors, pivots;
  SolveProblem factoring{p.kLu, p.rows, p.rows, 0, 0};
  factoring.a = p.a;
  p.a = factoring.factors = factors.Reserve(matrices * p.rows * p.rows, float_bytes);
  p.pivots = factoring.new_pivots = pivots.Reserve(matrices * p.rows, 4);
  Solve(factoring, float_bytes, Broadcast(matrices), workers);
  p.method = p.kFactored, p.pivot_count = p.rows;
  Solve(p, float_bytes, batch.WithOperand(2, 0), workers);
}

}  // namespace

void Solve(const SolveProblem& problem, int float_bytes, const Broadcast& batch,
           const Workers& workers) {
  if (batch.size() == 0 || problem.has_no_results()) return;
  if (problem.method == problem.kLu && problem.b && batch.Extent(0) * batch.Run(1) < batch.size()) {
    return FactorThenSolve(problem, float_bytes, batch, workers);
  }
  float_bytes == 4 ? SolveAs<float>(problem, batch, workers)
                   : SolveAs<double>(problem, batch, workers);
}

}  // namespace numr
