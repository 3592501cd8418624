#include <numeric>

#include "checks.h"
#include "common/sort_problem.h"

namespace numr {
namespace {

// With `keep` below the length, this is top-k.
template <typename T>
void Check(AxisShape shape, int64_t keep, int64_t magnitude, const Workers& workers) {
  const bool top = keep < shape.length;
  const AxisShape kept = shape.WithLength(keep);
  std::vector<T> input = Random<T>(shape.size(), -magnitude, magnitude, 3), values(kept.size()),
                 values_alone(kept.size());
  std::vector<int32_t> indices(kept.size()), order(shape.length);
  SortProblem problem{DTypeFor<T>(),    {top, top},       shape, keep, Elements(input),
                      Elements(values), Elements(indices)};
  (top ? TopK : Sort)(problem, workers);
  problem.values = Elements(values_alone), problem.indices = {};
  (top ? TopK : Sort)(problem, workers);

  bool right = values == values_alone;
  for (int64_t row = 0; row < shape.rows(); ++row) {
    const auto at = [&](int64_t i) { return input[shape.RowStart(row) + i * shape.inner]; };
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int32_t a, int32_t b) { return top ? at(a) > at(b) : at(a) < at(b); });
    for (int64_t i = 0, place = kept.RowStart(row); i < keep; ++i, place += shape.inner)
      right &= indices[place] == order[i] && values[place] == at(order[i]);
  }
  Expect(right, top ? "top_k" : "sort",
         {sizeof(T), shape.outer, shape.length, shape.inner, keep, magnitude});
}

}  // namespace

void CheckSorting(const Workers& workers) {
  constexpr AxisShape kShapes[] = {{2, 11, 3},   {900, 45, 1},  {3, 1500, 1},
                                   {2, 33, 700}, {1, 1100, 70}, {1, 140'003, 1}};
  for (const AxisShape shape : kShapes) {
    for (const int64_t keep : {shape.length, shape.length / 100 + 3}) {
      Check<uint8_t>(shape, keep, 1000, workers);
      Check<int16_t>(shape, keep, 30'000, workers);
      Check<float>(shape, keep, 1 << 24, workers);
      Check<float>(shape, keep, 50, workers);
      Check<double>(shape, keep, int64_t{1} << 50, workers);
    }
  }
}

}  // namespace numr
