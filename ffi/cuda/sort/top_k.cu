// Chooses how to find the top k: selection in a team of lanes or a warp, a whole sort, or radix
// selection and a sort.
//
// Where k is a small part of a long row, one read finds the best of each group of elements. The top
// k all lie in the k best groups, so selection need only look at the groups' maxima, and then at
// those k groups. That costs the same whatever the data.
#include <limits>

#include "cuda/sort/sort.cuh"
#include "cuda/transpose.cuh"

namespace numr {
namespace {

constexpr int kItems = 16;  // loads in flight
constexpr int kLeastGroupBits = CeilLog2(kWarp), kMostGroupBits = CeilLog2(kWarp * kItems);
constexpr int64_t kLeastGroupedLength = 8192;  // below which the further launch costs more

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
    items[j] = j * kWarp < count - Lane() ? input[j * kWarp] : merit_of.worst_bits();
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

bool SuitsWarps(AxisShape shape, int64_t k) {
  // A warp alone reads slowly, so long rows must be contiguous, and many enough to keep the memory
  // busy.
  constexpr int64_t kShort = 2048, kManyRows = 2048;
  const bool streams = shape.rows() >= kManyRows && shape.inner == 1;
  return k <= kWarp && shape.length <= (streams ? kLongestTeamRow : kShort);
}

// A team pays for each element, more for wide keys and a large k. A warp pays for each row.
bool SuitsTeams(const SortProblem& problem) {
  constexpr int64_t kShortRowBytes = 512, kLongestWithNarrowKeys = 2048;
  const AxisShape shape = problem.shape;
  const int bytes = problem.dtype.bytes;
  if (problem.keep > MostHeldByLane(bytes)) return false;
  if (shape.inner > 1) return shape.length < kLeastGroupedLength;
  return (problem.keep <= 2 && SuitsWarps(shape, problem.keep)) ||
         shape.length <= (bytes < 4 ? kLongestWithNarrowKeys : kShortRowBytes / bytes);
}

bool SuitsSort(const SortProblem& problem) {
  const int64_t length = problem.shape.length, k = problem.keep, bytes = problem.dtype.bytes;
  // A radix sort of the whole would take too much memory.
  if (length > kLongestNetworkRow) return 4 * k > 3 * length;
  if (k <= kWarp) return 4 * k > length;
  // Radix selection costs a row as much as this many slots of a network on narrow keys.
  constexpr int kSlotsPerSelection = 1536;
  const int spared = (1 << CeilLog2(length)) - (1 << CeilLog2(k));
  return spared * (bytes < 4 ? 1 : bytes) < kSlotsPerSelection;
}

bool SuitsGroups(AxisShape shape, int64_t k) {
  return shape.length >= kLeastGroupedLength && shape.length >= k << (kLeastGroupBits + 1);
}

// Selection reads a row several times, which wastes most of each sector if rows are interleaved.
bool SuitsTransposing(const SortProblem& problem) {
  constexpr int64_t kLeastSize = 1 << 21;  // below which three more launches cost more
  constexpr int kSparseBits = 9;  // with k this far below the length, the groups are little to read
  const AxisShape shape = problem.shape;
  // The workspace's bound must cover the copy, three sets of results, and an eighth for counts.
  const int unpaid =
      3 * (problem.dtype.bytes + 4) - 2 * (problem.values.bytes + problem.indices.bytes);
  const bool fits = 8 * problem.keep * unpaid <= 7 * shape.length * problem.dtype.bytes;
  return shape.inner > 1 && shape.size() >= kLeastSize && fits &&
         !SuitsGroups(shape, problem.keep << (kSparseBits - kLeastGroupBits - 1));
}

void TopKTransposed(const SortProblem& problem, const Workers& workers) {
  const AxisShape shape = problem.shape, kept{shape.outer, shape.inner, problem.keep};
  const Output input = workers.Take(shape.size(), problem.dtype.bytes);
  SortProblem turned = problem;
  turned.shape = {shape.rows(), shape.length, 1}, turned.input = input;
  if (problem.values) turned.values = workers.Take(kept.size(), problem.values.bytes);
  if (problem.indices) turned.indices = workers.Take(kept.size(), problem.indices.bytes);
  Transpose(shape, problem.input, input, workers);
  TopK(turned, workers);
  if (problem.values) Transpose(kept, turned.values, problem.values, workers);
  if (problem.indices) Transpose(kept, turned.indices, problem.indices, workers);
}

}  // namespace

void TopK(const SortProblem& problem, const Workers& workers) {
  const AxisShape kept = problem.output_shape();
  if (kept.size() == 0) return;
  if (SuitsTeams(problem)) return TeamSelect(problem, workers);
  if (SuitsSort(problem)) return Sort(problem, workers);
  if (SuitsTransposing(problem)) return TopKTransposed(problem, workers);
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
  SortWithLabels(ranking, found.indices.as<int32_t>(), {}, workers);
}

}  // namespace numr
