// Compaction (compact.h) finds the flat positions. Each block of them is unravelled into
// coordinates while it is in the cache.
#include <variant>

#include "common/search_problems.h"
#include "cpu/fill.h"
#include "cpu/parallel.h"
#include "cpu/search/compact.h"
#include "cpu/search/unravel.h"

namespace numr {
namespace {

template <typename Int, typename Index>
void NonzeroRow(const NonzeroProblem& problem, const Broadcast& batch, int64_t row,
                Workers workers) {
  const auto items = batch.Items(row);
  const Coordinates out = problem.coordinates;
  const int64_t rank = out.axes.size(), first = row * problem.size;
  const auto take = [&](int64_t at, int64_t count, int64_t base, const int32_t* offsets) {
    Index block[kPositionBlock];
    const bool flat = rank == 1 && out.axes[0];
    Index* const positions = flat ? out.axes[0].as<Index>() + first + at : block;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) positions[i] = Index(base) + offsets[i];
    if (!flat)
      Unravel(positions, count, problem.extents.as<Index>() + items[1] * rank, out, first + at);
  };
  const auto test = TestNonzero<Int>(problem.input.as<Int>() + items[0] * problem.length,
                                     problem.dtype.nonzero_bits());
  const int64_t count = Compact(test, problem.length, problem.size, workers, take);
  if (problem.counts) problem.counts.as<Index>()[row] = count;
  for (int64_t axis = 0; axis < rank && problem.pad && count < problem.size; ++axis) {
    if (!out.axes[axis]) continue;
    ParallelFill(out.axes[axis].as<Index>() + (first + count) * out.stride, problem.size - count,
                 problem.fills.as<Index>()[items[2] * rank + axis], workers, out.stride);
  }
}

}  // namespace

void Nonzero(const NonzeroProblem& problem, const Broadcast& batch, const Workers& workers) {
  const int64_t cycles = problem.length * problem.dtype.bytes / 8 +
                         problem.size * problem.coordinates.axes.size() / 2 + 100;
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    VisitIndex(problem.extents.bytes, [&]<typename Index>() {
      ParallelRows<std::monostate>(workers, batch.size(), cycles,
                                   [&](auto, int64_t row, Workers within) {
                                     NonzeroRow<Signed<Bits>, Index>(problem, batch, row, within);
                                   });
    });
  });
}

}  // namespace numr
