// LU and Cholesky by a team (team.cuh). Each thread updates its row in registers, with a line that
// all read from the shared matrix: the pivot's row, or for Cholesky its column.
#pragma once

#include "cuda/solve/team.cuh"

namespace numr {

// The elimination for element `step` of the first quad. The last step shifts that quad out.
template <typename T, int kSize>
NUMR_DEVICE void Subtract(T (&row)[kSize], int step, T factor, const Pack<T, kQuad>& first,
                          const T* line, int quads) {
  const int shift = step == kQuad - 1 ? kQuad : 0;
#pragma unroll
  for (int i = step + 1; i < kQuad; ++i) row[i] -= factor * first.at[i];
  Team<T, kSize>::ForEachQuad(1, quads, [&](int j) {
    const auto quad = *reinterpret_cast<const Pack<T, kQuad>*>(line + j);
    for (int i = 0; i < kQuad; ++i) row[j + i - shift] = row[j + i] - factor * quad.at[i];
  });
}

// Overwrites the matrix with its factors. Rows do not move meanwhile: a swap only exchanges two
// threads' positions. A zero pivot leaves its column as it is, as in LAPACK.
template <typename T, int kSize>
class LuFactoring {
 public:
  using Team = numr::Team<T, kSize>;

  NUMR_DEVICE LuFactoring(Team& team, int rows, int columns)
      : team_(team), rows_(rows), quads_(QuadsIn(columns)) {
    const int steps = min(rows, columns);
    T row[kSize] = {};
    if (Team::Member() < rows) team.Load(row, Team::Member(), quads_);
#pragma unroll 1
    for (int first = 0, quads = quads_; first < steps; first += kQuad, --quads) {
#pragma unroll
      for (int step = 0; step < kQuad; ++step) {
        const int k = first + step;
        if (k >= steps) break;
        const int rank = Pivot(row[step], position_ >= k && position_ < rows);
        const int pivot = uint32_t(rank) / kRanks, holder = uint32_t(rank) % kRanks;
        if (Team::Member() == k) swap_ = pivot;
        position_ = position_ == pivot ? k : position_ == k ? pivot : position_;
        if (position_ == k) team.Store(row, Team::Member(), first, quads);
        Team::Sync();
        if (position_ <= k || position_ >= rows) continue;
        const auto near = team.QuadAt(holder, first);
        row[step] /= near.at[step] == 0 ? 1 : near.at[step];
        if (step == kQuad - 1 || k == steps - 1) team.StoreQuad(row, Team::Member(), first);
        Subtract(row, step, row[step], near, team.at[holder] + first, quads);
      }
    }
  }

  // The row that step Member() swapped with.
  NUMR_DEVICE int swap() const { return swap_; }

  // Every member gets it, before PlaceRows.
  NUMR_DEVICE ScaledProduct<T> Determinant() const {
    const T pivot = Team::Member() < rows_ ? team_.at[Team::Member()][position_] : 1;
    auto product = ScaledProduct<T>::Of(swap_ == Team::Member() ? pivot : -pivot)
                       .OverTeam(Team::kLanes)
                       .Normalized();
    if constexpr (Team::kWarps > 1) {
      if (Lane() == 0) team_.products[Warp()] = product;
      Team::Sync();
      product = {1, 0};
      for (const auto& part : team_.products) product = product * part;
    }
    return product.Normalized();
  }

  // Moves each row to its position, and notes in `order` where it came from.
  NUMR_DEVICE void PlaceRows() const {
    T row[kSize] = {};
    const bool moves = position_ != Team::Member();
    if (moves) team_.Load(row, Team::Member(), quads_);
    Team::Sync();
    if (moves) team_.Store(row, position_, 0, quads_);
    if (Team::Member() < rows_) team_.order[position_] = Team::Member();
    Team::Sync();
  }

 private:
  static constexpr int kRanks = 256;  // a rank is a position times this, plus its member

  template <typename Int>
  NUMR_DEVICE static Int Greatest(Int value) {
    if constexpr (Team::kLanes < kWarp) {
      for (int step = 1; step < Team::kLanes; step *= 2)
        value = max(value, __shfl_xor_sync(kAllLanes, value, step));
      return value;
    } else {
      return WarpMax(value);
    }
  }

  // The rank of the first candidate of the greatest magnitude.
  NUMR_DEVICE int Pivot(T value, bool is_candidate) const {
    const WideKey<T> size = is_candidate ? Magnitude(value) : -1;
    typename Team::Candidate best{Greatest(size)};
    best.rank =
        -Greatest(size == best.size ? -(position_ * kRanks + Team::Member()) : -kRanks * kRanks);
    if constexpr (Team::kWarps > 1) {
      if (Lane() == 0) team_.candidates[Warp()] = best;
      Team::Sync();
      for (const auto other : team_.candidates) {
        if (other.size > best.size || (other.size == best.size && other.rank < best.rank))
          best = other;
      }
    }
    return best.rank;
  }

  Team& team_;
  const int rows_, quads_;
  int position_ = Team::Member(), swap_ = Team::Member();
};

// Writes L, where a = LL', or a triangle of NaNs where there is none. `factor` may be null.
//
// Column k of the reduced matrix is kept in row k of the shared one, and is divided by the root of
// its diagonal only on the way out.
template <typename T, int kSize>
NUMR_DEVICE void FactorCholesky(Team<T, kSize>& team, int n, bool symmetrize, T* factor) {
  const int own = team.Member();
  // No row of this warp reaches beyond these.
  const int own_quads = QuadsIn(min(n, (own | (kWarp - 1)) + 1));
  T row[kSize] = {};
  if (own < n) team.Load(row, own, own_quads);
  if (own < n && symmetrize) {
    team.ForEachQuad(0, own_quads, [&](int first) {
      for (int j = first; j < first + kQuad; ++j)
        row[j] = j < own ? (row[j] + team.at[j][own]) / 2 : row[j];
    });
  }
  team.Sync();
#pragma unroll 1
  for (int first = 0, quads = own_quads; first < n; first += kQuad, --quads) {
#pragma unroll
    for (int step = 0; step < kQuad; ++step) {
      const int k = first + step;
      if (k >= n) break;
      if (k <= own && own < n) team.at[k][own] = row[step];
      team.Sync();
      if (own <= k || own >= n) continue;
      const auto near = team.QuadAt(k, first);
      Subtract(row, step, row[step] / near.at[step], near, team.at[k] + first, quads);
    }
  }
  const T square = own < n ? team.at[own][own] : 1;
  const T root = team.Any(!(square > 0)) ? NAN : sqrt(square);
  const auto divide = Divider<T>::By(root);
  if (!factor || own >= n) return;
  for (int first = 0; first < n; first += kQuad) {
    const auto quad = team.QuadAt(own, first);
#pragma unroll
    for (int step = 0; step < kQuad; ++step) {
      const int i = first + step;
      if (i < n) factor[i * n + own] = i < own ? 0 : i == own ? root : divide(quad.at[step]);
    }
  }
}

}  // namespace numr
