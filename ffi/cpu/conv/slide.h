// The micro-kernel for one input channel per group. Without channels to share them, loads would
// bound a plain product, so this one reuses them along the window: a run of outputs slides along
// one axis, and each input vector serves every tap that passes over it. Such taps form a chain.
#pragma once

#include <cstdint>
#include <span>

#include "cpu/prefetch.h"

namespace numr {

// A run's sums, a chain's weights and one input fill sixteen registers.
inline constexpr int kRun = 8;
inline constexpr int kMostChainTaps = 7;

struct Chain {
  int64_t x, w;           // offsets of its first input and weight
  int64_t across, along;  // the input position of its first tap, from the window's
  int taps;
};

// What is the same for many runs. Steps are in elements.
struct Slide {
  std::span<const Chain> chains;
  int taps;                        // of each chain, or one more
  int64_t x_step, w_step, y_step;  // between a run's outputs, and between a chain's taps
  int64_t x_line, y_line;          // between the lines that are run together
  int64_t stride;                  // in input positions, between a run's outputs
  int64_t length;                  // of the input; a clipped run skips positions outside it
  Prefetcher ahead[2];             // they take a step for each run
};

// Runs side by side, one per vector of `width` lanes, and `repeats` such sets one after another.
template <typename T>
struct Runs {
  const T* x;
  T *w, *y;
  const T* bias;
  int64_t width;
  int64_t w_stride;  // between vectors; with none, they share one bias too
  // With groups interleaved in the lanes: w and the bias repeat so often, and start so far in.
  uint32_t period = 0, phase = 0;
  int64_t first_lane = 0;  // those before it belong to another run
  int64_t repeats = 1;
  int64_t lines = 1;  // that each run is repeated for at once, while their inputs are in L1
  // A clipped run has `count` outputs, and its first window starts at `position`.
  bool clipped = false;
  int64_t position = 0, count = kRun;
};

// Writes y.
template <typename T>
void SlideForward(Slide& slide, const Runs<T>& runs);

// Takes y as the output's gradient, and adds the weights' to w. A clipped run may turn an infinity
// into a NaN.
template <typename T>
void SlideWeightGradient(Slide& slide, const Runs<T>& runs);

}  // namespace numr
