// A matrix is factored once: by elimination.h if it is small, by LAPACK if it is very large, and
// otherwise by blocked.h. The right sides of all batch items that share it are then solved
// together, a block of columns at a time. Given factors and triangles are read where they lie.
#include "common/shapes.h"
#include "cpu/memory.h"
#include "cpu/solve/blocked.h"
#include "cpu/solve/determinant.h"
#include "cpu/solve/lapack.h"
#include "cpu/solve/regimes.h"
#include "cpu/transpose.h"

namespace numr {
namespace {

// Up to this size, setting up matrix products costs LU more than they save.
constexpr int64_t kLargestUnblocked = 64;
// Beyond this size LAPACK nears our speed on many cores, and it is tuned for more kinds of machine.
// Python loads it at the same size, _LARGEST_WITHOUT_LAPACK.
constexpr int64_t kLargestWithoutLapack = 8192;
// A block of right sides stays in the cache at this width, and repays reading the matrix again.
constexpr int64_t kBlockBytes = 768;
constexpr int64_t kLapackBlockColumns = 1024;  // to keep BLAS's threads busy
// A matrix is shared in many short loops, so each worker needs this much more work than usual.
constexpr int64_t kSharingPenalty = 8;
constexpr int64_t kBandRows = 16;  // whole cache lines when transposed

enum class Size { kSmall, kMedium, kLarge };

// Runs body(first row, rows) over the `rows` x `columns` elements of a copy.
void InBands(Workers workers, int64_t rows, int64_t columns,
             FunctionRef<void(int64_t, int64_t)> body) {
  ParallelRanges(workers.For(rows * columns), CeilDiv(rows, kBandRows), 1,
                 [&](int64_t begin, int64_t end) {
                   body(begin * kBandRows, std::min(end * kBandRows, rows) - begin * kBandRows);
                 });
}

// Zeros the last cache line of each row, before the rest of it is written.
template <typename T>
void ClearPadding(T* rows, int64_t stride, int64_t count, int64_t columns) {
  for (int64_t i = 0; i < count; ++i)
    std::fill_n(rows + i * stride + RoundUp(columns, kLine<T>) - kLine<T>, kLine<T>, T{});
}

template <typename T>
class MatrixSolver {
 public:
  // Solves `run` batch items from `first` on.
  void Run(const SolveProblem& p, const Broadcast& batch, int64_t first, int64_t run, Size regime,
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
    if (p.method == p.kCholesky) return Cholesky(a, n, p.symmetrize, regime, workers, out);
    const Matrix<const T> factors = p.method == p.kLu
                                        ? Lu(a, n, p.columns, regime, workers, pivots, out)
                                        : Matrix<const T>{a, n};
    ScaledProduct<T> determinant;
    if (p.wants_determinant()) determinant = WriteDeterminants<T>(p, factors, pivots, n, first, 1);
    if (!p.x || n == 0) return;

    const int64_t sides = p.right_sides, total = run * sides;
    const T* const b = (p.b + b_item * n * sides).template as<T>();
    T* const x = p.x.as<T>() + first * n * sides;
    const T one = p.cofactors ? determinant.TakeRoot(n)[0] : 1;
    const auto solve = [&, pivots = pivots](T* block, int64_t width, int64_t stride) {
      ApplyFactors(p, factors, pivots, n, block, stride,
                   [&](Matrix<const T> triangle, bool lower, bool unit) {
                     if (stride == 1) return SubstituteVector(triangle, n, lower, unit, block);
                     if (regime != Size::kLarge)
                       return BlockedSubstitute(triangle, n, lower, unit, block, stride, width);
                     lapack::SolveTriangular(triangle.data, triangle.column_stride != 1, lower,
                                             unit, n, block, width, stride);
                   });
    };
    const bool large = regime == Size::kLarge;
    const int64_t widest = large ? kLapackBlockColumns : kBlockBytes / sizeof(T);
    // BlockedSubstitute needs padded rows. The other ways can work in x itself.
    if (total == 1 || (run == 1 && (large || (p.method == p.kPermute && total <= widest)))) {
      ReadColumns(b, one, n, sides, 0, total, x, total);
      solve(x, total, total);
    } else {
      const Workers team = large ? Workers() : workers.For(total * n * (n + 16) / (2 * kLanes<T>));
      // Items with a few columns each are transposed as one matrix, which mixes their columns.
      const bool mixed = sides == 1 || (run >= kLine<T> && sides <= kLine<T>);
      const int64_t pieces = mixed ? sides : 1, unit = pieces * kLine<T>;  // of a row of the block
      const int64_t units = CeilDiv(total, unit);
      const Chunks blocks{units, std::min(units, RoundUp(CeilDiv(total, widest), team.count()))};
      ParallelRanges(team, blocks.count, 1, [&](int64_t begin, int64_t end) {
        Scratch<T> storage;
        T* const block = storage.Reserve(n * pieces * PaddedStride<T>(blocks.Size(0) * kLine<T>));
        for (int64_t i = begin; i < end; ++i) {
          const int64_t column = blocks.Begin(i) * unit;
          const int64_t width = std::min(blocks.Size(i) * unit, total - column) / pieces;
          const int64_t pitch = PaddedStride<T>(width);
          ClearPadding(block, pitch, n * pieces, width);
          if (pieces > 1) ClearPadding(block, pitch, n * pieces, pitch);
          mixed ? Transpose(b + column * n, n * sides, width, n * sides, block, pitch)
                : ReadColumns(b, one, n, sides, column, width, block, pitch);
          solve(block, (pieces - 1) * pitch + width, pieces * pitch);
          mixed ? Transpose(block, pitch, n * sides, width, x + column * n, n * sides)
                : WriteColumns(block, pitch, n, sides, column, width, x);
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
  Matrix<const T> Lu(const T* a, int64_t rows, int64_t columns, Size regime, Workers workers,
                     int32_t* pivots, T* out) {
    if (regime == Size::kSmall) {
      T* const lu = out ? out : copy_.Reserve(rows * columns);
      std::copy_n(a, rows * columns, lu);
      FactorLu(lu, columns, rows, columns, pivots);
      return {lu, columns};
    }
    if (regime == Size::kLarge) {
      // The input must be copied in any case, and that copy is also LAPACK's transposition.
      T* const lu = copy_.Reserve(rows * columns);
      TransposeMatrix(Input::Of(a), columns, rows, columns, Output::Of(lu), rows);
      lapack::FactorLu(lu, rows, columns, pivots);
      if (out) TransposeMatrix(Input::Of(lu), rows, columns, rows, Output::Of(out), columns);
      return {lu, 1, rows};
    }
    const int64_t stride = PaddedStride<T>(columns);
    T* const lu = copy_.Reserve(rows * stride);
    InBands(workers, rows, columns, [&](int64_t top, int64_t count) {
      ClearPadding(lu + top * stride, stride, count, columns);
      CopyMatrix(Input::Of(a + top * columns), columns, count, columns,
                 Output::Of(lu + top * stride), stride);
    });
    BlockedLu(lu, rows, columns, pivots, workers);
    if (!out) return {lu, stride};
    InBands(workers, rows, columns, [&](int64_t top, int64_t count) {
      CopyMatrix(Input::Of(lu + top * stride), stride, count, columns,
                 Output::Of(out + top * columns), columns);
    });
    return {lu, stride};
  }

  void Cholesky(const T* a, int64_t n, bool symmetrize, Size regime, Workers workers, T* out) {
    if (regime == Size::kLarge) workers = {};
    const int64_t stride = PaddedStride<T>(n);
    T* const u = copy_.Reserve(n * stride);
    InBands(workers, n, n / 2, [&](int64_t first, int64_t count) {
      ClearPadding(u + first * stride, stride, count, n);
      for (int64_t top = first; top < first + count; top += kBandRows) {
        const int64_t height = std::min(kBandRows, n - top);
        TransposeMatrix(Input::Of(a + top * n + top), n, n - top, height,
                        Output::Of(u + top * stride + top), stride);
        for (int64_t i = top; symmetrize && i < top + height; ++i) {
          T* const row = u + i * stride;
          AlongRow<T>(top, n, [=](int64_t j) { row[j] = (row[j] + a[i * n + j]) / 2; });
        }
      }
    });
    bool exists = true;
    if (regime == Size::kLarge) {
      exists = lapack::FactorCholesky(u, n, stride);
      TransposeMatrix(Input::Of(u), stride, n, n, Output::Of(out), n);
    } else {
      BlockedCholesky(u, n, workers);
    }
    exists &= u[(n - 1) * (stride + 1)] > 0;
    InBands(workers, n, n / 2, [&](int64_t first, int64_t count) {
      for (int64_t i = first; i < first + count; ++i) {
        if (regime != Size::kLarge) std::copy_n(u + i * stride, i + 1, out + i * n);
        if (!exists) std::fill_n(out + i * n, i + 1, NAN);
        std::fill(out + i * n + i + 1, out + i * n + n, 0);
      }
    });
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

  // Without b, the columns are those of the identity times `one`.
  static void ReadColumns(const T* b, T one, int64_t n, int64_t sides, int64_t first, int64_t width,
                          T* block, int64_t stride) {
    if (!b) {
      std::fill_n(block, n * stride, 0);
      for (int64_t j = 0; j < width; ++j) block[(first + j) * stride + j] = one;
    } else if (stride == sides && width == sides && first == 0) {
      std::copy_n(b, n * width, block);
    } else {
      ForEachItem(n, sides, first, width, [&](int64_t from, int64_t to, int64_t count) {
        CopyMatrix(Input::Of(b + from), sides, n, count, Output::Of(block + to), stride);
      });
    }
  }

  static void WriteColumns(const T* block, int64_t stride, int64_t n, int64_t sides, int64_t first,
                           int64_t width, T* x) {
    ForEachItem(n, sides, first, width, [&](int64_t to, int64_t from, int64_t count) {
      CopyMatrix(Input::Of(block + from), stride, n, count, Output::Of(x + to), sides);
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
  const int64_t n = std::min(problem.rows, problem.columns);
  const int64_t cycles = SolveWork(problem, sides) / kLanes<T> + 200;
  // A few matrices take turns, each with all the workers, if that leaves fewer of them idle. Shared
  // among workers, a matrix takes about a quarter longer.
  const Workers within = workers.For(cycles / kSharingPenalty),
                across = workers.For(matrices * cycles);
  const bool take_turns =
      matrices == 1 || 5 * matrices < 4 * within.count() * CeilDiv(matrices, across.count());
  const bool large = n > kLargestWithoutLapack && take_turns &&
                     (Factorises(problem) || sides > 1) && lapack::Installed();
  const Size regime = !problem.a || n <= kLargestUnblocked ? Size::kSmall
                      : large                              ? Size::kLarge
                                                           : Size::kMedium;
  ParallelRanges(take_turns ? Workers() : across, matrices, 1, [&](int64_t begin, int64_t end) {
    MatrixSolver<T> solver;
    for (int64_t i = begin; i < end; ++i)
      solver.Run(problem, batch, i * run, run, regime, take_turns ? within : Workers());
  });
}

template void SolveByMatrix<float>(const SolveProblem&, const Broadcast&, Workers);
template void SolveByMatrix<double>(const SolveProblem&, const Broadcast&, Workers);

}  // namespace numr
