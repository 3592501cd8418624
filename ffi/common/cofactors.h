// The cofactors of a matrix without an inverse, from its LU factors. With d the diagonal of U,
//
//   adj(U)[i][j] = d[0..i) y[i] d(j..n)
//   y[j] = 1
//   y[i] = -sum over i < m <= j of u[i][m] d(i..m) y[m]
//
// where a range stands for its product. Nothing is divided, so zeros may lie anywhere in d. Then
// adj(A) = det(P) adj(U) inv(L) P.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace numr {

// `y` is scratch for n products, in the type with the widest exponent that the device has.
template <typename Factors, typename PivotOf, typename Cofactors, typename Wide>
constexpr void SingularCofactors(Factors lu, PivotOf pivot_of, int n, Cofactors cofactors,
                                 Wide* y) {
  using T = std::remove_reference_t<decltype(cofactors(0, 0))>;
  Wide sign = 1;
  for (int k = 0; k < n; ++k) sign *= pivot_of(k) == k ? 1 : -1;
  // Writes adj(U)' / scale, and returns the size of its largest element.
  const auto adjugate = [&](Wide scale) {
    Wide after = sign / scale, largest = 0;
    for (int j = n - 1; j >= 0; after *= lu(j, j), --j) {
      for (int i = 0; i < n; ++i) cofactors(j, i) = 0;
      if (after == 0) continue;
      for (int i = j; i >= 0; --i) {
        Wide sum = 0;
        for (int m = j; m > i; --m) sum = sum * lu(m, m) + lu(i, m) * y[m];
        y[i] = i == j ? 1 : -sum;
      }
      Wide before = 1;
      for (int i = 0; i <= j && before != 0; before *= lu(i, i), ++i) {
        const Wide value = before * y[i] * after;
        cofactors(j, i) = value;
        largest = std::max({largest, value, -value});
      }
    }
    return largest;
  };
  // An overflow must wait until the end, or inv(L) would turn it into NaNs.
  constexpr T kRoomy = std::numeric_limits<T>::max() / (1 << 20);
  const Wide excess = adjugate(1) / kRoomy;
  Wide scale = 1;
  while (scale < excess && excess < std::numeric_limits<Wide>::max()) scale *= 2;
  if (scale > 1) adjugate(scale);
  for (int k = n - 1; k > 0; --k) {
    bool any = false;
    for (int j = 0; j < n; ++j) any |= cofactors(k, j) != 0;
    for (int i = 0; any && i < k; ++i) {
      const T l = lu(k, i);
      for (int j = 0; j < n; ++j) cofactors(i, j) -= l * cofactors(k, j);
    }
  }
  for (int k = n; k-- > 0;) {
    for (int j = 0; j < n; ++j) std::swap(cofactors(k, j), cofactors(pivot_of(k), j));
  }
  for (int i = 0; scale > 1 && i < n; ++i) {
    for (int j = 0; j < n; ++j) cofactors(i, j) *= scale;
  }
}

}  // namespace numr
