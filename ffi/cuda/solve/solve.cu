// Chooses among the algorithms. Large matrices get ours only where nothing is factored and the
// right sides are few; the rest is cuSOLVER's and cuBLAS's work.
#include "cuda/solve/determinant.cuh"

namespace numr {
namespace {

constexpr int64_t kMostSides = 8;  // of a large matrix: each reads it again

// Each row of the result follows the swaps backwards to its source, and a team copies it.
template <typename T>
struct PermuteRows {
  static constexpr int kEach = 1;

  NUMR_DEVICE void operator()(int64_t thread) const {
    const int64_t target = thread >> team_bits, team = 1 << team_bits;
    const auto [item, own] = rows.Divide(target);
    const auto items = batch(item);
    const int32_t* const pivots = p.pivots.as<int32_t>() + items.of[2] * p.pivot_count;
    const int row = RowBeforeSwaps(pivots, p.pivot_count, p.rows, own, p.transposed);
    const T* const source = p.b.as<T>() + (items.of[1] * p.rows + row) * p.right_sides;
#pragma unroll 4
    for (int64_t j = thread & (team - 1); j < p.right_sides; j += team)
      p.x.as<T>()[target * p.right_sides + j] = __ldg(source + j);
  }

  SolveProblem p;
  DeviceBroadcast<> batch;
  Divisor<> rows;
  int team_bits;
};

template <typename T>
void Permute(const SolveProblem& p, const Broadcast& batch, const Workers& workers) {
  constexpr int64_t kMostSwaps = 1 << 14;  // the work grows with their square
  if (p.pivot_count > kMostSwaps || p.rows >> 31) throw Declined{"it has too many pivots"};
  const int team_bits =
      std::min(CeilLog2(p.right_sides), std::max(CeilLog2(kWarp), CeilLog2(p.right_sides / 64)));
  ForEach(workers, batch.size() * p.rows << team_bits, PermuteRows<T>{p, batch, p.rows, team_bits});
}

template <typename T>
__global__ void MultiplyDiagonals(SolveProblem p, const __grid_constant__ DeviceBroadcast<> batch,
                                  int64_t count, int team_bits) {
  const int64_t item = GridThread() >> team_bits, n = p.rows;
  const int team = 1 << team_bits, member = threadIdx.x & (team - 1);
  const auto items = batch(item);
  ScaledProduct<T> product{1, 0};
  for (int64_t k = member; k < n && item < count; k += team) {
    const T pivot = p.a.as<T>()[(items.of[0] * n + k) * n + k];
    const bool swapped = CheckedPivot(p.pivots.as<int32_t>()[items.of[2] * n + k], k, n) != k;
    product = (product * ScaledProduct<T>::Of(swapped ? -pivot : pivot)).Normalized();
  }
  product = product.OverTeam(team);
  if (member == 0 && item < count) product.WriteAsDeterminant(p, item);
}

// The swaps and the two triangles, each as a launch that works on the results of the one before.
template <typename T>
void ApplyFactors(const SolveProblem& p, const Broadcast& batch, const Workers& workers) {
  const Broadcast following = batch.WithOwnItems(1);
  SolveProblem step = p;
  if (p.transposed) {
    step.x = workers.Take(batch.size() * p.rows * p.right_sides, sizeof(T));
  } else {
    Permute<T>(step, batch, workers);
    step.b = step.x;
  }
  for (const bool is_first : {true, false}) {
    step.unit_diagonal = step.lower = is_first != p.transposed;
    SubstituteByBlocks<T>(step, is_first && p.transposed ? batch : following, workers);
    step.b = step.x;
  }
  step.x = p.x;
  if (p.transposed) Permute<T>(step, following, workers);
}

template <typename T>
void SolveAs(const SolveProblem& p, const Broadcast& batch, const Workers& workers) {
  if (p.method == p.kPermute) return Permute<T>(p, batch, workers);
  if (p.rows == 0 || (p.method == p.kFactored && !p.x)) {
    const int team_bits = std::min(CeilLog2(p.rows / 4), CeilLog2(kWarp));
    return workers.Launch(MultiplyDiagonals<T>, {CeilDiv(batch.size() << team_bits, kBlock)}, p,
                          batch, batch.size(), team_bits);
  }
  if (SolveSingly<T>(p, batch, workers)) return;
  if (std::max(p.rows, p.columns) <= kLargestInTeam<T>) return SolveInTeams<T>(p, batch, workers);
  if (p.method == p.kLu || p.method == p.kCholesky || !p.b)
    throw Declined{"cuSOLVER is faster at factoring a matrix this large"};
  if (batch.size() / batch.Extent(0) * p.right_sides > kMostSides)
    throw Declined{"cuBLAS is faster with this many right sides"};
  (p.method == p.kTriangular ? SubstituteByBlocks<T> : ApplyFactors<T>)(p, batch, workers);
}

}  // namespace

void Solve(const SolveProblem& problem, int float_bytes, const Broadcast& batch,
           const Workers& workers) {
  if (batch.size() == 0 || problem.has_no_results()) return;
  (float_bytes == 4 ? SolveAs<float> : SolveAs<double>)(problem, batch, workers);
}

void MultiplySmall(const ProductProblem&, int, const Broadcast&, const Workers&) {
  throw Declined{"XLA is as fast at small products on a GPU"};
}

}  // namespace numr
