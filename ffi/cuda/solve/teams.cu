// Small matrices go through all their stages in registers, a team of threads to each
// (elimination.cuh).
//
// Items that share a matrix count as more right sides of it. Those are cut into pieces, each of
// which is a task that factors the matrix for itself; a piece is wide enough for that to cost
// little.
#include "common/cofactors.h"
#include "cuda/solve/elimination.cuh"

namespace numr {
namespace {

constexpr int BlockFor(int size) { return size > kWarp ? size : 4 * kWarp; }

struct Tasks {
  int64_t count, run, sides;  // `run` items share a matrix, and have `sides` right sides in all
  Divisor<> pieces, sides_each;
  int width;                // of a piece
  bool packed_a, packed_b;  // whether rows can be moved 16 bytes at a time
  DeviceBroadcast<> batch;
};

// For matrices that need SingularCofactors.
template <typename T, int kSize>
struct Rescue {
  double scratch[kSize];
  T lu[kSize][kSize + 1];
  int pivots[kSize];
  int needed;
};

template <typename T, int kSize>
class Task {
 public:
  using Team = numr::Team<T, kSize>;

  // Spare teams repeat the last task without writing, so that all take part in the shuffles.
  NUMR_DEVICE Task(const SolveProblem& p, const Tasks& tasks, Team::Shared& shared)
      : p_(p),
        tasks_(tasks),
        team_(shared),
        n_(p.rows),
        writes_(GridThread() / kSize < tasks.count && Team::Member() < n_) {
    item_ = std::min(GridThread() / kSize, tasks.count - 1);
    if (tasks.pieces.value() > 1) {
      const auto [matrix, piece] = tasks.pieces.Divide(item_);
      item_ = matrix, first_side_ = piece * tasks.width;
    }
    items_ = tasks.batch(item_ *= tasks.run);
  }

  NUMR_DEVICE void Cholesky() {
    LoadMatrix(team_.row, false, 0, Team::Member() + 1);
    if (p_.symmetrize) {
      const T* column = Matrix() + Team::Member();
#pragma unroll
      for (int j = 0; j < kSize; ++j, column += n_) {
        if (j < Team::Member() && Team::Member() < n_) team_.row[j] = (team_.row[j] + *column) / 2;
      }
    }
    team_.FactorCholesky(n_);
    StoreFactors();
  }

  NUMR_DEVICE void Solve() {
    const bool factors = p_.method == p_.kLu, alone = p_.method == p_.kTriangular,
               lower = p_.lower != p_.transposed;
    LoadMatrix(team_.row, p_.transposed && !factors, alone && !lower ? Team::Member() : 0,
               alone && lower ? Team::Member() + 1 : int(p_.columns));
    ScaledProduct<T> determinant{};
    if (factors) {
      team_.FactorLu(n_, p_.columns);
      if (p_.factors) StoreFactors();
      const int steps = std::min(p_.rows, p_.columns);
      if (p_.new_pivots && writes_ && Team::Member() < steps)
        p_.new_pivots.as<int32_t>()[item_ * steps + Team::Member()] = team_.swap;
      if (p_.wants_determinant()) {
        determinant = team_.Determinant();
        if (writes_ && Team::Member() == 0) determinant.WriteAsDeterminant(p_, item_);
      }
    } else {
      team_.FindDiagonal();
    }
    if (!p_.x) return;

    // The rows of b and x that this thread has.
    int source = Team::Member(), target = team_.position;
    if (p_.method == p_.kFactored) {
      const int32_t* const pivots = p_.pivots.as<int32_t>() + items_.of[2] * n_;
      const int row = RowBeforeSwaps(pivots, n_, n_, Team::Member(), false);
      source = p_.transposed ? source : row, target = p_.transposed ? row : target;
    }
    const bool finite = tasks_.width == 1 ? SolveSides<1>(source, target, determinant)
                                          : SolveSides<Team::kSides>(source, target, determinant);
    if (p_.cofactors) RescueCofactors(!finite && isfinite(determinant.mantissa));
  }

 private:
  NUMR_DEVICE const T* Matrix() const {
    return p_.a.as<T>() + items_.of[0] * (n_ * int(p_.columns));
  }

