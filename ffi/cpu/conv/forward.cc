// The direct convolution. The output is cut into boxes; for each, a Window presents the input and
// one call of Products per group does the arithmetic. The three ways to fill the lanes differ only
// in their tables:
//
//   lanes      rows       vectors           steps             weights
//   channels   pixels     output channels   channels, taps    packed, a panel per vector
//   groups     pixels     groups            taps              packed, a panel per vector
//   pixels     channels   runs of pixels    channels, taps    read in place
#include "cpu/conv/output_box.h"
#include "cpu/conv/passes.h"

namespace numr {
namespace {

// A box's input stays in the L2 cache beside the weights, or in L1 where there is little to
// compute.
constexpr int64_t kBoxBytes = 160 << 10;
constexpr int64_t kLightBoxBytes = 24 << 10;
// Each box reads all its weights, and needs this many pixels to be worth that.
constexpr int64_t kLeastPixels = 48;
// Channels that lie side by side are taken this many at a time at least, to read whole pages.
constexpr int64_t kLeastAdjacentBytes = 512;

constexpr int LaneAxis(Lanes lanes) {
  return lanes == Lanes::kChannels ? kChannel : lanes == Lanes::kGroups ? kGroup : kColumn;
}

// The weights and the bias as Products reads them.
template <typename T>
class Weights {
 public:
  Weights(const ConvProblem& problem, Lanes lanes, Workers workers) : view_(problem.w) {
    const ConvGeometry& g = problem.geometry;
    const int64_t terms = g.in_channels * g.taps();
    // The order of the terms follows the source's, so that packing copies or transposes long runs.
    const bool channels_inner =
        problem.w.strides[kChannel] < problem.w.strides[kColumn] || g.taps() == 1;
    const int64_t tap = channels_inner ? g.in_channels : 1;
    const Extents term_strides = {0, 0, channels_inner ? 1 : g.taps(), g.columns.taps * tap, tap};
    channels_inner_ = channels_inner;
    if (lanes == Lanes::kPixels) {
      if (problem.w.dtype == kFloatDType<T>) return;
      view_ = View::Of(storage_.Reserve(Volume(g.weights())), term_strides);
      view_.strides[kFilter] = terms, view_.strides[kGroup] = terms * g.out_channels;
      Copy(problem.w, view_, g.weights());
      return;
    }
    const int lane_axis = lanes == Lanes::kGroups ? kGroup : kFilter,
              other_axis = kGroup + kFilter - lane_axis;
    const int64_t count = g.weights()[lane_axis], vectors = CeilDiv(count, kLanes<T>);
    const int64_t panels = vectors * g.weights()[other_axis];
    panel_ = terms * kLanes<T>;
    view_ = View::Of(storage_.Reserve(panels * panel_), term_strides);
    for (int64_t& stride : view_.strides) stride *= kLanes<T>;
    view_.strides[lane_axis] = 1, view_.strides[other_axis] = vectors * panel_;
    if (count < kLanes<T>) std::fill_n(view_.as<T>(), panels * panel_, T{});
    ParallelRanges(workers.For(panels * panel_ / 2), panels, 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Extents at{}, size = g.weights();
        at[other_axis] = i / vectors, at[lane_axis] = VectorStart<T>(i % vectors, count);
        size[other_axis] = 1, size[lane_axis] = std::min<int64_t>(count, kLanes<T>);
        Copy(problem.w.At(at), View::Of(view_.as<T>() + i * panel_, view_.strides), size);
      }
    });
  }

  const View& view() const { return view_; }
  int64_t panel() const { return panel_; }

  // Calls visit(channel, row, column) in the order in which the weights lie.
  template <typename Visit>
  void ForEachTerm(const ConvGeometry& g, Visit visit) const {
    const int64_t inner = channels_inner_ ? g.in_channels : 1,
                  outer = channels_inner_ ? 1 : g.in_channels;
    for (int64_t i = 0; i < outer; ++i) {
      for (int64_t row = 0; row < g.rows.taps; ++row) {
        for (int64_t column = 0; column < g.columns.taps; ++column) {
          for (int64_t j = 0; j < inner; ++j) visit(i + j, row, column);
        }
      }
    }
  }

