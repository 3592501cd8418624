// LU, Cholesky and substitution on a matrix in registers. A team of kSize threads holds it, a row
// each, and a row or column that all need passes through shared memory. Rows never move: a swap
// only exchanges two threads' `position`s.
#pragma once

#include "cuda/solve/determinant.cuh"

namespace numr {

template <typename T, int kSize>
class Team {
 public:
  static constexpr int kPack = std::min<int>(kPackBytes / sizeof(T), kSize);
  static constexpr int kSides = 4;  // that are solved together, if there are several

  struct Shared {
    // Used in turn, which saves a barrier. The padding moves the next team to other banks.
    Pack<T, kPack> lines[2][kSize / kPack], padding;
    Pack<T, kSides> solved[2];
    struct {
      WideKey<T> size;
      int position;
    } pivots[kSize > kWarp ? 2 : 1];  // of each warp
  };

  NUMR_DEVICE explicit Team(Shared& shared) : shared_(shared) {}

  NUMR_DEVICE static int Member() { return threadIdx.x % kSize; }
  NUMR_DEVICE static void Sync() { kSize > kWarp ? __syncthreads() : __syncwarp(); }

  // Loads this thread's elements [begin, end), and perhaps their neighbours. The rest are zero.
  NUMR_DEVICE static void Load(T (&to)[kSize], const T* from, int step, int begin, int end,
                               bool packed) {
#pragma unroll
    for (T& element : to) element = 0;
    if (packed) {
#pragma unroll
      for (int j = 0; j < kSize; j += kPack) {
        if (j + kPack <= begin || j >= end) continue;
        const auto pack = *reinterpret_cast<const Pack<T, kPack>*>(from + j);
        for (int i = 0; i < kPack; ++i) to[j + i] = pack.at[i];
      }
    } else {
#pragma unroll
      for (int j = 0; j < kSize; ++j, from += step) {
        if (j >= begin && j < end) to[j] = *from;
      }
    }
  }

  NUMR_DEVICE void FindDiagonal() {
#pragma unroll
    for (int j = 0; j < kSize; ++j) diagonal = j == Member() ? row[j] : diagonal;
  }

  // A zero pivot leaves its column as it is, as in LAPACK.
  NUMR_DEVICE void FactorLu(int rows, int columns) {
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      if (k >= min(rows, columns)) break;
      const int pivot = Pivot(k, position >= k && position < rows);
      if (Member() == k) swap = pivot;
      position = position == pivot ? k : position == k ? pivot : position;
      auto* const line = shared_.lines[k % 2];
      if (position == k) {
        diagonal = row[k];
        ForEachPack(k, columns, [&](int pack) {
          Pack<T, kPack> part;
          for (int j = 0; j < kPack; ++j) part.at[j] = row[pack * kPack + j];
          line[pack] = part;
        });
      }
      Sync();
      if (position <= k || position >= rows) continue;
      const T divisor = line[k / kPack].at[k % kPack];
      Subtract(row[k] /= divisor == 0 ? 1 : divisor, line, k + 1, columns);
    }
  }

