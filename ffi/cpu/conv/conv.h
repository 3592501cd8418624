// What the CPU's convolution kernels share.
#pragma once

#include "common/conv_problem.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace numr {

// Copies between any layouts. One side may be a narrow float if the other is float32.
void Copy(const View& from, const View& to, const Extents& extents);

void FillWithZeros(const View& to, const Extents& extents);

// `count` is a whole number of vectors. Multiplying by zero gives zero for exactly the finite
// values.
template <typename T>
bool AllFinite(const T* values, int64_t count) {
  Vec<T> zeros{};
  for (int64_t i = 0; i < count; i += kLanes<T>) zeros += Load(values + i) * 0;
  return Reduce(zeros, std::plus<>()) == 0;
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
