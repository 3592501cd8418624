#pragma once

#include <limits>
#include <vector>

#include "common/cofactors.h"
#include "cpu/simd_intrinsics.h"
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
    Unroll<3>([&](auto) NUMR_INLINE_LAMBDA { x *= TakePower(left, left); });
    return x;
  }

  // Moves a power of two near the nth root out of the product, and returns it. The inverse of an
  // n x n matrix times that root of its determinant is independent of the matrix's scale.
  NUMR_INLINE V TakeRoot(int64_t n) {
    return TakePower(__builtin_convertvector(exponent() / T(n), Bits), exponent_);
  }

 private:
  using Int = IntegerOf<T>;
  using Bits = Vec<Int>;
  static constexpr int kShift = std::numeric_limits<T>::digits - 1;
  static constexpr Int kBias = std::numeric_limits<T>::max_exponent - 1, kField = 2 * kBias + 1;

  // The normal power of two nearest to 2^wanted. Its exponent is taken from `left`.
  NUMR_INLINE static V TakePower(Bits wanted, Bits& left) {
    const Bits part = Min(Max(wanted, Splat<Int>(1 - kBias)), Splat<Int>(kBias));
    left -= part;
    return V((part + kBias) << kShift);
  }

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

// Its product is the determinant. For a single matrix, every lane holds it.
template <typename T, typename S>
NUMR_INLINE Vec<T> SignedDiagonal(Matrix<const S> lu, const Pivot<S>* pivots, int64_t k) {
  return (pivots[k] == RowNumber<S>(k) ? lu(k, k) : -lu(k, k)) - Vec<T>{};
}

// Long double holds the products, where it has a wider exponent.
template <typename T, typename Element, typename PivotOf>
void SingularCofactors(Element lu, PivotOf pivot_of, int64_t n, T* cofactors) {
  std::vector<long double> scratch(n);
  SingularCofactors(
      lu, pivot_of, n, [=](int64_t i, int64_t j) -> T& { return cofactors[i * n + j]; },
      scratch.data());
}

// Writes what the problem wants of the first `count` lanes' determinants, as items from `first` on.
// The result is valid if it wants cofactors.
template <typename T, typename S>
NUMR_INLINE ScaledProduct<T> WriteDeterminants(const SolveProblem& p, Matrix<const S> lu,
                                               const Pivot<S>* pivots, int64_t n, int64_t first,
                                               int64_t count) {
  const auto write = [&](Output out, Vec<T> v) NUMR_INLINE_LAMBDA {
    if (count == kLanes<T>) return Store(out.as<T>() + first, v);
    for (int64_t i = 0; i < count; ++i) out.as<T>()[first + i] = v[i];
  };
  ScaledProduct<T> product;
  if (!p.mantissa && !p.exponent && !p.cofactors) {
    // Scaling is exact, so a plain product that never leaves the range has the same bits.
    Vec<T> plain = Splat(T{1}), least = plain;
#pragma GCC unroll 4
    for (int64_t k = 0; k < n; ++k)
      plain *= SignedDiagonal<T>(lu, pivots, k), least = Min(Abs(plain), least);
    const auto fine =
        (least >= std::numeric_limits<T>::min()) & (Abs(plain) <= std::numeric_limits<T>::max());
    using Bits = Vec<IntegerOf<T>>;
    if (!GreaterBits(Bits(fine), Bits{} - 1)) return write(p.determinant, plain), product;
  }
  for (int64_t k = 0; k < n; ++k) product.Multiply(SignedDiagonal<T>(lu, pivots, k));
  if (p.determinant) write(p.determinant, product.Times(Splat(T{1})) + 0);  // + 0 turns -0 into 0
  if (p.mantissa) write(p.mantissa, product.mantissa() + 0);
  if (p.exponent) write(p.exponent, product.exponent());
  return product;
}

}  // namespace numr