 private:
  View view_;
  int64_t panel_ = 0;
  bool channels_inner_;
  Scratch<T> storage_;
};

template <typename T>
class BoxKernel {
 public:
  BoxKernel(const ConvProblem& problem, Lanes lanes, const Weights<T>& weights, Extents largest)
      : problem_(problem),
        lanes_(lanes),
        weights_(weights),
        lane_count_(problem.geometry.output()[LaneAxis(lanes)]),
        window_(problem.geometry, problem.x, InputsOf(largest), lanes == Lanes::kPixels,
                // Many planes read in place would compete for the same cache sets.
                lanes == Lanes::kChannels ||
                    (lane_count_ >= kLanes<T> && problem.geometry.in_channels <= 4)),
        output_(problem.y, largest, LaneAxis(lanes), lane_count_ >= kLanes<T>) {
    steps_.reserve(problem.geometry.in_channels * problem.geometry.taps());
    weights.ForEachTerm(problem.geometry, [&](int64_t channel, int64_t row, int64_t column) {
      const int64_t x = channel * window_.step(kChannel) + window_.Tap(row, column);
      const int64_t w = weights.view().Offset({0, 0, channel, row, column});
      steps_.push_back(lanes == Lanes::kPixels ? Step{w, x} : Step{x, w});
    });
  }

  void Run(const Box& box) {
    const int axis = LaneAxis(lanes_);
    const int64_t first_vector = box.begin[axis] / kLanes<T>;
    if (box.size != listed_) List(box.size);

    Box inputs{box.begin, InputsOf(box.size)};
    inputs.begin[kChannel] = 0;
    const T* const x = window_.Load(inputs);
    T* const y = output_.Start(box);
    const View& w = weights_.view();
    const bool by_groups = lanes_ == Lanes::kGroups, by_pixels = lanes_ == Lanes::kPixels;
    Products<T> products{x,
                         x,
                         y,
                         steps_,
                         std::ssize(a_rows_),
                         std::ssize(c_vectors_),
                         a_rows_.data(),
                         c_rows_.data(),
                         b_vectors_.data(),
                         c_vectors_.data(),
                         by_groups ? c_vectors_.data() : nullptr};
    for (int64_t i = 0; i < (by_groups ? 1 : box.size[kGroup]); ++i) {
      Extents filter = {box.begin[kChannel], box.begin[kGroup] + i};
      if (problem_.bias) SetBias(products, filter, box.size[axis]);
      const T* const group_x = x + i * window_.step(kGroup);
      if (!by_pixels) filter[by_groups ? kGroup : kFilter] = first_vector * weights_.panel();
      (by_pixels ? products.b : products.a) = group_x;
      (by_pixels ? products.a : products.b) = w.At(filter).as<T>();
      products.c = y + i * output_.strides()[kGroup];
      products.Run();
    }
    output_.Finish(box);
  }

 private:
  Extents InputsOf(Extents size) const {
    size[kChannel] = problem_.geometry.in_channels;
    return size;
  }

  void List(const Extents& size) {
    listed_ = size;
    const Extents& y = output_.strides();
    if (lanes_ == Lanes::kPixels) {
      a_rows_ = Progression(size[kChannel], weights_.view().strides[kFilter]);
      c_rows_ = Progression(size[kChannel], y[kChannel]);
      ListPixels(size, window_.steps(), kLanes<T>, b_vectors_);
      ListPixels(size, y, kLanes<T>, c_vectors_);
    } else {
      const int64_t count = size[LaneAxis(lanes_)];
      ListPixels(size, window_.steps(), 1, a_rows_);
      ListPixels(size, y, 1, c_rows_);
      ListPixels({1, 1, 1, 1, count}, {0, 0, 0, 0, 1}, kLanes<T>, c_vectors_);
      b_vectors_ = Progression(c_vectors_.size(), weights_.panel());
    }
  }

