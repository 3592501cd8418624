// A weight gradient is summed in shares, which a second launch adds up in a fixed order.
#pragma once

#include "cuda/conv/passes.cuh"

namespace numr {

// Unless many channels are adjacent, a whole warp takes each share, and its lanes take turns.
inline int ShareTeam(const ConvProblem& p) {
  constexpr int64_t kLeastAdjacent = 8;  // channels, for a thread each to read whole sectors
  const int64_t channels = p.geometry.groups * p.geometry.out_channels;
  return ChannelsAreAdjacent(p) && channels >= kLeastAdjacent ? 1 : kWarp;
}

// As many as take no more memory than the images.
inline int64_t AffordableShares(const ConvProblem& p) {
  return ImageBytes(p, p.geometry.images) /
         (Volume(p.geometry.weights()) * std::max(p.x.dtype.bytes, 4));
}

// Writes w as the sum of `count` shares, which are [item][share][weight] in the arithmetic's type.
void AddUpShares(const ConvProblem& problem, const void* shares, int64_t count, int64_t items,
                 const Workers& workers);

}  // namespace numr
