// A matrix is factored once, by elimination.h or, if it is large, by LAPACK. The right sides of all
// batch items that share it are then solved together, a block of columns at a time. Given factors
// and triangles are read where they lie.

#include "common/shapes.h"
#include "cpu/memory.h"
#include "cpu/solve/determinant.h"
#include "cpu/solve/lapack.h"
#include "cpu/solve/regimes.h"
#include "cpu/transpose.h"
namespace numr {
namespace {

// Beyond these sizes LAPACK is faster: sooner for a lone matrix, where only it uses several
// threads.
constexpr int64_t kLargestAlone = 192, kLargestInBatch = 384;
// A block of right sides is this wide: to stay in the cache, or to keep BLAS's threads busy.
constexpr int64_t kBlockColumns = 128, kLapackBlockColumns = 1024;

template <typename T>
class MatrixSolver {
 public:
  // Solves `run` batch items from `first` on.
  void Run(const SolveProblem& p, const Broadcast& batch, int64_t first, int64_t run, bool large,
           Workers workers) {
    const auto [a_item, b_item, pivot_item] = batch.Items(first);
    const int64_t n = p.rows, size = n * p.columns, steps = std::min(n, p.columns);
    const T* const a = (p.a + a_item * size).template as<T>();
    int32_t* const pivots =
        p.new_pivots ? p.new_pivots.as<int32_t>() + first * steps : pivots_.Reserve(n);
    for (int64_t k = 0; p.pivots && k < p.pivot_count; ++k) {
      pivots[k] = CheckedPivot(p.pivots.as<int32_t>()[pivot_item * p.pivot_count + k], k, n);
    }
    T* const out = (p.factors + first * size).template as<T>();
    if (p.method == p.kCholesky) return Cholesky(a, n, p.symmetrize, large, out);
    const Matrix<const T> factors =
        p.method == p.kLu ? Lu(a, n, p.columns, large, pivots, out) : Matrix<const T>{a, n};
    ScaledProduct<T> determinant;
    if (p.wants_determinant()) {
      determinant = Determinant<T>(factors, pivots, n);
      WriteDeterminants(p, determinant, first, 1);
    }
    if (!p.x || n == 0) return;

    const int64_t sides = p.right_sides, total = run * sides;
    const T* const b = (p.b + b_item * n * sides).template as<T>();
    T* const x = p.x.as<T>() + first * n * sides;
    const auto solve = [&, pivots = pivots](T* block, int64_t width) {
      ApplyFactors(p, factors, pivots, n, block, width,
                   [&](Matrix<const T> triangle, bool lower, bool unit) {
                     if (width == 1) return SubstituteVector(triangle, n, lower, unit, block);
                     if (!large) return Substitute(triangle, n, lower, unit, block, width);
                     lapack::SolveTriangular(triangle.data, triangle.column_stride != 1, lower,
                                             unit, n, block, width, width);
                   });
    };
    const int64_t widest = large ? kLapackBlockColumns : kBlockColumns;
    if (run == 1 && (total <= widest || large)) {
      ReadColumns(b, n, sides, 0, total, x);
      solve(x, total);
    } else {
      const Chunks blocks{total, CeilDiv(total, widest)};
      ParallelRanges(large ? Workers() : workers, blocks.count, 1, [&](int64_t begin, int64_t end) {
        Scratch<T> storage;
        T* const block = storage.Reserve(n * blocks.Size(0));
        for (int64_t i = begin; i < end; ++i) {
          ReadColumns(b, n, sides, blocks.Begin(i), blocks.Size(i), block);
          solve(block, blocks.Size(i));
          WriteColumns(block, n, sides, blocks.Begin(i), blocks.Size(i), x);
        }
      });
    }
    if (!p.cofactors) return;
    if (std::isfinite(determinant.mantissa()[0]) &&
        !std::all_of(x, x + size, [](T v) { return std::isfinite(v); })) {
      return SingularCofactors(factors, [=](int64_t k) { return pivots[k]; }, n, x);
    }
    for (int64_t i = 0; i < size; ++i) x[i] = determinant.Times(Splat(x[i]))[0];
  }

 private:
  // The input must be copied in any case, and that copy is also LAPACK's transposition.
  Matrix<const T> Lu(const T* a, int64_t rows, int64_t columns, bool large, int32_t* pivots,
                     T* out) {
    T* const lu = out && !large ? out : copy_.Reserve(rows * columns);
    if (!large) {
      std::copy_n(a, rows * columns, lu);
      FactorLu(lu, columns, rows, columns, pivots);
      return {lu, columns};
    }
    TransposeMatrix(Input::Of(a), columns, rows, columns, Output::Of(lu), rows);
    lapack::FactorLu(lu, rows, columns, pivots);
    if (out) TransposeMatrix(Input::Of(lu), rows, columns, rows, Output::Of(out), columns);
    return {lu, 1, rows};
  }

