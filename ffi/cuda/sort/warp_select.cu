// Top-k for a small k: a warp reads a row in order, and holds the best so far, one per lane,
// sorted. Few elements are good enough to be inserted, because a sample first gives a floor: the
// kth greatest of the lanes' maxima. The sample takes in the row's end, so ascending rows are no
// worse.
#include <limits>

#include "cuda/sort/sort.cuh"

namespace numr {
namespace {

constexpr int kItems = 8;          // loads in flight
constexpr int kSampledChunks = 4;  // of kItems elements per lane

template <typename Key, bool kLeading>
__global__ void __launch_bounds__(kBlock)
    SelectInWarps(SortProblem p, Merit<Key> merit_of, Divisor<> inner) {
  using Wide = WideKey<Key>;
  constexpr Wide kWorst = std::numeric_limits<Wide>::min();
  constexpr int kChunk = kItems * kWarp;
  const int64_t row = GridThread() / kWarp, step = kLeading ? p.shape.inner : 1;
  if (row >= p.shape.rows()) return;
  const auto [outer, column] = kLeading ? inner.Divide(row) : Divisor<>::Result{row, 0};
  const Key* const input = p.input.as<Key>() + outer * p.shape.slab() + column + Lane() * step;
  const int length = p.shape.length, k = p.keep;

  Wide merits[kItems];
  const auto load = [&](int first) {
    Key bits[kItems];
#pragma unroll
    for (int j = 0; j < kItems; ++j) {
      bits[j] = j * kWarp < length - first - Lane() ? input[(first + j * kWarp) * step]
                                                    : merit_of.worst_bits();
    }
#pragma unroll
    for (int j = 0; j < kItems; ++j) merits[j] = merit_of(bits[j]);
  };

  Wide greatest = kWorst, floor = kWorst;
  // Chunks may overlap. They start at whole warps, so no element counts in two lanes.
  const int warps = (length - 1) / kWarp + 1, stride = max(warps / kSampledChunks, kItems);
  for (int first = warps - kItems + stride; first > 0;) {  // it ends with the first chunk loaded
    first = std::max(first - stride, 0);
    load(first * kWarp);
    for (const Wide merit : merits) greatest = max(greatest, merit);
  }
  for (int found = 0; found < k;) {
    floor = WarpMax(greatest);
    found += __popc(Ballot(greatest == floor));
    if (greatest == floor) greatest = kWorst;
  }

  // Missing elements are as bad as any and come last, so they never displace a real one.
  Wide best = kWorst, kth = kWorst;
  int best_position = -1, held = 0;
  for (int first = 0; first < length; first += kChunk) {
    if (first > 0) load(first);
#pragma unroll
    for (int j = 0; j < kItems; ++j) {
      for (uint32_t lanes = Ballot(held < k ? merits[j] >= floor : merits[j] > kth); lanes;) {
        const int lane = __ffs(lanes) - 1;
        const Wide merit = FromLane(merits[j], lane);
        const int place = __popc(Ballot(Lane() < held && best >= merit));
        const Wide above = __shfl_up_sync(kAllLanes, best, 1);
        const int above_position = __shfl_up_sync(kAllLanes, best_position, 1);
        if (Lane() > place) best = above, best_position = above_position;
        if (Lane() == place) best = merit, best_position = first + j * kWarp + lane;
        lanes &= lanes - 1;
        if (++held >= k) {
          kth = FromLane(best, k - 1);
          lanes &= Ballot(merits[j] > kth);
        }
      }
    }
  }
  if (Lane() >= k) return;
  const int64_t at = (outer * k + Lane()) * step + column;
  if (p.values) p.values.as<Key>()[at] = merit_of.BitsOf(best);
  if (p.indices) p.indices.as<int32_t>()[at] = best_position;
}

}  // namespace

void WarpSelect(const SortProblem& problem, const Workers& workers) {
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    using Key = Signed<Bits>;
    workers.Launch(problem.shape.inner > 1 ? SelectInWarps<Key, true> : SelectInWarps<Key, false>,
                   {CeilDiv(problem.shape.rows() * kWarp, kBlock)}, problem, Merit<Key>(problem),
                   problem.shape.inner);
  });
}

}  // namespace numr
