// Products of many small matrices. The smallest go one to a lane, where a transposed operand is
// only a matter of strides. Rows that fill vectors by themselves are multiplied where they lie.
#include "common/shapes.h"
#include "common/solve_problem.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/products.h"
#include "cpu/solve/lanes.h"

namespace numr {
namespace {

constexpr int kSums = 4;               // at a time, to hide the latency of a multiply-add
constexpr int64_t kLeastInPlace = 64;  // elements of a, to repay setting up a product

template <typename T>
void MultiplyGroups(const ProductProblem p, const Broadcast& batch, int64_t begin, int64_t end) {
  using V = Vec<T>;
  const int64_t a_size = p.rows * p.terms, b_size = p.terms * p.columns, size = p.rows * p.columns;
  const int64_t a_row = p.transposed_a ? 1 : p.terms, a_term = p.transposed_a ? p.rows : 1;
  const int64_t b_column = p.transposed_b ? p.terms : 1, b_term = p.transposed_b ? 1 : p.columns;
  Scratch<T> storage;
  V* const a = reinterpret_cast<V*>(storage.Reserve((a_size + b_size + size) * kLanes<T>));
  V *const b = a + a_size, *const product = b + b_size;
  for (int64_t group = begin; group < end; ++group) {
    const LaneGroup<T> lanes(batch, group * kLanes<T>);
    lanes.Gather(p.a, 0, a_size, a), lanes.Gather(p.b, 1, b_size, b);
    for (int64_t i = 0; i < p.rows; ++i) {
      for (int64_t first = 0; first < p.columns; first += kSums) {
        const auto column = [&](int j) { return std::min(first + j, p.columns - 1); };
        V sums[kSums] = {};
        for (int64_t k = 0; k < p.terms; ++k) {
          Unroll<kSums>([&](auto j) NUMR_INLINE_LAMBDA {
            sums[j] += a[i * a_row + k * a_term] * b[k * b_term + column(j) * b_column];
          });
        }
        Unroll<kSums>([&](auto j)
                          NUMR_INLINE_LAMBDA { product[i * p.columns + column(j)] = sums[j]; });
      }
    }
    lanes.Scatter(product, size, p.product);
  }
}

template <typename T>
void MultiplyEach(const ProductProblem p, const Broadcast& batch, int64_t begin, int64_t end) {
  const Offsets a_rows = Progression(p.rows, p.transposed_a ? 1 : p.terms),
                product_rows = Progression(p.rows, p.columns);
  Offsets vectors = Progression(CeilDiv(p.columns, kLanes<T>), kLanes<T>);
  vectors.back() = p.columns - kLanes<T>;  // the last steps back to fit
  std::vector<Step> steps;
  for (int64_t k = 0; k < p.terms; ++k)
    steps.push_back({k * (p.transposed_a ? p.rows : 1), k * p.columns});
  Scratch<T> storage;
  T* const upright = storage.Reserve(p.transposed_b * p.terms * p.columns);
  for (int64_t item = begin; item < end; ++item) {
    const auto items = batch.Items(item);
    const T* const b = p.b.as<T>() + items[1] * p.terms * p.columns;
    if (p.transposed_b) Transpose(b, p.terms, p.columns, p.terms, upright, p.columns);
    Products<T>{p.a.as<T>() + items[0] * p.rows * p.terms,
                p.transposed_b ? upright : b,
                p.product.as<T>() + item * p.rows * p.columns,
                steps,
                p.rows,
                std::ssize(vectors),
                a_rows.data(),
                product_rows.data(),
                vectors.data(),
                vectors.data()}
        .Run();
  }
}

template <typename T>
void MultiplyAs(const ProductProblem& p, const Broadcast& batch, const Workers& workers) {
  if (p.columns >= kLanes<T> && p.rows * p.terms >= kLeastInPlace) {
    const int64_t cycles = p.rows * CeilDiv(p.columns, kLanes<T>) * (p.terms + 4);
    return ParallelRanges(
        workers.For(batch.size() * cycles), batch.size(), 1,
        [&](int64_t begin, int64_t end) { MultiplyEach<T>(p, batch, begin, end); });
  }
  const int64_t groups = CeilDiv(batch.size(), kLanes<T>);
  const int64_t cycles = p.rows * p.columns * (p.terms + 4) + 4 * p.terms * (p.rows + p.columns);
  ParallelRanges(workers.For(groups * cycles), groups, 1,
                 [&](int64_t begin, int64_t end) { MultiplyGroups<T>(p, batch, begin, end); });
}

}  // namespace

void MultiplySmall(const ProductProblem& problem, int float_bytes, const Broadcast& batch,
                   const Workers& workers) {
  if (batch.size() * problem.rows * problem.columns == 0) return;
  (float_bytes == 4 ? MultiplyAs<float> : MultiplyAs<double>)(problem, batch, workers);
}

}  // namespace numr
