// Small matrices go through all their stages in shared memory, a team of threads to each
// (team.cuh).
//
// Items that share a matrix count as more right sides of it. Those are cut into pieces, with a side
// for each thread. A piece is a task that factors the matrix for itself, which costs less than
// solving the piece.
#include "common/cofactors.h"
#include "cuda/solve/elimination.cuh"
#include "cuda/solve/team_substitution.cuh"

namespace numr {
namespace {

constexpr int kMostSidesTogether = 2;  // more are solved sooner by a thread each

template <typename T, int kSize>
constexpr int kBlockThreads = kSize > kWarp ? Team<T, kSize>::kThreads : 2 * kWarp;

struct Tasks {
  int64_t count, run, sides;  // `run` items share a matrix, and have `sides` right sides in all
  Divisor<> pieces, sides_each;
  DeviceBroadcast<> batch;
};

template <typename T, int kSize>
class Task {
 public:
  using Team = numr::Team<T, kSize>;

  // Spare teams repeat the last task without writing, so that all take part in the shuffles.
  NUMR_DEVICE Task(const SolveProblem& p, const Tasks& tasks, Team& team)
      : p_(p),
        tasks_(tasks),
        team_(team),
        n_(p.rows),
        writes_(GridThread() / Team::kThreads < tasks.count) {
    item_ = std::min(GridThread() / Team::kThreads, tasks.count - 1);
    if (tasks.pieces.value() > 1) {
      const auto [matrix, piece] = tasks.pieces.Divide(item_);
      item_ = matrix, first_side_ = piece * kSize;
    }
    items_ = tasks.batch(item_ *= tasks.run);
  }

  NUMR_DEVICE void Cholesky() {
    Fetch(p_.symmetrize ? Team::kWhole : Team::kLower, false);
    FactorCholesky(team_, n_, p_.symmetrize,
                   writes_ ? p_.factors.as<T>() + item_ * (n_ * n_) : nullptr);
  }

  template <bool kOnlySubstitutes>
  NUMR_DEVICE void Solve() {
    const int own = Team::Member();
    Fetch(p_.method != p_.kTriangular ? Team::kWhole
          : p_.lower                  ? Team::kLower
                                      : Team::kUpper,
          p_.transposed && p_.method != p_.kLu);
    if (!kOnlySubstitutes && p_.method == p_.kLu) Factor();
    if (!p_.x) return;
    if (own < n_) {
      if (p_.method != p_.kLu) {
        team_.order[own] = RowBeforeSwaps(p_.pivots.as<int32_t>() + items_.of[2] * n_,
                                          p_.method == p_.kFactored ? n_ : 0, n_, own, false);
      }
      team_.diagonal[own] = Divider<T>::By(team_.at[own][own]);
    }
    Team::Sync();
    if (!kOnlySubstitutes && (tasks_.sides > kMostSidesTogether || !p_.b)) return SolveAlone();
    for (int side = 0; side < tasks_.sides; ++side) SolveTogether(side);
  }

 private:
  NUMR_DEVICE void Fetch(Team::Part part, bool transposed) {
    team_.Fetch(p_.a.as<T>() + items_.of[0] * (n_ * int(p_.columns)), n_, p_.columns, part,
                transposed);
  }

  NUMR_DEVICE void Factor() {
    const int own = Team::Member(), columns = p_.columns, steps = min(n_, columns);
    const LuFactoring<T, kSize> lu(team_, n_, columns);
    swap_ = lu.swap();
    if (p_.new_pivots && writes_ && own < steps)
      p_.new_pivots.as<int32_t>()[item_ * steps + own] = swap_;
    if (p_.wants_determinant()) {
      determinant_ = lu.Determinant();
      if (writes_ && own == 0) determinant_.WriteAsDeterminant(p_, item_);
    }
    if (p_.factors || p_.x) lu.PlaceRows();
    if (!p_.factors || !writes_ || own >= columns) return;
    T* const factors = p_.factors.as<T>() + item_ * (n_ * columns) + own;
#pragma unroll 4
    for (int i = 0; i < n_; ++i) factors[i * columns] = team_.at[i][own];
  }

