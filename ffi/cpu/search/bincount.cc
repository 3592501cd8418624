// Ids are clamped to bins a block at a time, and tallied (tally.h). Where the bins outnumber the
// ids, private tables would cost more than the counting. Each worker then owns a range of the
// output, reads all the ids, and adds those that fall in its range, in input order. Additions
// to one crowded bin would wait for each other, so such a bin is summed apart, by vectors.
#include <bit>
#include <limits>

#include "common/search_problems.h"
#include "cpu/parallel.h"
#include "cpu/search/compact.h"
#include "cpu/search/tally.h"

namespace numr {
namespace {

constexpr int64_t kCyclesPerId = 2;

constexpr int64_t kMostOwners = 8;  // each repeats the reading
// float32 weights are summed in float64 while the table still fits the nearer caches. With few
// bins, each takes so many terms that float32 would lose several digits.
constexpr int64_t kMostWidenedBins = 16384;

template <typename Id>
void ClampIds(const Id* ids, int64_t count, uint32_t dropped, uint32_t* bins) {
  using Wide = std::conditional_t<sizeof(Id) < 4, int32_t, Id>;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) bins[i] = Min(Max(Wide(ids[i]), Wide{0}), Wide(dropped));
}

// A bin that three successive ids near the start fall in, or else `dropped`.
int32_t FindCrowdedBin(BinSource source, int64_t length, uint32_t dropped) {
  uint32_t bins[kBinBlock];
  const int64_t count = std::min(length, kBinBlock);
  source(0, count, bins);
  for (int64_t i = 2; i < count; ++i) {
    if (bins[i] == bins[i - 1] && bins[i] == bins[i - 2]) return bins[i];
  }
  return dropped;
}

template <typename Sum, typename Total, typename Weights>
void AddByOwners(BinSource source, Weights weights, int64_t length, int32_t bins, Total* totals,
                 Workers workers) {
  const int32_t crowded = FindCrowdedBin(source, length, bins);
  Sum crowded_sum = 0;
  const Chunks owned{bins, std::min<int64_t>(workers.count(), kMostOwners)};
  ParallelFor(workers, owned.count, [&](int64_t owner, int) {
    const int32_t low = owned.Begin(owner), high = owned.Begin(owner + 1);
    // Its neighbours tend to be crowded too, so the farthest owner has time for it.
    const bool sums_crowded = crowded < bins && owner == (crowded < bins / 2 ? owned.count - 1 : 0);
    std::fill(totals + low, totals + high, Total{});
    for (int64_t first = 0; first < length; first += kPositionBlock) {
      int32_t block[kPositionBlock];
      const int64_t count = std::min(kPositionBlock, length - first);
      source(first, count, reinterpret_cast<uint32_t*>(block));
      if (sums_crowded) {
        Sum sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = 0; i < count; ++i) {
          using Bits = Unsigned<IntegerOf<Sum>>;  // a mask, or the compiler branches
          const Bits weight = std::bit_cast<Bits>(Sum(weights[first + i]));
          sum += std::bit_cast<Sum>(weight & -Bits(block[i] == crowded));
        }
        crowded_sum += sum;
      }
      const auto is_owned = TestElements(block, [=](const int32_t* at) {
        const Vec<int32_t> bin = Load(at) == crowded ? -1 : Load(at);
        return GreaterBits(bin, Splat(low - 1)) & GreaterBits(Splat(high), bin);
      });
      CompactRange(is_owned, 0, count, 0, count,
                   [&](int64_t, int64_t found, int64_t base, const int32_t* at) {
                     AddToBins<1>(
                         found, [&](int64_t i) { return block[base + at[i]]; },
                         [&](int64_t i) { return weights[first + base + at[i]]; }, totals);
                   });
    }
  });
  if (crowded < bins) totals[crowded] = crowded_sum;
}

template <typename Sum, typename Total, bool kWeighted>
void BincountAs(const BincountProblem& problem, const Broadcast& batch, Workers workers) {
  const int64_t length = problem.length, bins = problem.bins;
  const int64_t row_bytes =
      length * (problem.ids.bytes + problem.weights.bytes) + bins * sizeof(Total);
  const auto body = [&](Tally<Sum>& tally, int64_t row, Workers within) {
    const auto items = batch.Items(row);
    const auto source = [&](int64_t begin, int64_t count, uint32_t* out) {
      VisitInteger(problem.id_dtype, [&]<typename Id>() {
        ClampIds(problem.ids.as<Id>() + items[0] * length + begin, count, bins, out);
      });
    };
    std::conditional_t<kWeighted, const Total*, Ones> weights{};
    if constexpr (kWeighted) weights = problem.weights.as<Total>() + items[1] * length;
    Total* const totals = problem.totals.as<Total>() + row * bins;
    if (bins <= length) {
      tally.Run(source, weights, length, bins, totals, 2 * row_bytes, within);
    } else {
      AddByOwners<Sum>(source, weights, length, bins, totals, within);
    }
  };
  ParallelRows<Tally<Sum>>(workers, batch.size(), kCyclesPerId * length + bins / 2 + 100, body);
}

}  // namespace

void Bincount(const BincountProblem& problem, const Broadcast& batch, const Workers& workers) {
  if (problem.bins == 0) return;
  // Integer sums are unsigned, so that they wrap as XLA's do.
  const bool wide = problem.dtype.bytes == 8;
  const bool many = problem.length > std::numeric_limits<uint32_t>::max();
  const bool widen = problem.bins <= kMostWidenedBins;
  const auto run =
      !problem.weights ? (!wide  ? BincountAs<uint32_t, uint32_t, false>
                          : many ? BincountAs<uint64_t, uint64_t, false>
                                 : BincountAs<uint32_t, uint64_t, false>)
      : !problem.dtype.is_float()
          ? (wide ? BincountAs<uint64_t, uint64_t, true> : BincountAs<uint32_t, uint32_t, true>)
      : wide  ? BincountAs<double, double, true>
      : widen ? BincountAs<double, float, true>
              : BincountAs<float, float, true>;
  run(problem, batch, workers);
}

}  // namespace numr