  void Cholesky(const T* a, int64_t n, bool symmetrize, bool large, T* out) {
    T* const u = copy_.Reserve(n * n);
    TransposeMatrix(Input::Of(a), n, n, n, Output::Of(u), n);
    for (int64_t i = 0; symmetrize && i < n; ++i) {
      AlongRow<T>(i * n + i + 1, i * n + n, [=](int64_t at) { u[at] = (u[at] + a[at]) / 2; });
    }
    if (!large) FactorCholesky(u, n, n);
    const bool exists = (!large || lapack::FactorCholesky(u, n)) && u[n * n - 1] > 0;
    TransposeMatrix(Input::Of(u), n, n, n, Output::Of(out), n);
    for (int64_t i = 0; i < n; ++i) {
      if (!exists) std::fill_n(out + i * n, i + 1, NAN);
      std::fill(out + i * n + i + 1, out + i * n + n, 0);
    }
  }

  // Columns count on through the items, each of which has `sides` of them. Calls
  // copy(offset in the items, offset in the block, columns) for the part of each item.
  template <typename CopyPart>
  static void ForEachItem(int64_t n, int64_t sides, int64_t first, int64_t width, CopyPart copy) {
    for (int64_t at = 0, count; at < width; at += count) {
      const int64_t column = (first + at) % sides;
      count = std::min(sides - column, width - at);
      copy((first + at - column) * n + column, at, count);
    }
  }

  static void ReadColumns(const T* b, int64_t n, int64_t sides, int64_t first, int64_t width,
                          T* block) {
    if (!b) {
      std::fill_n(block, n * width, 0);
      for (int64_t j = 0; j < width; ++j) block[(first + j) * width + j] = 1;
    } else if (width == sides && first == 0) {
      std::copy_n(b, n * width, block);
    } else if (sides == 1) {
      Transpose(b + first * n, n, width, n, block, width);
    } else {
      ForEachItem(n, sides, first, width, [&](int64_t from, int64_t to, int64_t count) {
        CopyMatrix(Input::Of(b + from), sides, n, count, Output::Of(block + to), width);
      });
    }
  }

  static void WriteColumns(const T* block, int64_t n, int64_t sides, int64_t first, int64_t width,
                           T* x) {
    if (sides == 1) return Transpose(block, width, n, width, x + first * n, n);
    ForEachItem(n, sides, first, width, [&](int64_t to, int64_t from, int64_t count) {
      CopyMatrix(Input::Of(block + from), width, n, count, Output::Of(x + to), sides);
    });
  }

  Scratch<T> copy_;
  Scratch<int32_t> pivots_;
};

}  // namespace

template <typename T>
void SolveByMatrix(const SolveProblem& problem, const Broadcast& batch, Workers workers) {
  const int64_t run = problem.b ? batch.Run(1) : 1, matrices = batch.size() / run;
  const int64_t sides = run * problem.right_sides;
  const bool factors = problem.method == problem.kLu || problem.method == problem.kCholesky;
  const int64_t largest =
      matrices >= workers.count() && matrices > 1 ? kLargestInBatch : kLargestAlone;
  const bool large = std::min(problem.rows, problem.columns) > largest && problem.a &&
                     (factors || sides > 1) && lapack::Installed();
  const int64_t cycles = SolveWork(problem, sides) / kLanes<T> + 200;
  // Only blocks of right sides can share one matrix among threads.
  const auto body = [&](MatrixSolver<T>& solver, int64_t i, Workers within) {
    solver.Run(problem, batch, i * run, run, large, within);
  };
  if (large || sides > 4 * kBlockColumns)
    return ParallelRows<MatrixSolver<T>>(large ? Workers() : workers, matrices, cycles, body);
  ParallelRanges(workers.For(matrices * cycles), matrices, 1, [&](int64_t begin, int64_t end) {
    MatrixSolver<T> solver;
    for (int64_t i = begin; i < end; ++i)
      body(solver, i, matrices == 1 ? workers.For(cycles) : Workers());
  });
}

template void SolveByMatrix<float>(const SolveProblem&, const Broadcast&, Workers);
template void SolveByMatrix<double>(const SolveProblem&, const Broadcast&, Workers);

}  // namespace numr
