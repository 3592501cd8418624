// LU, Cholesky and substitution, written once for two kinds of element S. If S is a float, loops
// vectorise along the rows of one matrix. If it is a vector, each lane holds another matrix.
//
// The factorisations eliminate a few columns one by one, and then apply them to the rest of the
// matrix together, which does several multiply-adds for each element loaded and stored.
// Substitution finishes a tile of the right sides in registers, so it stores each element once.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "common/solve_problem.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace numr {

template <typename S>
inline constexpr bool kIsLanes = !std::is_floating_point_v<S>;

// A row number per matrix. In lanes it is a float, so that it compares to a mask of their width.
template <typename S>
using Pivot = std::conditional_t<kIsLanes<S>, S, int32_t>;

template <typename S>
NUMR_INLINE Pivot<S> RowNumber(int64_t row) {
  if constexpr (kIsLanes<S>) {
    return Splat(LaneOf<S>(row));
  } else {
    return row;
  }
}

// Two rows' worth of coefficients for this many columns fill half the registers.
inline constexpr int kPanel = 4;

template <typename S>
struct Matrix {
  S* data;
  int64_t row_stride, column_stride = 1;

  S& operator()(int64_t i, int64_t j) const { return data[i * row_stride + j * column_stride]; }
  Matrix From(int64_t i, int64_t j) const { return {&(*this)(i, j), row_stride, column_stride}; }
  Matrix Transposed() const { return {data, column_stride, row_stride}; }
  operator Matrix<const S>() const { return {data, row_stride, column_stride}; }
};

template <typename S>
NUMR_INLINE S Abs(S x) {
  return Max(x, -x);
}

// Calls body(j) for j in [begin, end), as a vector loop if there are no lanes already.
template <typename S, typename Body>
NUMR_INLINE void AlongRow(int64_t begin, int64_t end, Body body) {
  if constexpr (kIsLanes<S>) {
    for (int64_t j = begin; j < end; ++j) body(j);
  } else {
#pragma omp simd
    for (int64_t j = begin; j < end; ++j) body(j);
  }
}

// c[i][j] -= sum over t < kPanel of coefficient(i, t) * u[t][j], for `rows` rows and for j from
// first_column(i) to `columns`. Rows of c and of u lie `stride` apart.
template <typename S, typename Coefficient, typename FirstColumn>
NUMR_INLINE void SubtractPanel(S* c, const S* u, int64_t stride, int64_t rows, int64_t columns,
                               Coefficient coefficient, FirstColumn first_column) {
  const auto subtract = [&]<int kRows>(int64_t i) NUMR_INLINE_LAMBDA {
    decltype(coefficient(0, 0)) l[kRows][kPanel];
    Unroll<kRows * kPanel>([&](auto n) NUMR_INLINE_LAMBDA {
      l[n / kPanel][n % kPanel] = coefficient(i + n / kPanel, n % kPanel);
    });
    S* const row = c + i * stride;
    AlongRow<S>(first_column(i), columns, [&](int64_t j) NUMR_INLINE_LAMBDA {
      static_assert(kPanel == 4);
      const S u0 = u[j], u1 = u[stride + j], u2 = u[2 * stride + j], u3 = u[3 * stride + j];
      row[j] = row[j] - l[0][0] * u0 - l[0][1] * u1 - l[0][2] * u2 - l[0][3] * u3;
      if constexpr (kRows == 2)
        row[stride + j] =
            row[stride + j] - l[1][0] * u0 - l[1][1] * u1 - l[1][2] * u2 - l[1][3] * u3;
    });
  };
  for (int64_t i = 0; i + 1 < rows; i += 2) subtract.template operator()<2>(i);
  if (rows % 2) subtract.template operator()<1>(rows - 1);
}

