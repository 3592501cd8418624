// A vector's worth of matrices is transposed so that each lane holds one, goes through all stages
// of the problem in the L1 cache, and is transposed back. Lanes never mix, so a singular or NaN
// matrix cannot affect its neighbours.
#include "cpu/solve/lanes.h"

#include "common/shapes.h"
#include "cpu/memory.h"
#include "cpu/solve/determinant.h"
#include "cpu/solve/regimes.h"

namespace numr {
namespace {

// Leaves the lower factor in a, or NaNs in its place.
template <typename V>
NUMR_INLINE void CholeskyInPlace(V* a, int64_t n, bool symmetrize) {
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = i + 1; j < n; ++j)
      a[i * n + j] = symmetrize ? (a[i * n + j] + a[j * n + i]) / 2 : a[j * n + i];
  }
  FactorCholesky(a, n, n);
  const V poison = a[n * n - 1] > 0 ? V{} : V{} + NAN;
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = i; j < n; ++j) a[j * n + i] = std::exchange(a[i * n + j], V{}) + poison;
  }
}

// kSize, unless 0, is the matrices' size: the smallest are dominated by their loops' overhead.
template <typename T, int kSize>
void SolveGroups(const SolveProblem p, const Broadcast& batch, int64_t begin, int64_t end) {
  using V = Vec<T>;
  const int64_t rows = kSize ? kSize : p.rows, columns = kSize ? kSize : p.columns,
                width = p.right_sides;
  const int64_t steps = std::min(rows, columns), size = rows * columns;
  Scratch<T> storage;
  V* const a =
      reinterpret_cast<V*>(storage.Reserve(((p.a ? size : 0) + rows * width + rows) * kLanes<T>));
  V *const b = a + (p.a ? size : 0), *const pivots = b + rows * width;
  for (int64_t group = begin; group < end; ++group) {
    const LaneGroup<T> lanes(batch, group * kLanes<T>);
    const int64_t first = lanes.first, count = lanes.count;
    if (p.a) lanes.Gather(p.a, 0, size, a);
    for (int lane = 0; p.pivots && lane < kLanes<T>; ++lane) {
      const int32_t* const given = p.pivots.as<int32_t>() + lanes.Item(2, lane) * p.pivot_count;
      for (int64_t k = 0; k < p.pivot_count; ++k) pivots[k][lane] = CheckedPivot(given[k], k, rows);
    }
    if (p.method == p.kLu) FactorLu(a, columns, rows, columns, pivots, kSize || p.x || p.factors);
    if (p.method == p.kCholesky) CholeskyInPlace(a, rows, p.symmetrize);
    if (p.factors) lanes.Scatter(a, size, p.factors);
    for (int64_t lane = 0; p.new_pivots && lane < count; ++lane) {
      for (int64_t k = 0; k < steps; ++k)
        p.new_pivots.as<int32_t>()[(first + lane) * steps + k] = pivots[k][lane];
    }
    const Matrix<const V> factors{a, columns};
    ScaledProduct<T> determinant;
    if (p.wants_determinant())
      determinant = WriteDeterminants<T>(p, factors, pivots, rows, first, count);
    if (!p.x) continue;

    if (p.b) {
      lanes.Gather(p.b, 1, rows * width, b);
    } else {
      std::fill_n(b, size, V{});
      const V one = p.cofactors ? determinant.TakeRoot(rows) : Splat(T{1});
      for (int64_t i = 0; i < rows; ++i) b[i * rows + i] = one;
    }
    ApplyFactors(p, factors, pivots, rows, b, width,
                 [&](Matrix<const V> triangle, bool lower, bool unit) NUMR_INLINE_LAMBDA {
                   Substitute(triangle, rows, lower, unit, b, width, width);
                 });
    V overflow{};
    for (int64_t i = 0; p.cofactors && i < size; ++i)
      overflow += b[i] * 0, b[i] = determinant.Times(b[i]);
    T* const x = p.x.as<T>() + first * rows * width;
    lanes.Scatter(b, rows * width, p.x);
    for (int64_t lane = 0; p.cofactors && lane < count; ++lane) {
      if (overflow[lane] == 0 || !std::isfinite(determinant.mantissa()[lane])) continue;
      SingularCofactors([&](int64_t i, int64_t j) { return factors(i, j)[lane]; },
                        [&](int64_t k) { return int32_t(pivots[k][lane]); }, rows, x + lane * size);
    }
  }
}

// For a determinant alone, everything else in SolveGroups would take longer than the arithmetic.
template <typename T, int kSize>
void DeterminantGroups(const SolveProblem p, const Broadcast& batch, int64_t begin, int64_t end) {
  constexpr int kElements = kSize * kSize;
  for (; begin < std::min(end, batch.size() / kLanes<T>); ++begin) {
    Vec<T> a[kElements], pivots[kSize] = {};
    Transpose(p.a.as<T>() + begin * kLanes<T> * kElements, kElements, kLanes<T>, kElements,
              reinterpret_cast<T*>(a), kLanes<T>);
    FactorLu(a, kSize, kSize, kSize, pivots);
    WriteDeterminants<T>(p, Matrix<const Vec<T>>{a, kSize}, pivots, kSize, begin * kLanes<T>,
                         kLanes<T>);
  }
  if (begin < end) SolveGroups<T, kSize>(p, batch, begin, end);
}

template <typename T, int kSize>
auto ChooseForSize(const SolveProblem& p, const Broadcast& batch) {
  const bool alone =
      p.method == p.kLu && p.wants_determinant() && !p.x && batch.Run(0) == batch.size();
  return alone ? DeterminantGroups<T, kSize> : SolveGroups<T, kSize>;
}

}  // namespace

template <typename T>
void SolveInLanes(const SolveProblem& problem, const Broadcast& batch, Workers workers) {
  const int64_t n = problem.rows == problem.columns ? problem.rows : 0;
  const auto solve = n == 2   ? ChooseForSize<T, 2>(problem, batch)
                     : n == 3 ? ChooseForSize<T, 3>(problem, batch)
                     : n == 4 ? ChooseForSize<T, 4>(problem, batch)
                              : SolveGroups<T, 0>;
  const int64_t groups = CeilDiv(batch.size(), kLanes<T>);
  ParallelRanges(workers.For(groups * SolveWork(problem, problem.right_sides)), groups, 1,
                 [&](int64_t begin, int64_t end) { solve(problem, batch, begin, end); });
}

template void SolveInLanes<float>(const SolveProblem&, const Broadcast&, Workers);
template void SolveInLanes<double>(const SolveProblem&, const Broadcast&, Workers);

}  // namespace numr