  // Where a right side starts, from the first of the items that share the matrix.
  NUMR_DEVICE int64_t Offset(int64_t side) const {
    const auto [item, column] = tasks_.sides_each.Divide(side);
    return item * n_ * p_.right_sides + column;
  }
  NUMR_DEVICE const T* B() const { return p_.b.as<T>() + items_.of[1] * n_ * p_.right_sides; }
  NUMR_DEVICE T* X() const { return p_.x.as<T>() + item_ * n_ * p_.right_sides; }

  // The rows of b and x that a row of the matrix stands for. Transposed factors swap those of x.
  NUMR_DEVICE bool swaps_last() const { return p_.method == p_.kFactored && p_.transposed; }
  NUMR_DEVICE int Source(int row) const { return swaps_last() ? row : team_.order[row]; }
  NUMR_DEVICE int Target(int row) const { return swaps_last() ? team_.order[row] : row; }

  NUMR_DEVICE bool has_triangle(bool lower) const {
    return p_.method != p_.kTriangular || lower == (p_.lower != p_.transposed);
  }
  NUMR_DEVICE bool has_unit_diagonal(bool lower) const {
    return p_.method == p_.kTriangular ? p_.unit_diagonal : lower != swaps_last();
  }

  NUMR_DEVICE void SolveTogether(int side) const {
    const int row = min(Team::Member(), n_ - 1);
    T x = B()[Offset(side) + Source(row) * p_.right_sides];
    if (has_triangle(true)) x = SubstituteTogether<true>(team_, n_, has_unit_diagonal(true), x);
    if (has_triangle(false)) x = SubstituteTogether<false>(team_, n_, has_unit_diagonal(false), x);
    if (writes_ && Team::Member() < n_) X()[Offset(side) + Target(row) * p_.right_sides] = x;
  }

  NUMR_DEVICE void SolveAlone() const {
    constexpr int kLeastExponent = std::numeric_limits<T>::min_exponent;
    // With a root of the determinant on the right side, the solution does not depend on a's scale.
    const int root =
        p_.cofactors ? min(max(determinant_.exponent / n_, kLeastExponent), -kLeastExponent) : 0;
    const int own = Team::Member(), sides = std::min<int64_t>(tasks_.sides - first_side_, kSize);
    const int back = (kSize - n_) / kQuad * kQuad;
    if (own < kSize)
      team_.sources[own] = Source(min(max(own - (has_triangle(true) ? 0 : back), 0), n_ - 1));
    Team::Sync();
    T x[kSize] = {};
    if (own < sides) {
      const T *const b = B() + Offset(first_side_ + own), one = ldexp(T{1}, root);
      const auto read = [&](auto element) {
#pragma unroll
        for (int j = 0; j < kSize; ++j) x[j] = element(team_.sources[j]);
      };
      p_.b ? read([&](uint32_t row) { return b[row * p_.right_sides]; })
           : read([&](int row) { return row == own ? one : 0; });
#pragma unroll 1
      for (int upper = 0; upper < 2; ++upper) {
        if (has_triangle(!upper)) SubstituteAlone(team_, n_, !upper, has_unit_diagonal(!upper), x);
      }
    }
    bool overflowed = false;
    if (p_.cofactors) {
      team_.template ForEachQuad<1>(0, QuadsIn(n_), [&](int first) {
        for (int j = first; j < first + kQuad; ++j) overflowed |= !isfinite(x[j]);
      });
      overflowed = Team::Any(overflowed && isfinite(determinant_.mantissa));
    }
    // The solutions take the matrix's place, so that they can leave in the order of memory.
    Team::Sync();
    if (own < sides && !overflowed) team_.Store(x, own, 0, Team::kQuads);
    if (own < n_ && overflowed) team_.order[own] = swap_;
    Team::Sync();
    if (!writes_) return;
    if (overflowed) return RescueCofactors();
    WriteSolutions(sides, has_triangle(false) ? 0 : back,
                   {determinant_.mantissa, determinant_.exponent - root});
  }