  void SetBias(Products<T>& products, const Extents& filter, int64_t count) {
    const int64_t per_group = problem_.geometry.out_channels;
    const T* const bias =
        reinterpret_cast<const T*>(problem_.bias) + filter[kGroup] * per_group + filter[kFilter];
    products.start = lanes_ == Lanes::kPixels ? products.kBiasPerRow : products.kBiasPerVector;
    products.bias = bias;
    const int64_t stride = lanes_ == Lanes::kGroups ? per_group : 1;
    if (lanes_ == Lanes::kPixels || (stride == 1 && count >= kLanes<T>)) return;
    bias_.resize(RoundUp(count, kLanes<T>));
    for (int64_t i = 0; i < count; ++i) bias_[i] = bias[i * stride];
    products.bias = bias_.data();
  }

  const ConvProblem& problem_;
  const Lanes lanes_;
  const Weights<T>& weights_;
  const int64_t lane_count_;
  Window<T> window_;
  OutputBox<T> output_;
  std::vector<Step> steps_;
  Extents listed_{};
  Offsets a_rows_, c_rows_, b_vectors_, c_vectors_;
  std::vector<T> bias_;
};

template <typename T>
Boxes CutOutput(const ConvProblem& problem, Lanes lanes, Workers workers) {
  const ConvGeometry& g = problem.geometry;
  Boxes boxes(g.output());
  boxes.SetUnit(LaneAxis(lanes), kLanes<T>);
  if (lanes == Lanes::kGroups) {
    while (boxes.Split(kChannel)) continue;
  }
  const bool planar = IsPlanar(problem.x, g.input()) && IsPlanar(problem.y, g.output());
  const int64_t least_groups =
      !planar ? CeilDiv(kLeastAdjacentBytes / sizeof(T), std::max(g.in_channels, g.out_channels))
      : lanes == Lanes::kGroups ? kLanes<T>
                                : 1;
  const bool light = planar && g.in_channels * g.out_channels < 4;
  const int64_t budget = light ? kLightBoxBytes : kBoxBytes;
  const int64_t least_pixels = lanes == Lanes::kPixels ? 8 * kLanes<T> : kLeastPixels;
  const int64_t least_columns = lanes == Lanes::kPixels ? 4 * kLanes<T> : 4;
  const int64_t least_channels = lanes == Lanes::kPixels ? 24 : 4 * kLanes<T>;
  for (bool split = true; split;) {
    Extents size = boxes.largest();
    const int64_t output_bytes = Volume(size) * sizeof(T);
    size[kChannel] = g.in_channels;
    const bool large_input = Window<T>::Bytes(g, size) > budget;
    const bool too_few = boxes.count() < workers.Tasks(4 * workers.count());
    if (!large_input && !too_few && output_bytes <= 2 * budget) break;
    split = (Pixels(size) >= 2 * least_pixels && boxes.Split(kImage)) ||
            boxes.Split(kGroup, least_groups) ||
            boxes.SplitPixels(g, least_pixels, least_columns) ||
            ((too_few || output_bytes > 8 * budget) && boxes.Split(kChannel, least_channels));
  }
  return boxes;
}

}  // namespace

template <typename T>
void DirectForward(const ConvProblem& problem, Lanes lanes, Workers workers) {
  const Weights<T> weights(problem, lanes, workers);
  const Boxes boxes = CutOutput<T>(problem, lanes, workers);
  ForEachBox<BoxKernel<T>>(boxes, workers, problem, lanes, weights, boxes.largest());
}

template void DirectForward<float>(const ConvProblem&, Lanes, Workers);
template void DirectForward<double>(const ConvProblem&, Lanes, Workers);

}  // namespace numr
