#pragma once

#include "common/conv_geometry.h"
#include "common/dtype.h"

namespace numr {

// Floats in memory. Layouts, groups, phases and transposed weights are all a matter of strides.
struct View {
  std::byte* data;
  DType dtype;
  Extents strides;
  // Whether a stride of 2 skips only elements that no thread is writing, such as another phase's.
  bool gaps_are_idle = false;

  template <typename T>
  static View Of(T* data, const Extents& strides) {
    return {reinterpret_cast<std::byte*>(data), kFloatDType<T>, strides};
  }

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  int64_t Offset(const Extents& at) const {
    return std::inner_product(at.begin(), at.end(), strides.begin(), int64_t{0});
  }
  View At(const Extents& at) const {
    return {data + Offset(at) * dtype.bytes, dtype, strides, gaps_are_idle};
  }

  // Elements `first`, `first` + `step`, and so on along one axis.
  View Every(int axis, int64_t first, int64_t step) const {
    View part = *this;
    part.data += first * strides[axis] * dtype.bytes;
    part.strides[axis] *= step;
    return part;
  }
};

// Copies between any layouts. One side may be a narrow float if the other is float32.
void Copy(const View& from, const View& to, const Extents& extents);

void FillWithZeros(const View& to, const Extents& extents);

}  // namespace numr