// Swaps row k with row `pivot`, which is k itself or in [first, rows).
template <typename S>
NUMR_INLINE void SwapRows(S* a, int64_t stride, int64_t first, int64_t rows, int64_t columns,
                          int64_t k, Pivot<S> pivot) {
  S* const row = a + k * stride;
  if constexpr (!kIsLanes<S>) {
    if (pivot != k) std::swap_ranges(row, row + columns, a + pivot * stride);
  } else if (rows - first <= kLanesOf<S> * 3 / 2) {
    // Blending a row takes one store per element, and swapping a lane's two rows a little more.
    const auto blend = [&]<int kCount>(int64_t j) NUMR_INLINE_LAMBDA {
      S old[kCount], incoming[kCount], candidate = RowNumber<S>(first);
      Unroll<kCount>([&](auto t) NUMR_INLINE_LAMBDA { incoming[t] = old[t] = row[j + t]; });
      for (int64_t i = first; i < rows; ++i, candidate += 1) {
        const auto chosen = pivot == candidate;
        Unroll<kCount>([&](auto t) NUMR_INLINE_LAMBDA {
          S& other = a[i * stride + j + t];
          incoming[t] = chosen ? other : incoming[t];
          other = chosen ? old[t] : other;
        });
      }
      Unroll<kCount>([&](auto t) NUMR_INLINE_LAMBDA { row[j + t] = incoming[t]; });
    };
    int64_t j = 0;
    for (; j + kPanel <= columns; j += kPanel) blend.template operator()<kPanel>(j);
    for (; j < columns; ++j) blend.template operator()<1>(j);
  } else {
    // As integers, because processors store more of those in a cycle.
    typedef IntegerOf<LaneOf<S>> __attribute__((may_alias)) Bits;
    Bits* const here = reinterpret_cast<Bits*>(row);
    int64_t there[kLanesOf<S>];
    for (int lane = 0; lane < kLanesOf<S>; ++lane)
      there[lane] = (int64_t(pivot[lane]) - k) * stride * kLanesOf<S> + lane;
    for (Bits* at = here; at < here + columns * kLanesOf<S>; at += kLanesOf<S>) {
      Unroll<kLanesOf<S>>([&](auto lane) NUMR_INLINE_LAMBDA {
        const Bits bits = at[lane];
        at[lane] = at[there[lane]], at[there[lane]] = bits;
      });
    }
  }
}

// A zero pivot leaves its column as it is, as in LAPACK. Without `wants_lower`, only U is valid.
template <typename S>
NUMR_INLINE void FactorLu(S* a, int64_t stride, int64_t rows, int64_t columns, Pivot<S>* pivots,
                          bool wants_lower = true) {
  const auto at = [=](int64_t i, int64_t j) -> S& { return a[i * stride + j]; };
  const int64_t steps = std::min(rows, columns);
  for (int64_t first = 0; first < steps; first += kPanel) {
    const int64_t end = std::min<int64_t>(first + kPanel, steps);
#pragma GCC unroll 4  // a matrix of a fixed, tiny size then stays in registers
    for (int64_t k = first; k < end; ++k) {
      S largest = Abs(at(k, k));
      Pivot<S> candidate = RowNumber<S>(k), pivot = candidate;
      for (int64_t i = k + 1; i < rows; ++i) {
        const S size = Abs(at(i, k));
        candidate += 1;
        pivot = size > largest ? candidate : pivot;
        largest = Max(size, largest);
      }
      pivots[k] = pivot;
      const int64_t left = wants_lower ? 0 : first;
      if (k + 1 < rows) SwapRows(a + left, stride, k + 1, rows, columns - left, k, pivot);
      const S divisor = at(k, k) == 0 ? S{} + 1 : at(k, k);
      for (int64_t i = k + 1; i < rows; ++i) {
        const S l = at(i, k) /= divisor;
        Unroll<kPanel - 1>([&](auto j) NUMR_INLINE_LAMBDA {
          if (k + 1 + j < end) at(i, k + 1 + j) -= l * at(k, k + 1 + j);
        });
      }
    }
    for (int64_t k = first; k < end; ++k) {
      for (int64_t i = k + 1; i < end; ++i) {
        const S l = at(i, k);
        AlongRow<S>(end, columns, [&](int64_t j) NUMR_INLINE_LAMBDA { at(i, j) -= l * at(k, j); });
      }
    }
    if (end < steps) {
      SubtractPanel(
          &at(end, 0), &at(first, 0), stride, rows - end, columns,
          [&](int64_t i, int t) { return at(end + i, first + t); }, [=](int64_t) { return end; });
    }
  }
}

