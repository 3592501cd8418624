// The convolution family's FFI targets. Images are (C, H, W) or (H, W, C), and weights are
// (O, C / groups, KH, KW) or (KH, KW, C / groups, O).
#include <algorithm>
#include <cstring>

#include "common/conv_problem.h"
#include "handlers/call.h"

namespace numr {
namespace {

// The attribute `geometry`, as numr_jax/_conv_geometry.py lists it.
struct Attributes {
  struct Axis {
    int64_t input, taps, stride, dilation, input_dilation, padding, output;
  };
  int64_t groups, in_channels, out_channels;  // channels of all groups together
  int64_t x_channels_last, w_channels_last, y_channels_last;
  Axis rows, columns;
};

SpatialAxis Checked(Attributes::Axis a) {
  // So that positions, which multiply a count by one of these, cannot overflow.
  constexpr int64_t kLimit = int64_t{1} << 31;
  const auto in_range = [](int64_t value) { return 0 < value && value < kLimit; };
  Require(in_range(a.taps) && in_range(a.stride) && in_range(a.dilation) &&
              in_range(a.input_dilation) && -kLimit < a.padding && a.padding < kLimit,
          "a window, stride, dilation or padding is out of range");
  return {a.input, a.output, a.taps, a.stride, a.dilation, a.input_dilation, a.padding};
}

void RequireCore(const Array& array, std::initializer_list<int64_t> core) {
  Require(array.dtype.is_float() && array.dims.size() >= core.size() &&
              std::ranges::equal(array.dims.last(core.size()), core),
          "an array does not match the geometry");
}

View ImageView(const Array& array, const Extents& e, bool channels_last) {
  const int64_t channels = e[kGroup] * e[kChannel];
  channels_last ? RequireCore(array, {e[kRow], e[kColumn], channels})
                : RequireCore(array, {channels, e[kRow], e[kColumn]});
  const int64_t plane = e[kRow] * e[kColumn];
  return {array.data, array.dtype,
          channels_last ? Extents{channels * plane, e[kChannel], 1, e[kColumn] * channels, channels}
                        : Extents{channels * plane, e[kChannel] * plane, plane, e[kColumn], 1}};
}

View WeightView(const Array& array, const Extents& e, bool channels_last) {
  const int64_t filters = e[kGroup] * e[kFilter];
  channels_last ? RequireCore(array, {e[kRow], e[kColumn], e[kChannel], filters})
                : RequireCore(array, {filters, e[kChannel], e[kRow], e[kColumn]});
  const int64_t taps = e[kRow] * e[kColumn], tap = e[kChannel] * filters;
  return {array.data, array.dtype,
          channels_last
              ? Extents{1, e[kFilter], filters, e[kColumn] * tap, tap}
              : Extents{e[kChannel] * taps, e[kFilter] * e[kChannel] * taps, taps, e[kColumn], 1}};
}

// The problem for the first image of the batch.
ConvProblem ReadProblem(const Call& call, const Array& x, const Array& w, const Array& y) {
  const Dims values = call.Attributes("geometry");
  Attributes a;
  Require(values.size_bytes() == sizeof(a), "the geometry has the wrong length");
  std::memcpy(&a, values.data(), sizeof(a));
  Require(a.groups > 0 && a.in_channels % a.groups == 0 && a.out_channels % a.groups == 0,
          "the groups do not divide the channels");
  const int wide = (x.dtype.bytes == 8) + (w.dtype.bytes == 8) + (y.dtype.bytes == 8);
  Require(wide % 3 == 0, "float64 is mixed with other dtypes");
  const ConvGeometry g{1,
                       a.groups,
                       a.in_channels / a.groups,
                       a.out_channels / a.groups,
                       Checked(a.rows),
                       Checked(a.columns)};
  return {g,
          ImageView(x, g.input(), a.x_channels_last),
          WeightView(w, g.weights(), a.w_channels_last),
          ImageView(y, g.output(), a.y_channels_last),
          nullptr,
          call.Attribute("winograd") != 0};
}

// (x, w[, bias]) -> y
void HandleForward(const Call& call) {
  const Array x = call.Operand(0), w = call.Operand(1), y = call.OnlyResult();
  ConvProblem problem = ReadProblem(call, x, w, y);
  const bool has_bias = call.operand_count() > 2;
  const Array bias = has_bias ? call.Operand(2) : w;
  if (has_bias) {
    RequireCore(bias, {problem.geometry.groups * problem.geometry.out_channels});
    Require(bias.dtype.bytes == std::max(y.dtype.bytes, 4), "the bias has the wrong dtype");
    problem.bias = bias.data;
  }
  const Broadcast batch = call.BatchOf({y, 3}, {{x, 3}, {w, 4}, {bias, has_bias ? 1 : 4}});
  Conv(problem, batch, call.workers());
}

// (dy, w) -> dx
void HandleInputGradient(const Call& call) {
  const Array y = call.Operand(0), w = call.Operand(1), x = call.OnlyResult();
  Conv(ReadProblem(call, x, w, y).Transposed(), call.BatchOf({x, 3}, {{y, 3}, {w, 4}}),
       call.workers());
}

// (x, dy) -> dw, summed over the `contracted` axes before the images' own
void HandleWeightGradient(const Call& call) {
  const Array x = call.Operand(0), y = call.Operand(1), w = call.OnlyResult();
  ConvProblem problem = ReadProblem(call, x, w, y);
  const int64_t contracted = call.Attribute("contracted");
  Require(contracted >= 0 && contracted < std::ssize(x.dims), "too many axes are contracted");
  const int rank = contracted + 3;
  const Broadcast batch = call.BatchOf({w, 4}, {{x, rank}, {y, rank}});
  const Dims images = x.dims.last(rank).first(contracted);
  Require(std::ranges::equal(images, y.dims.last(rank).first(contracted)),
          "the contracted axes differ");
  problem.geometry.images = Product(images);
  ConvWeightGradient(problem, batch, call.workers());
}

const Registration<HandleForward> kForward("numr_conv");
const Registration<HandleInputGradient> kInputGradient("numr_conv_input_gradient");
const Registration<HandleWeightGradient> kWeightGradient("numr_conv_weight_gradient");

}  // namespace
}  // namespace numr
