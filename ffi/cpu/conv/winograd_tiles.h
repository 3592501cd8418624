// How a convolution is cut into Winograd's tiles. Under dilation a tile's elements are spaced out,
// and several tiles interleave to fill a patch of the output. Boxes count patches.
#pragma once

#include "cpu/conv/plan.h"
#include "cpu/conv/winograd_transforms.h"

namespace numr {

inline bool HasWinogradWindow(const ConvGeometry& g) {
  return (g.columns.taps == 3 || g.columns.taps == 5) &&
         (g.rows.taps == 1 || g.rows.taps == g.columns.taps) &&
         g.rows.stride * g.columns.stride == 1;
}

// Calls visit.operator()<row taps, column taps>().
template <typename Visitor>
NUMR_INLINE void VisitWindow(const ConvGeometry& g, Visitor visit) {
  if (g.columns.taps == 3) {
    g.rows.taps == 1 ? visit.template operator()<1, 3>() : visit.template operator()<3, 3>();
  } else {
    g.rows.taps == 1 ? visit.template operator()<1, 5>() : visit.template operator()<5, 5>();
  }
}

inline int PointsOf(const ConvGeometry& g) { return SpanFor(g.rows.taps) * kWinogradSpan; }

// The distance between a tile's elements, which is also how many tiles interleave.
inline int64_t SpacingOf(const SpatialAxis& axis) { return axis.taps > 1 ? axis.dilation : 1; }

inline int64_t PatchOf(const SpatialAxis& axis) { return TileFor(axis.taps) * SpacingOf(axis); }

inline int64_t TilesPerPatch(const ConvGeometry& g) {
  return SpacingOf(g.rows) * SpacingOf(g.columns);
}

inline int64_t TilesIn(const ConvGeometry& g, const Extents& patches) {
  return Pixels(patches) * TilesPerPatch(g);
}

// The same convolution with a patch as its unit of output.
inline ConvGeometry InPatches(ConvGeometry g) {
  for (SpatialAxis* a : {&g.rows, &g.columns}) {
    const int64_t patch = PatchOf(*a);
    // Inputs past the last window would add their rounding errors to the last tile.
    const int64_t input = std::clamp<int64_t>(a->output + a->reach() - a->padding, 0, a->input);
    *a = {input, CeilDiv(a->output, patch), patch + a->reach(), patch, 1, 1, a->padding};
  }
  return g;
}

// Calls visit(number, place of its first element in the box) for each tile.
template <typename Visit>
NUMR_INLINE void ForEachTile(const ConvGeometry& g, const Extents& patches, Visit visit) {
  const auto along = [&](int axis, auto body) NUMR_INLINE_LAMBDA {
    const int64_t patch = PatchOf(g.along(axis)), spacing = SpacingOf(g.along(axis));
    for (int64_t first = 0; first < patches[axis] * patch; first += patch) {
      for (int64_t phase = 0; phase < spacing; ++phase) body(first + phase);
    }
  };
  for (int64_t image = 0, tile = 0; image < patches[kImage]; ++image) {
    along(kRow, [&](int64_t row) NUMR_INLINE_LAMBDA {
      along(kColumn, [&](int64_t column)
                         NUMR_INLINE_LAMBDA { visit(tile++, Extents{image, 0, 0, row, column}); });
    });
  }
}

}  // namespace numr
