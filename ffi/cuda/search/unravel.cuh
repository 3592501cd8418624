#pragma once

#include "common/search_problems.h"
#include "cuda/indexing.cuh"

namespace numr {

// Coordinates as a kernel's parameter.
template <typename T>
class DeviceCoordinates {
 public:
  explicit DeviceCoordinates(Coordinates coordinates)
      : rank_(coordinates.axes.size()), stride_(coordinates.stride) {
    if (rank_ > kMostAxes) throw Declined{"it has too many axes"};
    for (int axis = 0; axis < rank_; ++axis) axes_[axis] = coordinates.axes[axis].as<T>();
  }

  NUMR_DEVICE int rank() const { return rank_; }

  NUMR_DEVICE void Store(int axis, int64_t entry, T coordinate) const {
    if (axes_[axis]) axes_[axis][entry * stride_] = coordinate;
  }

  // Stores the coordinates of a flat index, mirrored if `mirror` is all ones. Returns whether the
  // index lies within the extents; if not, what was stored is meaningless.
  NUMR_DEVICE bool Unravel(Unsigned<T> index, const T* extents, int64_t entry, T mirror = 0) const {
    for (int axis = rank_ - 1;; --axis) {
      const Unsigned<T> extent = std::max<T>(__ldg(extents + axis), 1);
      Unsigned<T> rest = 0;
      // Dividing in 64 bits takes several times as long.
      if (axis > 0)
        rest = uint64_t{index | extent} >> 32 ? index / extent : uint32_t(index) / uint32_t(extent);
      Store(axis, entry, ((index - rest * extent) ^ mirror) + (extent & mirror));
      if (axis == 0) return index < extent;
      index = rest;
    }
  }

 private:
  static constexpr int kMostAxes = 16;

  int rank_;
  int64_t stride_;
  T* axes_[kMostAxes];
};

}  // namespace numr
