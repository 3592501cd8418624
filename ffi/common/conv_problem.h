// The convolution family's entry points.
#pragma once

#include <algorithm>

#include "common/broadcast.h"
#include "common/conv_geometry.h"
#include "common/dtype.h"
#include "common/workers.h"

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

// Arithmetic is in float64 if all three arrays are, and in float32 if none is.
struct ConvProblem {
  ConvGeometry geometry;
  View x, w, y;
  const std::byte* bias;  // optional; in the arithmetic's type, one per output channel
  bool may_round_more;    // for speed: by Winograd's algorithm, or in TensorFloat-32

  // The input's gradient is a forward pass over the output's, with the roles exchanged.
  ConvProblem Transposed() const {
    const ConvGeometry& g = geometry;
    View exchanged = w;
    std::swap(exchanged.strides[kFilter], exchanged.strides[kChannel]);
    return {{g.images, g.groups, g.out_channels, g.in_channels, g.rows.Transposed(),
             g.columns.Transposed()},
            y,
            exchanged,
            x,
            nullptr,
            may_round_more};
  }

  // The forward pass of one run of the batch: consecutive images that share their weights.
  ConvProblem OfRun(const Broadcast& batch, int64_t run) const {
    ConvProblem part = *this;
    const ConvGeometry& g = geometry;
    const int64_t first = run * (part.geometry.images = batch.Run(0));
    const auto [image, weights, biases] = batch.Items(first);
    part.x = x.At({image}), part.y = y.At({first});
    part.w.data += weights * Volume(g.weights()) * w.dtype.bytes;
    if (bias) part.bias += biases * g.groups * g.out_channels * std::max(y.dtype.bytes, 4);
    return part;
  }

  // The weights' gradient for one item of the batch.
  ConvProblem OfItem(const Broadcast& batch, int64_t item) const {
    ConvProblem part = *this;
    const auto items = batch.Items(item);
    part.x = x.At({items[0] * geometry.images}), part.y = y.At({items[1] * geometry.images});
    part.w.data += item * Volume(geometry.weights()) * w.dtype.bytes;
    return part;
  }
};

// Writes y. The problem describes one image, and the batch's operands are x, w and the bias.
void Conv(const ConvProblem& problem, const Broadcast& batch, const Workers& workers);

// Writes w's gradient from y's. Each item of the batch, whose operands are x and y, is a sum over
// the problem's images.
void ConvWeightGradient(const ConvProblem& problem, const Broadcast& batch, const Workers& workers);

}  // namespace numr
