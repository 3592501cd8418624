#include "checks.h"
#include "common/conv_problem.h"

namespace numr {
namespace {

struct Layer {
  int64_t images, groups, channels, filters, height, width, taps, stride;

  ConvGeometry geometry() const {
    const auto axis = [this](int64_t size) {
      return SpatialAxis{size, (size - 1) / stride + 1, taps, stride, 1, 1, taps / 2};
    };
    return {images, groups, channels, filters, axis(height), axis(width)};
  }
};

// An array with its axes in the given order, innermost first, and room for its expected values.
template <typename T>
struct Tensor {
  Tensor(const Extents& extents, const std::array<int, kConvAxes>& order)
      : values(Random<T>(Volume(extents), -4, 4)), result(values.size()), expected(values.size()) {
    for (int64_t stride = 1; const int axis : order)
      strides[axis] = stride, stride *= extents[axis];
  }

  View input() { return View::Of(values.data(), strides); }
  View output() { return View::Of(result.data(), strides); }

  bool IsRight() const {
    double error = 0, norm = 0;
    for (size_t i = 0; i < result.size(); ++i)
      error += std::pow(result[i] - expected[i], 2), norm += std::pow(expected[i], 2);
    return std::sqrt(error / norm) < 5e-6;
  }

  std::vector<T> values, result;
  std::vector<double> expected;
  Extents strides;
};

// Each of the three passes is a derivative of the sum of x * w * y over all terms.
template <typename T>
void AddTerms(const ConvGeometry& g, Tensor<T>& x, Tensor<T>& w, Tensor<T>& y) {
  const auto for_each = [](const Extents& extents, auto visit) {
    for (Extents at{}; at[0] < extents[0];) {
      visit(at);
      for (int axis = kConvAxes - 1; ++at[axis] == extents[axis] && axis > 0;) at[axis--] = 0;
    }
  };
  for_each(g.output(), [&](const Extents& out) {
    const int64_t k = y.input().Offset(out);
    for_each({1, 1, g.in_channels, g.rows.taps, g.columns.taps}, [&](Extents tap) {
      Extents in = {out[kImage], out[kGroup], tap[kChannel]};
      for (const int axis : {kRow, kColumn}) {
        in[axis] = out[axis] * g.along(axis).stride + tap[axis] - g.along(axis).padding;
        if (in[axis] < 0 || in[axis] >= g.along(axis).input) return;
      }
      tap[kFilter] = out[kChannel], tap[kGroup] = out[kGroup];
      const int64_t i = x.input().Offset(in), j = w.input().Offset(tap);
      y.expected[k] += x.values[i] * w.values[j];
      x.expected[i] += y.values[k] * w.values[j];
      w.expected[j] += x.values[i] * y.values[k];
    });
  });
}

template <typename T>
void Check(const Layer& layer, bool channels_last, const Workers& workers) {
  using Order = std::array<int, kConvAxes>;
  const Order images = channels_last ? Order{kChannel, kGroup, kColumn, kRow, kImage}
                                     : Order{kColumn, kRow, kChannel, kGroup, kImage};
  const Order weights = channels_last ? Order{kFilter, kGroup, kChannel, kColumn, kRow}
                                      : Order{kColumn, kRow, kChannel, kFilter, kGroup};
  const ConvGeometry g = layer.geometry();
  Tensor<T> x(g.input(), images), w(g.weights(), weights), y(g.output(), images);
  AddTerms(g, x, w, y);
  const Broadcast batch(g.images);
  Conv({g, x.input(), w.input(), y.output(), nullptr, true}, batch, workers);
  Conv(ConvProblem{g, x.output(), w.input(), y.input(), nullptr, true}.Transposed(), batch,
       workers);
  ConvWeightGradient({g, x.input(), w.output(), y.input(), nullptr, true}, Broadcast(1), workers);
  for (const auto& [name, tensor] : {std::pair("y", &y), {"dx", &x}, {"dw", &w}}) {
    Expect(tensor->IsRight(), name,
           {sizeof(T), channels_last, g.groups, g.in_channels, g.out_channels, layer.taps});
  }
}

}  // namespace

void CheckConvolution(const Workers& workers) {
  constexpr Layer kLayers[] = {
      {2, 1, 19, 21, 22, 31, 3, 1},  // Winograd
      {2, 1, 140, 40, 7, 8, 3, 1},   // the same, with few tiles
      {2, 1, 3, 27, 31, 45, 7, 2},   // a stem
      {3, 1, 70, 50, 9, 13, 1, 1},   // pointwise
      {1, 1, 40, 48, 2, 2, 3, 1},    // few pixels
      {2, 1, 67, 9, 9, 11, 3, 1},    // few filters
      {2, 3, 1, 1, 70, 50, 5, 1},    // a blur
      {2, 9, 1, 1, 28, 27, 3, 2},    // halving planes
      {2, 8, 4, 4, 14, 29, 3, 1},    // grouped
      {3, 37, 1, 1, 30, 45, 3, 1},   // depthwise
      {2, 70, 1, 1, 31, 40, 5, 2},   // depthwise, strided
      {1, 1, 1, 1, 300, 411, 3, 1},  // a stencil
  };
  for (const Layer& layer : kLayers) {
    for (const bool channels_last : {false, true}) {
      Check<float>(layer, channels_last, workers);
      Check<double>(layer, channels_last, workers);
    }
  }
}

}  // namespace numr
