// LU, Cholesky and substitution for one matrix of medium or large size. What they write is
// row-major with rows a PaddedStride apart. They may overwrite the padding, which must be
// initialised.
#pragma once

#include "common/shapes.h"
#include "cpu/memory.h"
#include "cpu/solve/elimination.h"

namespace numr {

template <typename T>
inline constexpr int64_t kLine = kCacheLineBytes / sizeof(T);

// An odd number of cache lines, so that rows do not compete for the same cache sets.
template <typename T>
constexpr int64_t PaddedStride(int64_t columns) {
  return (CeilDiv(columns, kLine<T>) | 1) * kLine<T>;
}

template <typename T>
void BlockedLu(T* a, int64_t rows, int64_t columns, int32_t* pivots, Workers workers);

// Reads the upper triangle, and leaves L in the lower. Where there is none, the last pivot is NaN.
template <typename T>
void BlockedCholesky(T* a, int64_t n, Workers workers);

template <typename T>
void BlockedSubstitute(Matrix<const T> a, int64_t n, bool lower, bool unit_diagonal, T* b,
                       int64_t stride, int64_t width);

}  // namespace numr
