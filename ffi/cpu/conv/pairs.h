// bfloat16 convolution at twice float32's rate, where one instruction multiplies two input channels
// and adds both products to a float32 sum. The products are exact either way. A pair of inputs is
// read as one float, and weights are packed as float32 and then squeezed.
#pragma once

#include "cpu/conv/plan.h"
#include "cpu/products.h"

namespace numr {

// For Lanes::kChannels. Each weight must serve enough pixels to repay squeezing it.
inline bool SuitsPairs(const ConvProblem& p) {
  constexpr int64_t kLeastPixels = 128;
  const ConvGeometry& g = p.geometry;
  return MultipliesPairs() && IsBFloat16(p.x) && IsBFloat16(p.w) && g.in_channels > 1 &&
         Pixels(g.output()) >= kLeastPixels;
}

// Keeps the upper half of each lane of two vectors.
inline Vec<float> Squeeze(Vec<float> first, Vec<float> second) {
  return Vec<float>(Vec<uint32_t>(first) >> 16 | Vec<uint32_t>(second));
}

}  // namespace numr
