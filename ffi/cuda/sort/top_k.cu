// Chooses how to find the top k: a whole sort, selection in a warp, or radix selection and a sort.
//
// Where k is a small part of a long row, one read finds the best of each group of elements. The top
// k all lie in the k best groups, so selection need only look at the groups' maxima, and then at
// those k groups. That costs the same whatever the data.
#include <limits>

#include "cuda/sort/sort.cuh"

namespace numr {
namespace {

constexpr int kItems = 16;  // loads in flight
constexpr int kLeastGroupBits = CeilLog2(kWarp), kMostGroupBits = CeilLog2(kWarp * kItems);

// Each warp takes kWarp * kItems elements of a contiguous row.
template <typename Key>
__global__ void __launch_bounds__(kBlock)
    MaximaAlongRows(const Key* input, AxisShape shape, Merit<Key> merit_of, int bits,
                    Divisor<> chunks, Key* maxima) {
  const auto [row, chunk] = chunks.Divide(GridThread() / kWarp);
  if (row >= shape.outer) return;
  const int64_t first = chunk * kWarp * kItems, groups = ((shape.length - 1) >> bits) + 1;
  const int count = std::min<int64_t>(shape.length - first, kWarp * kItems);
  input += row * shape.length + first + Lane();
  constexpr Key kWorst = std::numeric_limits<Key>::min();
  Key items[kItems];
#pragma unroll
  for (int j = 0; j < kItems; ++j)
    items[j] = j * kWarp < count - Lane() ? input[j * kWarp] : merit_of.BitsOf(kWorst);
  const int batch_bits = bits - kLeastGroupBits;
  WideKey<Key> greatest = kWorst, own = kWorst;
#pragma unroll
  for (int j = 0; j < kItems; ++j) {
    greatest = max(greatest, merit_of(items[j]));
    if ((j + 1) & ((1 << batch_bits) - 1)) continue;
    greatest = WarpMax(greatest);
    if (Lane() == j >> batch_bits) own = greatest;
    greatest = kWorst;
  }
  if (Lane() << bits < count) maxima[row * groups + (first >> bits) + Lane()] = own;
}

// Each thread takes a group of a row that is interleaved with others.
template <typename Key>
struct MaximaAcrossRows {
  static constexpr int kEach = 1;

  NUMR_DEVICE void operator()(int64_t i) const {
    const auto place = groups(i);
    const int64_t first = place.span << bits;
    const int count = std::min<int64_t>(shape.length - first, 1 << bits);
    const Key* const group = input + place.Start(shape) + first * shape.inner;
    WideKey<Key> greatest = std::numeric_limits<Key>::min();
#pragma unroll 8
    for (int j = 0; j < count; ++j) greatest = max(greatest, merit_of(group[j * shape.inner]));
    maxima[i] = greatest;
  }

  const Key* input;
  AxisShape shape;
  Merit<Key> merit_of;
  int bits;
  SpanOrder groups;
  Key* maxima;
};

// Finds the maxima. Returns the selection among them that will give the groups.
Selection ReduceToGroups(const SortProblem& problem, Groups& groups, const Workers& workers) {
  const AxisShape shape = problem.shape;
  // Then the maxima are about as many as the elements of k groups.
  const int bits =
      std::clamp(CeilLog2(shape.length / problem.keep) / 2, kLeastGroupBits, kMostGroupBits);
  const AxisShape reduced = shape.WithLength(CeilDiv(shape.length, 1 << bits));
  int32_t* const numbers = workers.Take<int32_t>(problem.output_shape().size());
  const Output maxima = workers.Take(reduced.size(), problem.dtype.bytes);
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    using Key = Signed<Bits>;
    const Key* const input = problem.input.as<Key>();
    const Merit<Key> merit(problem);
    if (shape.inner > 1) {
      return ForEach(
          workers, reduced.size(),
          MaximaAcrossRows<Key>{
              input, shape, merit, bits, {reduced.length, shape.inner}, maxima.as<Key>()});
    }
    const int64_t chunks = CeilDiv(shape.length, kWarp * kItems);
    workers.Launch(MaximaAlongRows<Key>, {CeilDiv(shape.outer * chunks * kWarp, kBlock)}, input,
                   shape, merit, bits, chunks, maxima.as<Key>());
  });
  groups = {numbers, problem.keep, bits};
  return {{{DType::kSigned, maxima.bytes},
           {true, true},
           reduced,
           problem.keep,
           maxima,
           {},
           Output::Of(numbers)}};
}

bool SuitsSort(AxisShape shape, int64_t k) {
  // A network costs less per element the shorter the row. A radix sort would take too much memory.
  if (shape.length > kLongestNetworkRow) return 4 * k > 3 * shape.length;
  return shape.length <= kWarp || 4 * k > shape.length || (k > kWarp && shape.length <= 2 * kBlock);
}

bool SuitsWarps(AxisShape shape, int64_t k) {
  // A warp alone reads slowly, so long rows must be many enough to keep the memory busy.
  constexpr int64_t kShort = 2048, kLong = 1 << 16, kManyRows = 2048;
  return k <= kWarp && shape.length <= (shape.rows() < kManyRows ? kShort : kLong);
}

bool SuitsGroups(AxisShape shape, int64_t k) {
  constexpr int64_t kLeastLength = 8192;  // below which the further launch costs more
  return shape.length >= kLeastLength && shape.length >= k << (kLeastGroupBits + 1);
}

}  // namespace

void TopK(const SortProblem& problem, const Workers& workers) {
  const AxisShape kept = problem.output_shape();
  if (kept.size() == 0) return;
  if (SuitsSort(problem.shape, problem.keep)) return Sort(problem, workers);
  if (SuitsWarps(problem.shape, problem.keep)) return WarpSelect(problem, workers);

  Selection selection{problem};
  std::optional<Selection> of_groups;
  if (SuitsGroups(problem.shape, problem.keep))
    of_groups = ReduceToGroups(problem, selection.groups, workers);
  selection.ranks = CanRank(selection);
  if (selection.ranks) return RadixSelect(of_groups, selection, workers);

  SortProblem ranking = problem, &found = selection.problem;
  ranking.shape = kept;
  ranking.input = found.values = workers.Take(kept.size(), problem.dtype.bytes);
  if (problem.indices) found.indices = workers.Take(kept.size(), sizeof(int32_t));
  RadixSelect(of_groups, selection, workers);
  SortWithLabels(ranking, found.indices.as<int32_t>(), workers);
}

}  // namespace numr
