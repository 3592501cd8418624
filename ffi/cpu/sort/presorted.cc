#include "cpu/sort/presorted.h"

#include <atomic>

#include "cpu/simd_intrinsics.h"

namespace numr {
namespace {

// Whether `holds(element, next)`, a test on vectors, is true of all neighbours. `length` must
// exceed the number of lanes.
template <typename Int, typename Test>
bool AllNeighbours(const Int* row, int64_t length, Test holds, Workers workers) {
  constexpr int64_t kBlock = 8 * kLanes<Int>;  // between looks at the verdict
  std::atomic<bool> all = true;
  const auto check = [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end && all.load(std::memory_order_relaxed);
         first += kBlock) {
      Vec<Int> passed = Splat(Int{-1});
      for (int64_t i = first; i < first + kBlock; i += kLanes<Int>) {
        const Int* const at = row + std::min(i, length - 1 - kLanes<Int>);
        passed &= holds(Load(at), Load(at + 1));
      }
      if (GreaterBits(passed, Splat(Int{-1}))) all = false;
    }
  };
  check(0, 1);  // before any thread is woken
  if (all) ParallelRanges(workers, length, kBlock, check);
  return all;
}

template <typename Int>
bool SortAs(const SortProblem& problem, Workers workers) {
  const Int* const row = problem.input.as<Int>();
  const int64_t length = problem.shape.length;
  if (length <= kLanes<Int>) return false;
  const KeyOrder<Int> key(problem.dtype, problem.order);
  // Reversal also reverses ties, which goes unseen only in the values of identical elements.
  const Int identical_may_swap = problem.indices ? 0 : -1;
  const auto rises = [=](Vec<Int> a, Vec<Int> b) { return key(a) <= key(b); };
  const auto falls = [=](Vec<Int> a, Vec<Int> b) {
    return (key(a) > key(b)) | ((a == b) & identical_may_swap);
  };
  const bool forward = AllNeighbours(row, length, rises, workers);
  if (!forward && !AllNeighbours(row, length, falls, workers)) return false;

  ParallelRanges(workers, problem.keep, 1024, [&](int64_t begin, int64_t end) {
    if (Int* const values = problem.values.as<Int>()) {
      forward ? std::copy(row + begin, row + end, values + begin)
              : std::reverse_copy(row + length - end, row + length - begin, values + begin);
    }
    if (!problem.indices) return;
    VisitIndex(problem.indices.bytes, [&]<typename SignedIndex>() {
      using Index = Unsigned<SignedIndex>;
      Index index = forward ? begin : length - 1 - begin, *const indices =
                                                              problem.indices.as<Index>();
      const Index step = forward ? 1 : -1;
      for (Index* at = indices + begin; at < indices + end; index += step) *at++ = index;
    });
  });
  return true;
}

}  // namespace

bool SortIfPresorted(const SortProblem& problem, Workers workers) {
  workers = workers.For(problem.shape.length * problem.dtype.bytes / 8);
  return VisitWidth(problem.dtype.bytes,
                    [&]<typename Bits>() { return SortAs<Signed<Bits>>(problem, workers); });
}

}  // namespace numr
