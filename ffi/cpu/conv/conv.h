// The convolution family's entry points.
#pragma once

#include "common/broadcast.h"
#include "common/conv_geometry.h"
#include "cpu/conv/view.h"
#include "cpu/parallel.h"

namespace numr {

// Arithmetic is in float64 if all three arrays are, and in float32 if none is.
struct ConvProblem {
  ConvGeometry geometry;
  View x, w, y;
  const std::byte* bias;  // optional; in the arithmetic's type, one per output channel
  bool allow_winograd;
};

// Each writes one array, or its gradient, from the other two.
void ConvForward(const ConvProblem& problem, Workers workers);
void ConvInputGradient(const ConvProblem& problem, Workers workers);
void ConvWeightGradient(const ConvProblem& problem, Workers workers);

// Rough, for deciding how many workers to use.
inline int64_t ConvCycles(const ConvGeometry& geometry) {
  return Volume(geometry.output()) * (geometry.in_channels * geometry.taps() + 16) / 16 +
         (Volume(geometry.input()) + Volume(geometry.weights())) / 4 + 3000;
}

}  // namespace numr
