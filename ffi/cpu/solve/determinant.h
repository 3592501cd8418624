#pragma once

#include <limits>
#include <vector>

#include "cpu/solve/elimination.h"

namespace numr {

// A product per lane, kept as mantissa * 2^exponent so that it cannot overflow on the way.
template <typename T>
class ScaledProduct {
 public:
  using V = Vec<T>;

  NUMR_INLINE void Multiply(V factor) { mantissa_ = Normalize(mantissa_ * Normalize(factor)); }

  V mantissa() const { return mantissa_; }
  V exponent() const { return __builtin_convertvector(exponent_, V); }

  // The product times x. Three factors cover every exponent whose result is not 0 or infinite.
  NUMR_INLINE V Times(V x) const {
    x *= mantissa_;
    Bits left = exponent_;
    Unroll<3>([&](auto) NUMR_INLINE_LAMBDA {
      const Bits part = Min(Max(left, Splat<Int>(1 - kBias)), Splat<Int>(kBias));
      x *= V((part + kBias) << kShift);
      left -= part;
    });
    return x;
  }

 private:
  using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  using Bits = Vec<Int>;
  static constexpr int kShift = std::numeric_limits<T>::digits - 1;
  static constexpr Int kBias = std::numeric_limits<T>::max_exponent - 1, kField = 2 * kBias + 1;

  // Moves x's exponent into exponent_, unless x is zero, infinite or NaN.
  NUMR_INLINE V Normalize(V x) {
    const Bits field = Bits(Vec<Unsigned<Int>>(x) >> kShift) & kField;
    const Bits exponent = (field - kBias) & (field != 0) & (field != kField);
    exponent_ += exponent;
    return V(Bits(x) - (exponent << kShift));
  }

  V mantissa_ = Splat(T{1});
  Bits exponent_{};
};

// From an LU factorisation. For a single matrix, every lane holds the result.
template <typename T, typename S>
NUMR_INLINE ScaledProduct<T> Determinant(Matrix<const S> lu, const Pivot<S>* pivots, int64_t n) {
  ScaledProduct<T> product;
  for (int64_t k = 0; k < n; ++k) {
    const S factor = pivots[k] == RowNumber<S>(k) ? lu(k, k) : -lu(k, k);
    product.Multiply(factor - Vec<T>{});
  }
  return product;
}

// The cofactors of a matrix that has no inverse, from its LU factorisation. With d the diagonal of
// U,
//
//   adj(U)[i][j] = d[0..i) y[i] d(j..n),   y[j] = 1,   y[i] = -sum over i < m <= j of u[i][m]
//   d(i..m) y[m],
//
// where a range stands for its product. Nothing is divided, so zeros may lie anywhere in d. The
// wide exponent of long double holds the products. Then adj(A) = det(P) adj(U) inv(L) P.
template <typename T, typename Element, typename PivotOf>
void SingularCofactors(Element lu, PivotOf pivot_of, int64_t n, T* cofactors) {
  std::vector<long double> y(n), before(n + 1, 1);
  for (int64_t k = 0; k < n; ++k) before[0] *= pivot_of(k) == k ? 1 : -1;
  for (int64_t k = 0; k < n; ++k) before[k + 1] = before[k] * lu(k, k);
  std::fill_n(cofactors, n * n, T{});
  long double after = 1;
  for (int64_t j = n - 1; j >= 0 && after != 0; after *= lu(j, j), --j) {
    for (int64_t i = j; i >= 0; --i) {
      long double sum = 0;
      for (int64_t m = j; m > i; --m) sum = sum * lu(m, m) + lu(i, m) * y[m];
      y[i] = i == j ? 1 : -sum;
      cofactors[j * n + i] = before[i] * y[i] * after;
    }
  }
  for (int64_t k = n - 1; k > 0; --k) {
    T* const row = cofactors + k * n;
    if (std::all_of(row, row + n, [](T x) { return x == 0; })) continue;
    for (int64_t i = 0; i < k; ++i) {
      const T l = lu(k, i);
      for (int64_t j = 0; j < n; ++j) cofactors[i * n + j] -= l * row[j];
    }
  }
  for (int64_t k = n; k-- > 0;) SwapRows<T>(cofactors, n, 0, n, n, k, pivot_of(k));
}

// Writes the first `count` lanes as items from `first` on.
template <typename T>
NUMR_INLINE void WriteDeterminants(const SolveProblem& p, const ScaledProduct<T>& product,
                                   int64_t first, int64_t count) {
  const auto write = [&](Output out, Vec<T> v) NUMR_INLINE_LAMBDA {
    if (count == kLanes<T>) return Store(out.as<T>() + first, v);
    for (int64_t i = 0; i < count; ++i) out.as<T>()[first + i] = v[i];
  };
  if (p.determinant) write(p.determinant, product.Times(Splat(T{1})) + 0);  // + 0 turns -0 into 0
  if (p.mantissa) write(p.mantissa, product.mantissa() + 0);
  if (p.exponent) write(p.exponent, product.exponent());
}

}  // namespace numr