// Turns the upper triangle into U, where a = U'U. Where there is none, the last pivot is NaN.
template <typename S>
NUMR_INLINE void FactorCholesky(S* a, int64_t stride, int64_t n) {
  const auto at = [=](int64_t i, int64_t j) -> S& { return a[i * stride + j]; };
  for (int64_t first = 0; first < n; first += kPanel) {
    const int64_t end = std::min<int64_t>(first + kPanel, n);
    for (int64_t k = first; k < end; ++k) {
      S root = at(k, k) > 0 ? at(k, k) : S{} + NAN;
      if constexpr (kIsLanes<S>) {
        for (int lane = 0; lane < kLanesOf<S>; ++lane) root[lane] = std::sqrt(root[lane]);
      } else {
        root = std::sqrt(root);
      }
      at(k, k) = root;
      AlongRow<S>(k + 1, n, [&](int64_t j) NUMR_INLINE_LAMBDA { at(k, j) /= root; });
      for (int64_t i = k + 1; i < end; ++i) {
        const S l = at(k, i);
        AlongRow<S>(i, n, [&](int64_t j) NUMR_INLINE_LAMBDA { at(i, j) -= l * at(k, j); });
      }
    }
    if (end < n) {
      SubtractPanel(
          &at(end, 0), &at(first, 0), stride, n - end, n,
          [&](int64_t i, int t) { return at(first + t, end + i); },
          [=](int64_t i) { return end + i; });
    }
  }
}

// Solves kRows x kColumns elements of b from row `first` on, in registers, given the rows above.
template <int kRows, int kColumns, typename A, typename S>
NUMR_INLINE void SubstituteTile(Matrix<const A> a, int64_t first, bool unit_diagonal, S* b,
                                int64_t stride) {
  S x[kRows][kColumns];
  const auto for_each = [](auto body) NUMR_INLINE_LAMBDA {
    Unroll<kRows * kColumns>([&](auto n) NUMR_INLINE_LAMBDA { body(n / kColumns, n % kColumns); });
  };
  for_each([&](int i, int j) NUMR_INLINE_LAMBDA { x[i][j] = b[(first + i) * stride + j]; });
  for (int64_t k = 0; k < first; ++k) {
    for_each([&](int i, int j)
                 NUMR_INLINE_LAMBDA { x[i][j] -= a(first + i, k) * b[k * stride + j]; });
  }
  for_each([&](int i, int j) NUMR_INLINE_LAMBDA {
    for (int k = 0; k < i; ++k) x[i][j] -= a(first + i, first + k) * x[k][j];
    if (!unit_diagonal) x[i][j] /= a(first + i, first + i);
  });
  for_each([&](int i, int j) NUMR_INLINE_LAMBDA { b[(first + i) * stride + j] = x[i][j]; });
}

template <typename A, typename S>
[[gnu::noinline]] void SubstituteInTiles(Matrix<const A> a, int64_t n, bool unit_diagonal, S* b,
                                         int64_t stride, int64_t width) {
  constexpr int kColumns = 3;  // with kPanel rows and their operands, sixteen registers
  // Tiles side by side do not wait for each other's divisions.
  const auto solve_rows = [&]<int kRows>(int64_t i) NUMR_INLINE_LAMBDA {
    int64_t j = 0;
    for (; j + kColumns <= width; j += kColumns)
      SubstituteTile<kRows, kColumns>(a, i, unit_diagonal, b + j, stride);
    if (width - j == 2) SubstituteTile<kRows, 2>(a, i, unit_diagonal, b + j, stride);
    if (width - j == 1) SubstituteTile<kRows, 1>(a, i, unit_diagonal, b + j, stride);
  };
  int64_t i = 0;
  for (; i < n % kPanel; ++i) solve_rows.template operator()<1>(i);
  for (; i < n; i += kPanel) solve_rows.template operator()<kPanel>(i);
}

