#include <limits>

#include "checks.h"
#include "common/solve_problem.h"

namespace numr {
namespace {

// Whether a b = c for each item of the batch, to within rounding. `b_at` gives b's elements.
template <typename T>
bool IsProduct(const std::vector<T>& a, auto b_at, const std::vector<T>& c, int64_t n,
               int64_t columns) {
  bool right = true;
  for (size_t row = 0; row < a.size() / n; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      double sum = 0, mass = 1;
      for (int64_t k = 0; k < n; ++k) {
        const double term = double(a[row * n + k]) * b_at(row / n, k, column);
        sum += term, mass += std::abs(term);
      }
      right &= std::abs(sum - c[row * columns + column]) <
               100 * std::numeric_limits<T>::epsilon() * mass;
    }
  }
  return right;
}

template <typename T>
void Check(int64_t count, int64_t n, int64_t sides, const Workers& workers) {
  const Broadcast batch = BatchOf({count}, {{count}, {count}, {1}});
  const std::initializer_list<int64_t> sizes = {sizeof(T), count, n, sides};
  std::vector<T> a = Random<T>(count * n * n, -1000, 1000, 1000 * n),
                 b = Random<T>(count * n * sides, -1000, 1000, 1000), x(b.size()), l(a.size());
  const auto x_at = [&](int64_t i, int64_t row, int64_t column) {
    return x[(i * n + row) * sides + column];
  };
  const auto solve = [&](SolveProblem::Method method, std::vector<T>& matrices) {
    SolveProblem problem{method, n, n, 0, sides};
    problem.lower = true;
    problem.a = Elements(matrices), problem.b = Elements(b), problem.x = Elements(x);
    Solve(problem, sizeof(T), batch, workers);
    return IsProduct(matrices, x_at, b, n, sides);
  };

  // Symmetric, with a dominant diagonal.
  for (int64_t row = 0; row < count * n; ++row) {
    for (int64_t column = 0; column < row % n; ++column)
      a[(row - row % n + column) * n + row % n] = a[row * n + column];
    a[row * n + row % n] += 2;
  }
  SolveProblem cholesky{SolveProblem::kCholesky, n, n, 0, 0};
  cholesky.a = Elements(a), cholesky.factors = Elements(l);
  Solve(cholesky, sizeof(T), batch, workers);
  const auto transposed = [&](int64_t i, int64_t row, int64_t column) {
    return l[(i * n + column) * n + row];
  };
  Expect(IsProduct(l, transposed, a, n, n), "cholesky", sizes);
  Expect(solve(SolveProblem::kTriangular, l), "solve_triangular", sizes);

  // Each matrix then needs other pivots.
  for (int64_t i = 0; i < count; ++i) {
    T* const matrix = &a[i * n * n];
    std::rotate(matrix, matrix + (i + 1) % n * n, matrix + n * n);
  }
  Expect(solve(SolveProblem::kLu, a), "solve", sizes);

  if (n > 12) return;
  std::vector<T> product(b.size());
  MultiplySmall({n, n, sides, false, false, Elements(a), Elements(x), Elements(product)}, sizeof(T),
                batch, workers);
  Expect(IsProduct(a, x_at, product, n, sides), "small products", sizes);
}

}  // namespace

void CheckSolvers(const Workers& workers) {
  constexpr std::array<int64_t, 3> kSizes[] = {{5000, 3, 1}, {700, 8, 2}, {70, 33, 5}, {1, 21, 1},
                                               {2, 9, 700},  {5, 70, 3},  {1, 270, 40}};
  for (const auto& [count, n, sides] : kSizes) {
    Check<float>(count, n, sides, workers);
    Check<double>(count, n, sides, workers);
  }
}

}  // namespace numr
