// What the CPU's convolution kernels share.
#pragma once

#include "common/conv_problem.h"
#include "cpu/conv/wide.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace numr {

inline bool IsBFloat16(const View& view) { return view.dtype == kFloatDType<BFloat16>; }
inline bool IsAllBFloat16(const ConvProblem& p) {
  return IsBFloat16(p.x) && IsBFloat16(p.w) && IsBFloat16(p.y);
}

// Copies between any layouts. One side may be a narrow float if the other is float32, or if both
// are bfloat16.
void Copy(const View& from, const View& to, const Extents& extents);

void FillWithZeros(const View& to, const Extents& extents);

// `count` is a whole number of vectors. Multiplying by zero gives zero for exactly the finite
// values.
template <typename T>
bool AllFinite(const T* values, int64_t count) {
  Wide<T> zeros{};
  for (int64_t i = 0; i < count; i += kLanes<T>)
    zeros += Widened(Load(values + i)) * Vec<Real<T>>{};
  return Reduce(Rounded(zeros) != 0, std::bit_or<>()) == 0;
}

// Leaves the sum of each vector's lanes in its first.
template <typename T>
void AddUpLanes(T* sums, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes<T>) sums[i] = Reduce(Load(sums + i), std::plus<>());
}

// Rough, for deciding how many workers to use.
inline int64_t ConvCycles(const ConvGeometry& geometry) {
  return Volume(geometry.output()) * (geometry.in_channels * geometry.taps() + 16) / 16 +
         (Volume(geometry.input()) + Volume(geometry.weights())) / 4 + 3000;
}

}  // namespace numr