  NUMR_DEVICE void WriteSolutions(int sides, int first_column, ScaledProduct<T> scale) const {
    const int own = Team::Member();
    const auto finished = [&](T x) { return p_.cofactors ? scale.Times(x) : x; };
    if (p_.right_sides == 1 || (p_.method == p_.kLu && p_.transposed)) {
      if (own >= n_) return;
      T* const x = X() + first_side_ * n_ + Target(own);
#pragma unroll 4
      for (int side = 0; side < sides; ++side)
        x[side * n_] = finished(team_.at[side][first_column + own]);
    } else if (own < sides) {
      T* const x = X() + Offset(first_side_ + own);
      for (int first = 0; first < n_; first += kQuad) {
        const auto quad = team_.QuadAt(own, first_column + first);
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          if (first + i < n_) x[Target(first + i) * p_.right_sides] = finished(quad.at[i]);
        }
      }
    }
  }

  NUMR_DEVICE void RescueCofactors() const {
    if (Team::Member() > 0) return;
    SingularCofactors([&](int i, int j) { return team_.at[i][j]; },
                      [&](int k) { return team_.order[k]; }, n_,
                      [&](int i, int j) -> T& { return X()[i * n_ + j]; }, team_.scratch);
  }

  const SolveProblem& p_;
  const Tasks& tasks_;
  Team& team_;
  const int n_;
  const bool writes_;
  int64_t item_, first_side_ = 0;
  DeviceBroadcast<>::Items items_;
  int swap_ = 0;
  ScaledProduct<T> determinant_{1, 0};
};

// Substituting a few sides mostly waits for memory and shuffles. In a kernel of its own it keeps no
// row in registers, so that more teams can wait at once.
enum class Job { kCholesky, kFewSubstitutions, kOther };

// Leaves each thread about 56 registers besides any row.
template <typename T, int kSize, Job kJob>
constexpr int kLeastResident = std::max<int>(
    65536 / kBlockThreads<T, kSize> /
        ((kJob != Job::kFewSubstitutions) * kSize * sizeof(T) / 4 + 40 + 4 * sizeof(T)),
    1);

template <typename T, int kSize, Job kJob>
__global__ void __launch_bounds__(kBlockThreads<T, kSize>, kLeastResident<T, kSize, kJob>)
    SolveTasks(const __grid_constant__ SolveProblem p, const __grid_constant__ Tasks tasks) {
  using Team = numr::Team<T, kSize>;
  Task<T, kSize> task(p, tasks,
                      DynamicShared<Team>()[kSize > kWarp ? 0 : threadIdx.x / Team::kThreads]);
  kJob == Job::kCholesky ? task.Cholesky() : task.template Solve<kJob == Job::kFewSubstitutions>();
}

// The sizes are 4, 8, 16, 24, 32, 48, 64, 96 and 128.
template <typename T, int kSize = kQuad>
void Launch(const SolveProblem& p, const Broadcast& batch, const Workers& workers) {
  if constexpr (kSize < kLargestInTeam<T>) {
    constexpr int kNext = kSize < 16 ? 2 * kSize : kSize + std::bit_floor<unsigned>(kSize) / 2;
    if (std::max(p.rows, p.columns) > kSize) return Launch<T, kNext>(p, batch, workers);
  }
  using Team = numr::Team<T, kSize>;
  constexpr int kTeams = kBlockThreads<T, kSize> / Team::kThreads;
  static_assert(kTeams * sizeof(Team) <= kPortableSharedBytes);
  const int64_t run = p.b ? batch.Run(1) : 1, sides = p.x ? run * p.right_sides : 0;
  const int64_t pieces = std::max<int64_t>(CeilDiv(sides, kSize), 1);
  const Tasks tasks{batch.size() / run * pieces, run, sides, pieces, p.right_sides, batch};
  const bool substitutes = p.method != p.kLu && p.b && sides <= kMostSidesTogether;
  workers.Launch(p.method == p.kCholesky ? SolveTasks<T, kSize, Job::kCholesky>
                 : substitutes           ? SolveTasks<T, kSize, Job::kFewSubstitutions>
                                         : SolveTasks<T, kSize, Job::kOther>,
                 {CeilDiv(tasks.count, kTeams), kBlockThreads<T, kSize>, kTeams * sizeof(Team)}, p,
                 tasks);
}

}  // namespace

template <typename T>
void SolveInTeams(const SolveProblem& p, const Broadcast& batch, const Workers& workers) {
  Launch<T>(p, batch, workers);
}

template void SolveInTeams<float>(const SolveProblem&, const Broadcast&, const Workers&);
template void SolveInTeams<double>(const SolveProblem&, const Broadcast&, const Workers&);

}  // namespace numr