  NUMR_DEVICE void LoadMatrix(T (&row)[kSize], bool transposed, int begin, int end) const {
    const int columns = p_.columns;
    Team::Load(row, Matrix() + Team::Member() * (transposed ? 1 : columns),
               transposed ? columns : 1, begin, Team::Member() < n_ ? end : 0,
               tasks_.packed_a && !transposed);
  }

  NUMR_DEVICE void StoreFactors() const {
    const int columns = p_.columns;
    T* const to = p_.factors.as<T>() + (item_ * n_ + team_.position) * columns;
    if (!writes_) return;
#pragma unroll
    for (int j = 0; j < kSize; j += Team::kPack) {
      Pack<T, Team::kPack> pack;
      for (int i = 0; i < Team::kPack; ++i) pack.at[i] = team_.row[j + i];
      StorePack(pack, to + j, 1, columns - j, tasks_.packed_a);
    }
  }

  template <int kCount>
  NUMR_DEVICE static void StorePack(Pack<T, kCount> pack, T* to, int step, int count, bool packed) {
    if (packed && count >= kCount) {
      *reinterpret_cast<Pack<T, kCount>*>(to) = pack;
      return;
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if (j < count) to[j * step] = pack.at[j];
    }
  }

  // Returns whether this thread's results are all finite, if they are cofactors.
  template <int kWidth>
  NUMR_DEVICE bool SolveSides(int source, int target, ScaledProduct<T> determinant) {
    const bool alone = p_.method == p_.kTriangular, lower = p_.lower != p_.transposed;
    const bool has_transposed_factors = p_.method == p_.kFactored && p_.transposed;
    constexpr int kLeastExponent = std::numeric_limits<T>::min_exponent;
    // With a root of the determinant on the right side, the solution does not depend on a's scale.
    const int root =
        p_.cofactors ? min(max(determinant.exponent / n_, kLeastExponent), -kLeastExponent) : 0;
    determinant.exponent -= root;
    const T reciprocal = 1 / team_.diagonal, one = p_.cofactors ? ldexp(T{1}, root) : 1;
    const int64_t sides = p_.right_sides, size = n_ * sides;
    const T* const b = p_.b.as<T>() + items_.of[1] * size + source * sides;
    const bool stores_transposed = p_.method == p_.kLu && p_.transposed;
    T* const x = p_.x.as<T>() + item_ * size + target * (stores_transposed ? 1 : sides);
    const auto offset = [&](int64_t side) {
      if (tasks_.run == 1) return side;
      const auto [item, column] = tasks_.sides_each.Divide(side);
      return item * size + column;
    };
    bool finite = true;
#pragma unroll 1
    for (int done = 0; done < tasks_.width; done += kWidth) {
      const int64_t first = first_side_ + done;
      const int count = Team::Member() < n_ ? std::min<int64_t>(tasks_.sides - first, kWidth) : 0;
      const bool packed = kWidth > 1 && tasks_.packed_b && !stores_transposed;
      Pack<T, kWidth> values;
      if (p_.b && packed && count == kWidth) {
        values = *reinterpret_cast<const Pack<T, kWidth>*>(b + offset(first));
      } else {
#pragma unroll
        for (int j = 0; j < kWidth; ++j)
          values.at[j] = p_.b && j < count ? b[offset(first + j)] : first + j == source ? one : 0;
      }
      if (!alone || lower)
        team_.template Substitute<true>(n_, alone ? p_.unit_diagonal : !has_transposed_factors,
                                        reciprocal, values.at);
      if (!alone || !lower)
        team_.template Substitute<false>(n_, alone ? p_.unit_diagonal : has_transposed_factors,
                                         reciprocal, values.at);
      if (p_.cofactors) {
#pragma unroll
        for (int j = 0; j < kWidth; ++j)
          finite &= j >= count || isfinite(values.at[j]),
              values.at[j] = determinant.Times(values.at[j]);
      }
      if (!writes_) continue;
      if (packed || tasks_.run == 1) {
        StorePack(values, x + offset(first) * (stores_transposed ? n_ : 1),
                  stores_transposed ? n_ : 1, count, packed);
      } else {
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          if (j < count) x[offset(first + j)] = values.at[j];
        }
      }
    }
    return finite;
  }

