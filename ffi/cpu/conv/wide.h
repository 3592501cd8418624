// Converting bfloat16 in passes of its own can cost as much as a depthwise convolution. The forward
// kernels therefore also take it as their element type, and widen it in registers: a
// shift gives a vector's even lanes as float32, and a mask its odd ones.
#pragma once

#include "common/dtype.h"
#include "cpu/simd.h"

namespace numr {

using BFloat16 = uint16_t;
template <>
inline constexpr DType kFloatDType<BFloat16> = {DType::kFloat, 2, 0x7f80, 7};

struct EvenAndOdd {
  Vec<float> even, odd;

  NUMR_INLINE EvenAndOdd operator*(EvenAndOdd other) const {
    return {even * other.even, odd * other.odd};
  }
  NUMR_INLINE EvenAndOdd operator*(Vec<float> splat) const { return {even * splat, odd * splat}; }
  NUMR_INLINE EvenAndOdd& operator+=(EvenAndOdd other) {
    even += other.even, odd += other.odd;
    return *this;
  }
};

template <typename V>
NUMR_INLINE V Widened(V v) {
  return v;
}
NUMR_INLINE EvenAndOdd Widened(Vec<BFloat16> v) {
  const auto pairs = Vec<uint32_t>(v);
  return {Vec<float>(pairs << 16), Vec<float>(pairs & 0xffff'0000)};
}

template <typename V>
NUMR_INLINE V Rounded(V v) {
  return v;
}
// To nearest, ties to even. A NaN made from bfloat16s has no low bits that could carry.
NUMR_INLINE Vec<BFloat16> Rounded(EvenAndOdd v) {
  const auto upper_half = [](Vec<float> value) NUMR_INLINE_LAMBDA {
    const auto bits = Vec<uint32_t>(value);
    return bits + 0x7fff + (bits >> 16 & 1);
  };
  return Vec<BFloat16>(upper_half(v.even) >> 16 | (upper_half(v.odd) & 0xffff'0000));
}

// The arithmetic's type for elements of type T, and a vector of those elements in it.
template <typename T>
using Real = std::conditional_t<std::is_same_v<T, BFloat16>, float, T>;
template <typename T>
using Wide = decltype(Widened(Vec<T>{}));

template <typename T>
NUMR_INLINE Wide<T> WideSplat(Vec<Real<T>> splat) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {splat, splat};
  } else {
    return splat;
  }
}

}  // namespace numr
