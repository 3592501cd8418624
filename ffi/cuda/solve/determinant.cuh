#pragma once

#include "cuda/solve/solve.cuh"

namespace numr {

// mantissa * 2^exponent, which cannot overflow on the way.
template <typename T>
struct ScaledProduct {
  NUMR_DEVICE static ScaledProduct Of(T value, int exponent = 0) {
    int own;
    const T mantissa = frexp(value, &own);
    return {mantissa, exponent + own};
  }

  // Each product may halve the mantissa, so after some dozens it must be Normalized.
  NUMR_DEVICE ScaledProduct operator*(ScaledProduct other) const {
    return {mantissa * other.mantissa, exponent + other.exponent};
  }
  NUMR_DEVICE ScaledProduct Normalized() const { return Of(mantissa, exponent); }
  NUMR_DEVICE T Times(T x) const { return ldexp(x * mantissa, exponent); }

  // The product over each aligned team of lanes.
  NUMR_DEVICE ScaledProduct OverTeam(int lanes) const {
    ScaledProduct product = *this;
    for (int step = 1; step < lanes; step *= 2) {
      product = product * ScaledProduct{__shfl_xor_sync(kAllLanes, product.mantissa, step),
                                        __shfl_xor_sync(kAllLanes, product.exponent, step)};
    }
    return product;
  }

  NUMR_DEVICE void WriteAsDeterminant(const SolveProblem& p, int64_t item) const {
    if (p.determinant) p.determinant.as<T>()[item] = Times(1) + 0;  // + 0 turns -0 into 0
    if (!p.mantissa && !p.exponent) return;
    const ScaledProduct normal = Normalized();
    if (p.mantissa) p.mantissa.as<T>()[item] = 2 * normal.mantissa + 0;  // in [1, 2), as on the CPU
    if (p.exponent) p.exponent.as<T>()[item] = normal.exponent - 1;
  }

  T mantissa;
  int exponent;
};

}  // namespace numr
