// The self-check compares each family's kernels with plain loops, without Python or XLA.
#pragma once

#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/broadcast.h"
#include "common/dtype.h"
#include "cpu/parallel.h"

namespace numr {

void CheckParallelFor(const Workers& workers);
void CheckSorting(const Workers& workers);
void CheckSearching(const Workers& workers);
void CheckConvolution(const Workers& workers);
void CheckSolvers(const Workers& workers);

// The sizes tell which case failed.
inline void Expect(bool holds, std::string what, std::initializer_list<int64_t> sizes = {}) {
  if (holds) return;
  for (const int64_t size : sizes) what.append(" ").append(std::to_string(size));
  throw std::runtime_error(what);
}

template <typename T>
constexpr DType DTypeFor() {
  if constexpr (std::is_floating_point_v<T>) return kFloatDType<T>;
  return {std::is_signed_v<T> ? DType::kSigned : DType::kUnsigned, sizeof(T)};
}

template <typename T>
Output Elements(std::vector<T>& values) {
  return Output::Of(values.data());
}

// Whole numbers in [low, high], divided by `divisor`. Narrow integers wrap.
template <typename T>
std::vector<T> Random(int64_t count, int64_t low, int64_t high, int divisor = 1) {
  static std::mt19937_64 generator;
  std::vector<T> values(count);
  for (T& value : values) value = T(low + int64_t(generator() % (high - low + 1))) / divisor;
  return values;
}

inline Broadcast BatchOf(const std::vector<int64_t>& result,
                         const std::vector<std::vector<int64_t>>& operands) {
  return Broadcast(result, std::vector<Dims>(operands.begin(), operands.end()));
}

}  // namespace numr