  // Turns the lower triangle into L, where a = LL', or into NaNs where there is none.
  NUMR_DEVICE void FactorCholesky(int n) {
    bool positive = true;
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      if (k >= n) break;
      auto* const line = shared_.lines[k % 2];
      line[Member() / kPack].at[Member() % kPack] = row[k];
      Sync();
      const T square = line[k / kPack].at[k % kPack];
      positive &= square > 0;
      if (Member() < k || Member() >= n) continue;
      const T root = sqrt(square), reciprocal = 1 / root;
      row[k] = Member() == k ? root : Divide(row[k], root, reciprocal);
      Subtract(Divide(row[k], root, reciprocal), line, k + 1, n);
    }
#pragma unroll
    for (int j = 0; j < kSize; ++j) row[j] = j > Member() ? 0 : positive ? row[j] : NAN;
  }

  // Overwrites b, this thread's row of some right sides, with the solution for one triangle.
  template <bool kLower, int kWidth>
  NUMR_DEVICE void Substitute(int n, bool unit_diagonal, T reciprocal, T (&b)[kWidth]) {
    const auto steps = [&](auto finish) {
#pragma unroll
      for (int step = 0; step < kSize; ++step) {
        const int k = kLower ? step : kSize - 1 - step;
        if (kLower && k >= n) break;
        if (k >= n) continue;
        auto& solved = reinterpret_cast<Pack<T, kWidth>&>(shared_.solved[k % 2]);
        Pack<T, kWidth> x;
        for (int j = 0; j < kWidth; ++j) x.at[j] = finish(b[j]);
        if (position == k) solved = x;
        Sync();
        x = solved;
        if (kLower ? position > k : position < k) {
          for (int j = 0; j < kWidth; ++j) b[j] -= row[k] * x.at[j];
        }
      }
      for (T& x : b) x = finish(x);
    };
    unit_diagonal ? steps([](T x) { return x; })
                  : steps([&](T x) { return Divide(x, diagonal, reciprocal); });
    Sync();
  }

  // After FactorLu. Every member gets it.
  NUMR_DEVICE ScaledProduct<T> Determinant() {
    auto product = ScaledProduct<T>::Of(swap == Member() ? diagonal : -diagonal)
                       .OverTeam(std::min(kSize, kWarp));
    if constexpr (kSize > kWarp) {
      __shared__ ScaledProduct<T> halves[2];
      if (Lane() == 0) halves[Warp()] = product;
      Sync();
      product = halves[0] * halves[1];
    }
    return product.Normalized();
  }

  T row[kSize];
  T diagonal = 1;
  int position = Member();
  int swap = Member();  // the row that step Member() swapped with

 private:
  // One correction makes the quotient as good as a division's, so whole numbers stay whole.
  NUMR_DEVICE static T Divide(T x, T divisor, T reciprocal) {
    const T estimate = x * reciprocal, error = fma(-estimate, divisor, x);
    return isfinite(error) ? fma(error, reciprocal, estimate) : estimate;
  }

  // Calls visit(pack) for the packs that hold columns [begin, end), and perhaps a few more.
  template <typename Visit>
  NUMR_DEVICE static void ForEachPack(int begin, int end, Visit visit) {
    constexpr int kUnchecked = 8;  // columns
#pragma unroll
    for (int pack = 0; pack < kSize / kPack; ++pack) {
      if (pack < begin / kPack) continue;
      if (pack * kPack % kUnchecked == 0 && pack * kPack > max(begin, kSize / 2) &&
          pack * kPack >= end)
        break;
      visit(pack);
    }
  }

  NUMR_DEVICE void Subtract(T factor, const Pack<T, kPack>* line, int begin, int end) {
    ForEachPack(begin, end, [&](int pack) {
      const Pack<T, kPack> part = line[pack];
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        if (pack * kPack + j >= begin) row[pack * kPack + j] -= factor * part.at[j];
      }
    });
  }

  template <typename Int>
  NUMR_DEVICE static Int Greatest(Int value) {
    if constexpr (kSize < kWarp) {
      for (int step = 1; step < kSize; step *= 2)
        value = max(value, __shfl_xor_sync(kAllLanes, value, step));
      return value;
    } else {
      return WarpMax(value);
    }
  }

  // The first candidate's position that has the greatest magnitude in column k.
  NUMR_DEVICE int Pivot(int k, bool is_candidate) {
    const WideKey<T> size = is_candidate ? Magnitude(row[k]) : -1;
    const WideKey<T> largest = Greatest(size);
    const int first = -Greatest(size == largest ? -position : -kSize);
    if constexpr (kSize > kWarp) {
      auto* const best = shared_.pivots;
      if (Lane() == 0) best[Warp()] = {largest, first};
      Sync();
      return best[0].size == best[1].size ? min(best[0].position, best[1].position)
                                          : best[best[1].size > best[0].size].position;
    }
    return first;
  }

  Shared& shared_;
};

}  // namespace numr
