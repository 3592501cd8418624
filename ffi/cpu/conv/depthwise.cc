// Convolution with one input channel per group, and its weight gradient: a Slider does the
// arithmetic, box by box. With pixels in the lanes, each weight or sum is a whole vector.
#include <atomic>

#include "cpu/conv/gradient_sum.h"
#include "cpu/conv/output_box.h"
#include "cpu/conv/packed_weights.h"
#include "cpu/conv/passes.h"
#include "cpu/conv/slider.h"

namespace numr {
namespace {

// A box, its copy and the next box share the L2 cache. Smaller ones cost more in set-up.
constexpr int64_t kCacheScale = kVectorBytes == 64 ? 2 : 1;  // those processors have 1 MB or more
constexpr int64_t kPlanarBoxBytes = kCacheScale * 48 << 10;
constexpr int64_t kBoxBytes = kCacheScale * 96 << 10;
// A larger window copies more around each box, and has the time to fetch a larger one.
constexpr int64_t kWideWindowBoxBytes = kCacheScale * 192 << 10, kWideWindowReach = 4;
constexpr int64_t kMostRunsPerSum = 256;  // in one box, as its rounding error grows with them

template <typename T>
class ForwardKernel {
 public:
  ForwardKernel(const ConvProblem& problem, Lanes lanes, const PackedWeights<T>& weights,
                const Extents& largest, bool in_place)
      : problem_(problem),
        by_groups_(lanes == Lanes::kGroups),
        largest_(largest),
        weights_(weights.view()),
        output_(problem.y, largest, LaneAxis(lanes), largest[LaneAxis(lanes)] >= kLanes<T>),
        slider_(problem, lanes, largest, in_place, output_.strides(), kLanes<T>, SlideForward<T>),
        bias_(RoundUp(by_groups_ ? largest[kGroup] : 1, kLanes<T>)) {}

  void Run(const Box& box) {
    const bool inside = slider_.StaysInside(box);
    if (!inside && !copying_)
      copying_.emplace(problem_, Lanes::kPixels, largest_, false, output_.strides(), kLanes<T>,
                       SlideForward<T>);
    Slider<T>& slider = inside ? slider_ : *copying_;
    slider.Load(box);
    T* const y = output_.Start(box);
    for (int64_t filter = 0; filter < box.size[kChannel]; ++filter) {
      for (int64_t group = 0; group < (by_groups_ ? 1 : box.size[kGroup]); ++group) {
        Runs<T> runs = WeightsOf(box, box.begin[kChannel] + filter, box.begin[kGroup] + group);
        runs.y = y + filter * output_.strides()[kChannel];
        slider.Run(group, runs);
      }
    }
    output_.Finish(box);
  }

 private:
  Runs<T> WeightsOf(const Box& box, int64_t filter, int64_t group) {
    const ConvGeometry& g = problem_.geometry;
    const T* const bias = reinterpret_cast<const T*>(problem_.bias);
    for (int64_t i = 0; bias && i < (by_groups_ ? box.size[kGroup] : kLanes<T>); ++i) {
      bias_[i] = bias[(group + i * by_groups_) * g.out_channels + filter];
    }
    T* const w = weights_.At({filter, by_groups_ ? group / kLanes<T> : group}).template as<T>();
    if (by_groups_) return {nullptr, w, nullptr, bias_.data(), 0, weights_.strides[kGroup]};
    T* const splats = splats_.Reserve(g.taps() * kLanes<T>);
    for (int64_t row = 0, i = 0; row < g.rows.taps; ++row) {
      for (int64_t column = 0; column < g.columns.taps; ++column, i += kLanes<T>) {
        Store(splats + i,
              Splat(w[row * weights_.strides[kRow] + column * weights_.strides[kColumn]]));
      }
    }
    return {nullptr, splats, nullptr, bias_.data(), 0, 0};
  }

  const ConvProblem& problem_;
  const bool by_groups_;
  const Extents largest_;
  const View weights_;
  OutputBox<T> output_;
  Slider<T> slider_;
  std::optional<Slider<T>> copying_;  // for the boxes at the two ends of the input
  std::vector<T> bias_;
  Scratch<T> splats_;
};

// A block has one filter per group.
template <typename T>
class GradientKernel {
 public:
  GradientKernel(const ConvProblem& problem, const Extents& block, const Extents& box, Lanes lanes,
                 bool in_place, std::atomic<bool>* finite)
      : by_groups_(lanes == Lanes::kGroups),
        largest_(ChannelsOf({{}, block}, kFilter, {{}, box}).size),
        taps_(problem.geometry.taps()),
        tap_stride_(by_groups_ ? RoundUp(block[kGroup], kLanes<T>) : kLanes<T>),
        dy_(ReadingOutput(problem.geometry), problem.y, largest_, !by_groups_,
            largest_[LaneAxis(lanes)] >= kLanes<T> &&
                    (!by_groups_ || problem.y.strides[kGroup] == 1)
                ? Aliasing::kUnpadded
                : Aliasing::kNever),
        slider_(problem, lanes, largest_, in_place, dy_.steps(), tap_stride_,
                SlideWeightGradient<T>),
        finite_(*finite) {}

