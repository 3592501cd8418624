// What the kernels of the forward pass share.
#pragma once

#include "cuda/conv/sweep.cuh"

namespace numr {

template <typename T>
struct ForwardArrays {
  ForwardArrays(const ConvProblem& p, const Sweep& sweep, const Broadcast& batch)
      : x(p.x.as<typename T::Stored>()),
        w(p.w.as<typename T::Stored>() + sweep.first_weight),
        bias(reinterpret_cast<const T::Real*>(p.bias)),
        y(p.y.data),
        rounds(p.y.dtype == p.x.dtype),
        bias_stride(p.geometry.groups * p.geometry.out_channels),
        batch(batch) {}

  const T::Stored *x, *w;
  const T::Real* bias;
  std::byte* y;
  bool rounds;  // y to the format of x; otherwise it holds Reals
  int64_t bias_stride;
  DeviceBroadcast<int32_t> batch;
};

// Returns false if the problem is not one of the few that it takes.
bool ForwardByMarching(const ConvProblem& problem, const Broadcast& batch, const Workers& workers);

}  // namespace numr
