// Where a thread stands in its grid, and what a warp computes together.
#pragma once

#include "cuda/workers.h"

#define NUMR_DEVICE __device__ __forceinline__

namespace numr {

inline constexpr uint32_t kAllLanes = ~0u;

NUMR_DEVICE int Lane() { return threadIdx.x % kWarp; }
NUMR_DEVICE int Warp() { return threadIdx.x / kWarp; }
NUMR_DEVICE int64_t GridThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// How many of the lanes in `mask` come before this one.
NUMR_DEVICE int LanesBefore(uint32_t mask) { return __popc(mask & ((1u << Lane()) - 1)); }

NUMR_DEVICE uint32_t Ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }

template <typename T>
NUMR_DEVICE T FromLane(T value, int lane, int width = kWarp) {
  return __shfl_sync(kAllLanes, value, lane, width);
}

// The sum over each aligned team of `lanes` lanes, a power of two.
template <typename T>
NUMR_DEVICE T TeamSum(T value, int lanes = kWarp) {
  for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <typename Int>
NUMR_DEVICE Int WarpMax(Int value) {
  if constexpr (sizeof(Int) == 4) {
    return __reduce_max_sync(kAllLanes, value);
  } else {
    const Int high =
        WarpMax(std::conditional_t<std::is_signed_v<Int>, int32_t, uint32_t>(value >> 32));
    return high << 32 | WarpMax(value >> 32 == high ? uint32_t(value) : 0u);
  }
}

template <typename T>
NUMR_DEVICE T* DynamicShared() {
  extern __shared__ __align__(16) std::byte dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

// CUDA's atomics know 64-bit integers only as unsigned long long.
template <typename T>
using Atomic = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;

template <typename T>
NUMR_DEVICE T AtomicAdd(T* total, std::type_identity_t<T> term) {
  return atomicAdd(reinterpret_cast<Atomic<T>*>(total), Atomic<T>(term));
}

template <typename T>
NUMR_DEVICE void AtomicMax(T* greatest, std::type_identity_t<T> value) {
  static_assert(std::is_unsigned_v<T>);
  atomicMax(reinterpret_cast<Atomic<T>*>(greatest), Atomic<T>(value));
}

// Whether a launch has anything to do, where only an earlier one can tell. By default it has.
struct Condition {
  NUMR_DEVICE bool holds() const { return !flag || *flag; }

  const uint32_t* flag = nullptr;
};

template <typename Body>
__global__ void ForEachKernel(int64_t count, const __grid_constant__ Body body) {
  constexpr int kEach = Body::kEach;
  const int64_t first = int64_t{blockIdx.x} * kBlock * kEach + threadIdx.x;
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    if (first + j * kBlock < count) body(first + j * kBlock);
  }
}

// Runs body(i) for each i in [0, count), Body::kEach of them on each thread.
template <typename Body>
void ForEach(const Workers& workers, int64_t count, const Body& body) {
  workers.Launch(ForEachKernel<Body>, {CeilDiv(count, kBlock * Body::kEach)}, count, body);
}

}  // namespace numr