  int64_t size() const { return (by_groups_ ? 1 : largest_[kGroup]) * taps_ * tap_stride_; }

  void Add(const Box& block, const Box& pixels, T* sums) {
    const Box box = ChannelsOf(block, kFilter, pixels);
    slider_.Load(box);
    T* const dy = const_cast<T*>(dy_.Load(box));
    for (int64_t group = 0; group < (by_groups_ ? 1 : box.size[kGroup]); ++group) {
      slider_.Run(group, {nullptr, sums + group * taps_ * tap_stride_, dy, nullptr, 0,
                          by_groups_ ? kLanes<T> : 0});
    }
  }

  View Finish(const Box& block, T* sums) const {
    if (!AllFinite(sums, size())) finite_ = false;
    if (!by_groups_) AddUpLanes(sums, size());
    return View::Of(sums, {0, by_groups_ ? 1 : taps_ * tap_stride_, 0,
                           block.size[kColumn] * tap_stride_, tap_stride_});
  }

 private:
  const bool by_groups_;
  const Extents largest_;
  const int64_t taps_, tap_stride_;
  Window<T> dy_;
  Slider<T> slider_;
  std::atomic<bool>& finite_;
};

template <typename T>
Boxes CutForSliding(ConvProblem problem, Lanes lanes, bool in_place, Workers workers) {
  ConvGeometry& g = problem.geometry;
  const bool by_groups = lanes == Lanes::kGroups;
  // Boxes that are read in place overlap for free, so they are cut as if they did not overlap.
  if (in_place) {
    for (SpatialAxis* axis : {&g.rows, &g.columns}) axis->taps = axis->stride, axis->dilation = 1;
  }
  const int64_t bytes = g.rows.reach() >= kWideWindowReach ? kWideWindowBoxBytes
                        : by_groups                        ? kBoxBytes
                                                           : kPlanarBoxBytes;
  Boxes boxes(g.output());
  boxes.SetUnit(by_groups ? kColumn : kRow, kRun);
  return CutOutput<T>(problem, lanes, boxes, bytes, by_groups ? 2 * kRun : 2 * kRun * kLanes<T>,
                      workers);
}

}  // namespace

template <typename T>
void DepthwiseForward(const ConvProblem& problem, Lanes lanes, Workers workers) {
  const PackedWeights<T> weights(
      problem, lanes == Lanes::kGroups ? std::optional<int>(kGroup) : std::nullopt, workers);
  // An infinite weight makes a NaN of the padding, as it does in every other kernel.
  const bool in_place =
      Slider<T>::SuitsInPlace(problem, lanes) && weights.AreFinite(problem.geometry);
  const Boxes boxes = CutForSliding<T>(problem, lanes, in_place, workers);
  ForEachBox<ForwardKernel<T>>(boxes, workers, problem, lanes, weights, boxes.largest(), in_place);
}

template <typename T>
bool DepthwiseWeightGradient(const ConvProblem& problem, Lanes lanes, Workers workers) {
  const ConvGeometry& g = problem.geometry;
  const bool in_place = lanes == Lanes::kGroups && Slider<T>::SuitsInPlace(problem, lanes);
  // The forward pass's cut, as blocks of groups times boxes of pixels.
  const Boxes cut = CutForSliding<T>(problem, lanes, in_place, workers);
  Boxes blocks = cut.Along({kGroup}, g.weights());
  while (blocks.Split(kFilter)) continue;
  Boxes boxes =
      cut.Along({kImage, kRow, kColumn}, {g.images, 1, 1, g.rows.output, g.columns.output});
  const int64_t most_pixels = kMostRunsPerSum * kRun * (lanes == Lanes::kGroups ? 1 : kLanes<T>);
  while (boxes.SplitPixels(g, most_pixels / 2, kRun * kLanes<T>)) continue;
  std::atomic<bool> finite = true;
  SumWeightGradient<T, GradientKernel<T>>(problem, blocks, boxes, workers, lanes, in_place,
                                          &finite);
  return finite;
}

template void DepthwiseForward<float>(const ConvProblem&, Lanes, Workers);
template void DepthwiseForward<double>(const ConvProblem&, Lanes, Workers);
template bool DepthwiseWeightGradient<float>(const ConvProblem&, Lanes, Workers);
template bool DepthwiseWeightGradient<double>(const ConvProblem&, Lanes, Workers);

}  // namespace numr