// Overwrites `width` columns of b with the solution for one triangle of a. If b is in lanes and a
// is not, they share it.
template <typename A, typename S>
NUMR_INLINE void Substitute(Matrix<const A> a, int64_t n, bool lower, bool unit_diagonal, S* b,
                            int64_t stride, int64_t width) {
  if (!lower) {  // read backwards, an upper triangle is a lower one
    a = {&a(n - 1, n - 1), -a.row_stride, -a.column_stride};
    b += (n - 1) * stride, stride = -stride;
  }
  constexpr int64_t kMostUntiled = 9;  // elements of b; so few do not repay a call
  if (n * width > kMostUntiled) return SubstituteInTiles(a, n, unit_diagonal, b, stride, width);
  const auto solve = [&](int64_t columns) NUMR_INLINE_LAMBDA {
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = 0; j < columns; ++j)
        SubstituteTile<1, 1>(a, i, unit_diagonal, b + j, stride);
    }
  };
  width == 1 ? solve(1) : solve(width);  // as a constant, one column is a tenth faster
}

// Substitute for one matrix and one right side, reading the matrix in the order in which it lies.
template <typename T>
void SubstituteVector(Matrix<const T> a, int64_t n, bool lower, bool unit_diagonal, T* b) {
  constexpr int kRows = 8;  // at a time: as many streams from memory, and sums in flight
  for (int64_t done = 0; done < n; done += kRows) {
    const int64_t size = std::min<int64_t>(kRows, n - done), first = lower ? done : n - done - size;
    const bool by_rows = a.column_stride == 1;
    const T* lines[kRows];
    for (int64_t i = 0; i < kRows; ++i)
      lines[i] =
          a.data + (first + std::min(i, size - 1)) * (by_rows ? a.row_stride : a.column_stride);
    // Rows take in what is solved already; columns are applied to what is not.
    const int64_t begin = lower == by_rows ? 0 : first + size, end = lower == by_rows ? first : n;
    if (by_rows) {
      Vec<T> sums[kRows] = {};
      int64_t j = begin;
      for (; j + kLanes<T> <= end; j += kLanes<T>) {
        Unroll<kRows>([&](auto i)
                          NUMR_INLINE_LAMBDA { sums[i] += Load(lines[i] + j) * Load(b + j); });
      }
      Unroll<kRows>([&](auto i) NUMR_INLINE_LAMBDA {
        T sum = Reduce(sums[i], std::plus<>());
        for (int64_t rest = j; rest < end; ++rest) sum += lines[i][rest] * b[rest];
        if (i < size) b[first + i] -= sum;
      });
    }
    Substitute(a.From(first, first), size, lower, unit_diagonal, b + first, 1, 1);
    if (!by_rows && begin < end) {  // never for the last block, which alone may be short
      T x[kRows];
      std::copy_n(b + first, kRows, x);
#pragma omp simd
      for (int64_t j = begin; j < end; ++j) {
        T sum = 0;
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) sum += lines[i][j] * x[i];
        b[j] -= sum;
      }
    }
  }
}

// Solves by the problem's method, given the factors. triangle(matrix, lower, unit_diagonal) solves
// for one triangle.
template <typename S, typename Triangle>
NUMR_INLINE void ApplyFactors(const SolveProblem& p, Matrix<const S> a, const Pivot<S>* pivots,
                              int64_t n, S* b, int64_t width, Triangle triangle) {
  if (p.transposed) a = a.Transposed();
  const int64_t swaps = p.method == p.kLu ? n : p.pivot_count;
  const int triangles = p.method == p.kTriangular ? 1 : p.method == p.kPermute ? 0 : 2;
  // Our own pivots point only downwards.
  const auto swap = [&](int64_t k) NUMR_INLINE_LAMBDA {
    SwapRows(b, width, p.method == p.kLu ? k + 1 : 0, n, width, k, pivots[k]);
  };
  for (int64_t k = 0; !p.transposed && k < swaps; ++k) swap(k);
  for (int i = 0; i < triangles; ++i) {
    const bool alone = triangles == 1;
    triangle(a, alone ? p.lower != p.transposed : i == 0,
             alone ? p.unit_diagonal : p.transposed == (i == 1));
  }
  for (int64_t k = swaps; p.transposed && k-- > 0;) swap(k);
}

}  // namespace numr