  NUMR_DEVICE void RescueCofactors(bool needed) {
    if (!(kSize > kWarp ? __syncthreads_or(needed) : __any_sync(kAllLanes, needed))) return;
    auto& rescue = DynamicShared<Rescue<T, kSize>>()[threadIdx.x / kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j) rescue.lu[team_.position][j] = team_.row[j];
    rescue.pivots[Team::Member()] = team_.swap;
    if (Team::Member() == 0) rescue.needed = 0;
    Team::Sync();
    if (needed) atomicOr(&rescue.needed, 1);
    Team::Sync();
    if (Team::Member() > 0 || !writes_ || !rescue.needed) return;
    T* const x = p_.x.as<T>() + item_ * n_ * n_;
    SingularCofactors([&](int i, int j) { return rescue.lu[i][j]; },
                      [&](int k) { return rescue.pivots[k]; }, n_,
                      [&](int i, int j) -> T& { return x[i * n_ + j]; }, rescue.scratch);
  }

  const SolveProblem& p_;
  const Tasks& tasks_;
  Team team_;
  const int n_;
  const bool writes_;
  int64_t item_, first_side_ = 0;
  DeviceBroadcast<>::Items items_;
};

// Leaves each thread about 56 registers besides its row.
template <typename T, int kSize>
constexpr int kLeastResident =
    65536 / BlockFor(kSize) / (kSize * sizeof(T) / 4 + 56 + 4 * sizeof(T) - 16);

template <typename T, int kSize, bool kCholesky>
__global__ void __launch_bounds__(BlockFor(kSize), kLeastResident<T, kSize>)
    SolveTasks(const __grid_constant__ SolveProblem p, const __grid_constant__ Tasks tasks) {
  __shared__ typename Team<T, kSize>::Shared shared[BlockFor(kSize) / kSize];
  Task<T, kSize> task(p, tasks, shared[threadIdx.x / kSize]);
  kCholesky ? task.Cholesky() : task.Solve();
}

template <typename T, int kSize = 2>
void Launch(const SolveProblem& p, Tasks tasks, const Workers& workers) {
  if constexpr (kSize < kLargestInRegisters) {
    if (std::max(p.rows, p.columns) > kSize) return Launch<T, 2 * kSize>(p, tasks, workers);
  }
  constexpr int kThreads = BlockFor(kSize);
  tasks.packed_a = p.columns % Team<T, kSize>::kPack == 0 && IsPackAligned(p.a.data) &&
                   IsPackAligned(p.factors.data);
  tasks.packed_b = p.right_sides % Team<T, kSize>::kSides == 0 && IsPackAligned(p.b.data) &&
                   IsPackAligned(p.x.data);
  workers.Launch(p.method == p.kCholesky ? SolveTasks<T, kSize, true> : SolveTasks<T, kSize, false>,
                 {CeilDiv(tasks.count * kSize, kThreads), kThreads,
                  p.cofactors * int64_t{kThreads / kSize * sizeof(Rescue<T, kSize>)}},
                 p, tasks);
}

}  // namespace

template <typename T>
void SolveInTeams(const SolveProblem& p, const Broadcast& batch, const Workers& workers) {
  constexpr int64_t kLeastPiece = 16, kSides = Team<T, 2>::kSides;
  const int64_t run = p.b ? batch.Run(1) : 1, sides = p.x ? run * p.right_sides : 0;
  const int64_t even = CeilDiv(sides, std::max<int64_t>(sides / std::max(p.rows, kLeastPiece), 1));
  const int64_t width = sides > 1 ? RoundUp(even, kSides) : 1,
                pieces = std::max<int64_t>(CeilDiv(sides, width), 1);
  Launch<T>(p,
            {batch.size() / run * pieces, run, sides, pieces, p.right_sides, int(width), false,
             false, batch},
            workers);
}

template void SolveInTeams<float>(const SolveProblem&, const Broadcast&, const Workers&);
template void SolveInTeams<double>(const SolveProblem&, const Broadcast&, const Workers&);

}  // namespace numr
