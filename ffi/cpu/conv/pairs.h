// bfloat16 convolution at twice float32's rate, where one instruction multiplies two input channels
// and adds both products to a float32 sum. The products are exact either way. Operands are staged
// as float32, like any other dtype, and then squeezed into pairs.
#pragma once

#include "cpu/conv/plan.h"
#include "cpu/products.h"

namespace numr {

// For Lanes::kChannels. No pair may span two pixels or two groups, and each weight must serve
// enough pixels to repay squeezing it.
inline bool SuitsPairs(const ConvProblem& p) {
  constexpr int64_t kLeastPixels = 128;
  const ConvGeometry& g = p.geometry;
  return MultipliesPairs() && IsBFloat16(p.x) && IsBFloat16(p.w) &&
         (g.in_channels % 2 == 0 || (g.groups == 1 && g.in_channels > kLanes<float>)) &&
         Pixels(g.output()) >= kLeastPixels;
}

// Keeps the upper half of each of `count` floats.
inline void SqueezeNeighbours(const float* from, int64_t count, float* to) {
  using Halves = Vec<uint16_t>;
  for (int64_t i = 0; i < count; i += 2 * kLanes<float>) {
    const Halves low = Halves(Load(from + i)), high = Halves(Load(from + i + kLanes<float>));
    Store(to + i / 2, Vec<float>(Shuffle<[](int lane) { return 2 * lane + 1; }>(low, high)));
  }
}

// The same for lanes of two vectors.
inline Vec<float> Squeeze(Vec<float> first, Vec<float> second) {
  return Vec<float>(Vec<uint32_t>(first) >> 16 | Vec<uint32_t>(second));
}

}  // namespace numr
