// Substitution in a triangle of a team's matrix (team.cuh), for few right sides or for many.
#pragma once

#include "cuda/solve/team.cuh"

namespace numr {

// One right side, of which each thread has the element of its own row. Returns that of the
// solution. Warps take turns to solve their block of the diagonal, and pass its solution on.
template <bool kLower, typename T, int kSize>
NUMR_DEVICE T SubstituteTogether(Team<T, kSize>& team, int n, bool unit_diagonal, T b) {
  using Team = numr::Team<T, kSize>;
  const int own = team.Member(), row = min(own, n - 1);
  const Divider<T> divide = team.diagonal[row];
  const auto finished = [&] { return unit_diagonal ? b : divide(b); };
  const int warps = Team::kWarps > 1 ? (n + kWarp - 1) / kWarp : 1;
#pragma unroll 1
  for (int turn = 0; turn < warps; ++turn) {
    const int warp = kLower ? turn : warps - 1 - turn, begin = warp * kWarp;
    const int last = (min(n - begin, kWarp) - 1) / kQuad * kQuad;
    // Calls visit(k, this row's element k) for the block's columns, in the order of solving.
    const auto for_each_column = [&](auto visit) {
#pragma unroll 1
      for (int passed = 0; passed <= last; passed += kQuad) {
        const int first = begin + (kLower ? passed : last - passed);
        const auto quad = team.QuadAt(row, first);
#pragma unroll
        for (int step = 0; step < kQuad; ++step) {
          const int i = kLower ? step : kQuad - 1 - step;
          if (first + i < n) visit(first + i, quad.at[i]);
        }
      }
    };
    if (own / kWarp == warp) {
      for_each_column([&](int k, T element) {
        const T x = FromLane(finished(), k, Team::kLanes);
        if (kLower ? own > k : own < k) b -= element * x;
      });
      b = finished();
    }
    if constexpr (Team::kWarps > 1) {
      if (own / kWarp == warp && own < n) team.solved[own] = b;
      team.Sync();
      if (kLower ? own / kWarp > warp : own / kWarp < warp)
        for_each_column([&](int k, T element) { b -= element * team.solved[k]; });
    }
  }
  team.Sync();
  return b;
}

// A whole right side in one thread's registers, so that threads never wait for each other. It lies
// at one end of `x`, in whole quads: the front for a lower triangle, the back for an upper one.
// Solved quads are shifted in at the other end, where the other triangle expects them.
template <typename T, int kSize>
NUMR_DEVICE void SubstituteAlone(Team<T, kSize>& team, int n, bool lower, bool unit_diagonal,
                                 T (&x)[kSize]) {
  // Read backwards, an upper triangle is a lower one.
  const auto turn = [&] {
#pragma unroll
    for (int j = 0; j < kSize / 2; ++j) std::swap(x[j], x[kSize - 1 - j]);
  };
  const int last = (n - 1) / kQuad * kQuad, direction = lower ? 1 : -1;
  if (!lower) turn();
#pragma unroll 1
  for (int passed = 0; passed <= last; passed += kQuad) {
    const int first = lower ? passed : last - passed + kQuad - 1;
    T solved[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int k = first + direction * i;
      T b = x[i];
      for (int j = 0; j < i; ++j) b -= team.at[k][first + direction * j] * solved[j];
      solved[i] = k >= n ? 0 : unit_diagonal ? b : team.diagonal[k](b);
    }
#pragma unroll
    for (int j = 0; j < kSize; ++j) x[j] = j < kSize - kQuad ? x[j + kQuad] : solved[j % kQuad];
    if (!lower) std::swap(solved[0], solved[3]), std::swap(solved[1], solved[2]);
    const T* row = &team.at[first + direction * (kQuad - 1)][first & -kQuad];
    team.template ForEachQuad<1>(0, (last - passed) / kQuad, [&](int begin) {
      for (int i = begin; i < begin + kQuad; ++i) {
        const auto quad = *reinterpret_cast<const Pack<T, kQuad>*>(row += direction * team.kStride);
        for (int j = 0; j < kQuad; ++j) x[i] -= quad.at[j] * solved[j];
      }
    });
  }
  if (!lower) turn();
}

}  // namespace numr
