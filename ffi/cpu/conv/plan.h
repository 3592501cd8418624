// How a convolution is laid on vectors, and cut into boxes that fit the cache.
#pragma once

#include <algorithm>

#include "cpu/conv/conv.h"
#include "cpu/simd.h"

namespace numr {

// What the lanes of a vector hold.
enum class Lanes {
  kChannels,     // output channels of one group: dense convolution
  kInputs,       // input channels, where the output channels would leave lanes idle
  kGroups,       // groups of one input channel each: depthwise convolution
  kPixels,       // neighbours in a row: channels first, or few channels
  kInterleaved,  // neighbours in a row with all their groups: depthwise, with few channels last
};

constexpr int LaneAxis(Lanes lanes) {
  return lanes == Lanes::kChannels || lanes == Lanes::kInputs ? kChannel
         : lanes == Lanes::kGroups                            ? kGroup
                                                              : kColumn;
}

// The one with the lowest estimated cost, counting idle lanes and changes of layout.
Lanes ChooseLanes(const ConvProblem& problem, int lane_count, bool for_weight_gradient);

// Whether the depthwise kernels take a convolution on these lanes.
bool Slides(const ConvGeometry& geometry, Lanes lanes);

// A strip's window must about fit the registers, and its gradient entirely. A longer flat one does
// enough arithmetic to repay a padded copy.
inline constexpr int kWidestStrip = kVectorBytes == 64 ? 7 : 3, kWidestFlatStrip = 7;
inline constexpr int kWidestGradientStrip = std::min(kWidestStrip, 5);
constexpr bool IsStripWindow(int64_t rows, int64_t columns, bool for_weight_gradient) {
  const int widest = for_weight_gradient ? kWidestGradientStrip : kWidestStrip;
  return columns > 1 && (rows == 1 ? columns <= kWidestFlatStrip
                                   : rows == columns && rows % 2 == 1 && rows <= widest);
}

bool SuitsStrips(const ConvProblem& problem, int lane_count, bool for_weight_gradient);

// Whether the forward kernels take bfloat16 as their element type (wide.h).
inline constexpr bool kHasBFloat16Strips = kVectorBytes == 64;  // they need masks for 16-bit lanes
bool SuitsBFloat16Strips(const ConvProblem& problem);
bool SuitsBFloat16Slides(const ConvProblem& problem);

bool SuitsDotProducts(const ConvProblem& problem, int lane_count);

// Whether a product can read the weights of a few filters where they lie, one scalar at a time.
bool ReadsWeightsInPlace(const ConvProblem& problem);

bool SuitsWinograd(const ConvProblem& problem, int lane_count, bool for_weight_gradient);

// Whether an array's columns, rather than its channels, are closest together.
bool IsPlanar(const View& view, const Extents& extents);

// Where vector i of a run of `count` elements starts. The last steps back to fit, if it can.
constexpr int64_t VectorStart(int64_t i, int64_t count, int64_t lanes) {
  return std::min(i * lanes, std::max<int64_t>(count - lanes, 0));
}
template <typename T>
constexpr int64_t VectorStart(int64_t i, int64_t count) {
  return VectorStart(i, count, kLanes<T>);
}

struct Box {
  Extents begin, size;
};

// An array cut into boxes of nearly equal size, numbered in row-major order.
class Boxes {
 public:
  explicit Boxes(const Extents& whole) : whole_(whole) { counts_.fill(1); }

  int64_t count() const { return Volume(counts_); }
  Extents largest() const;
  Box operator[](int64_t index) const;

  // Boxes along `axis` will be whole multiples of `unit`, but for the last, which takes the rest.
  void SetUnit(int axis, int64_t unit) { units_[axis] = unit; }

  // Another array, which has this one's size along `axes`, and is cut as this one is along those.
  Boxes Along(std::initializer_list<int> axes, const Extents& whole) const;

  // Makes the boxes smaller along one axis, unless that would take them below `least`.
  bool Split(int axis, int64_t least = 1);

  // Splits images and then the longer way across the plane, given how far the windows overlap.
  bool SplitPixels(const ConvGeometry& geometry, int64_t least_pixels, int64_t least_columns);

 private:
  int64_t Units(int axis) const { return std::max<int64_t>(whole_[axis] / units_[axis], 1); }

  Extents whole_, counts_;
  Extents units_ = {1, 1, 1, 1, 1};
};

// A box of outputs, with the input channels in place of its own.
inline Box InputsOf(const ConvGeometry& geometry, Box box) {
  box.begin[kChannel] = 0, box.size[kChannel] = geometry.in_channels;
  return box;
}

// For cutting boxes whose overlap costs little or nothing, as when they are read in place.
inline ConvProblem WithoutOverlap(ConvProblem problem) {
  for (SpatialAxis* axis : {&problem.geometry.rows, &problem.geometry.columns})
    axis->taps = axis->stride, axis->dilation = 1;
  return problem;
}

// Cuts the output further, into enough boxes for the workers. Each reads about `box_bytes` of input
// at most, unless that would leave it under `least_pixels`.
template <typename T>
Boxes CutOutput(const ConvProblem& problem, Lanes lanes, Boxes boxes, int64_t box_bytes,
                int64_t least_pixels, Workers workers);

inline int64_t Pixels(const Extents& size) { return size[kImage] * size[kRow] * size[kColumn]; }

}  // namespace numr
