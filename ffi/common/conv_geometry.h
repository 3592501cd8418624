// One description of a 2-D cross-correlation, for all passes. A 1-D one has a single row.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "common/shapes.h"

namespace numr {

// The axes of an input or output. Weights have the same ones, with the output channel in place of
// the image and the window's taps as rows and columns. Channels count within a group.
enum ConvAxis { kImage, kGroup, kChannel, kRow, kColumn, kConvAxes, kFilter = kImage };
using Extents = std::array<int64_t, kConvAxes>;

constexpr int64_t Volume(const Extents& extents) {
  return extents[0] * extents[1] * extents[2] * extents[3] * extents[4];
}

// Tap k of output o reads position o * stride + k * dilation - padding of the input, once that has
// been spread out by input_dilation. Positions that hold no element read zero.
struct SpatialAxis {
  int64_t input, output, taps;
  int64_t stride = 1, dilation = 1, input_dilation = 1;
  int64_t padding = 0;    // before the input; `output` implies what comes after
  bool reversed = false;  // whether weight k belongs to tap taps - 1 - k

  constexpr int64_t reach() const { return (taps - 1) * dilation; }

  // The gradient with respect to the input is a convolution of the output's.
  constexpr SpatialAxis Transposed() const {
    return {output, input, taps, input_dilation, dilation, stride, reach() - padding, !reversed};
  }
};

// With input dilation, every `phases`th output uses the same few taps, and these form a convolution
// without it. No tap serves two phases.
struct Phase {
  SpatialAxis axis;
  int64_t first_weight, weight_step;

  static constexpr int64_t Count(const SpatialAxis& whole) {
    return whole.input_dilation / std::gcd(whole.stride, whole.input_dilation);
  }

  // The phase of outputs `first`, `first` + Count(whole), and so on.
  constexpr Phase(const SpatialAxis& whole, int64_t first) : axis(whole) {
    const int64_t spread = whole.input_dilation, start = first * whole.stride - whole.padding;
    weight_step = spread / std::gcd(whole.dilation, spread);
    int64_t tap = 0;
    while (tap < whole.taps && (start + tap * whole.dilation) % spread != 0) ++tap;
    axis.output = CeilDiv(whole.output - first, Count(whole));
    axis.taps = CeilDiv(whole.taps - tap, weight_step);
    axis.stride = Count(whole) * whole.stride / spread;
    axis.dilation = weight_step * whole.dilation / spread;
    axis.input_dilation = 1;
    axis.padding = -(start + tap * whole.dilation) / spread;
    const int64_t last_tap = tap + (axis.taps - 1) * weight_step;
    first_weight = axis.taps == 0 ? 0 : whole.reversed ? whole.taps - 1 - last_tap : tap;
  }
};

struct ConvGeometry {
  int64_t images, groups, in_channels, out_channels;
  SpatialAxis rows, columns;

  constexpr const SpatialAxis& along(int axis) const { return axis == kRow ? rows : columns; }
  constexpr int64_t taps() const { return rows.taps * columns.taps; }
  constexpr Extents input() const {
    return {images, groups, in_channels, rows.input, columns.input};
  }
  constexpr Extents output() const {
    return {images, groups, out_channels, rows.output, columns.output};
  }
  constexpr Extents weights() const {
    return {out_channels, groups, in_channels, rows.taps, columns.taps};
  }
};

}  // namespace numr
