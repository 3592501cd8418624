// What the CPU's convolution kernels share.
#pragma once

#include "common/conv_problem.h"
#include "cpu/parallel.h"

namespace numr {

// Copies between any layouts. One side may be a narrow float if the other is float32.
void Copy(const View& from, const View& to, const Extents& extents);

void FillWithZeros(const View& to, const Extents& extents);

// Rough, for deciding how many workers to use.
inline int64_t ConvCycles(const ConvGeometry& geometry) {
  return Volume(geometry.output()) * (geometry.in_channels * geometry.taps() + 16) / 16 +
         (Volume(geometry.input()) + Volume(geometry.weights())) / 4 + 3000;
}

}  // namespace numr
