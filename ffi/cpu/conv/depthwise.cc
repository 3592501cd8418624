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

// Only interleaved groups have a `period`, their number.
template <typename T>
class ForwardKernel {
 public:
  ForwardKernel(const ConvProblem& problem, Lanes lanes, const View& weights, int64_t period,
                const Extents& largest, bool in_place)
      : problem_(problem),
        by_groups_(lanes == Lanes::kGroups),
        weights_(weights),
        period_(period),
        output_(problem.y, largest, LaneAxis(lanes), largest[LaneAxis(lanes)] >= kLanes<T>),
        slider_(problem, lanes, largest, in_place, output_.strides(),
                period ? weights.strides[kColumn] : kLanes<T>, SlideForward<T>),
        bias_(RoundUp(by_groups_ ? largest[kGroup] : 1, kLanes<T>)) {}

  void Run(const Box& box) {
    slider_.Load(box);
    T* const y = output_.Start(box);
    for (int64_t filter = 0; filter < box.size[kChannel]; ++filter) {
      for (int64_t group = 0; group < (by_groups_ ? 1 : box.size[kGroup]); ++group) {
        Runs<T> runs = WeightsOf(box, box.begin[kChannel] + filter, box.begin[kGroup] + group);
        runs.y = y + filter * output_.strides()[kChannel];
        slider_.Run(group, runs);
      }
    }
    output_.Finish(box);
  }

 private:
  Runs<T> WeightsOf(const Box& box, int64_t filter, int64_t group) {
    const ConvGeometry& g = problem_.geometry;
    const T* const bias = reinterpret_cast<const T*>(problem_.bias);
    if (period_) {
      return {nullptr,
              weights_.as<T>(),
              nullptr,
              bias,
              0,
              0,
              uint32_t(period_),
              uint32_t(box.begin[kColumn] % period_)};
    }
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
  const View weights_;
  const int64_t period_;
  OutputBox<T> output_;
  Slider<T> slider_;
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
    if (!by_groups_) return FinishLaneSums(block, sums);
    return View::Of(sums, {0, 1, 0, block.size[kColumn] * tap_stride_, tap_stride_});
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
  if (in_place) problem = WithoutOverlap(problem);
  const int64_t bytes = g.rows.reach() >= kWideWindowReach ? kWideWindowBoxBytes
                        : by_groups                        ? kBoxBytes
                                                           : kPlanarBoxBytes;
  Boxes boxes(g.output());
  boxes.SetUnit(by_groups ? kColumn : kRow, kRun);
  return CutOutput<T>(problem, lanes, boxes, bytes, by_groups ? 2 * kRun : 2 * kRun * kLanes<T>,
                      workers);
}

template <typename T>
void SlideOverBoxes(const ConvProblem& problem, Lanes lanes, const View& weights, int64_t period,
                    bool in_place, Workers workers) {
  const Boxes boxes = CutForSliding<T>(problem, lanes, in_place, workers);
  ForEachBox<ForwardKernel<T>>(boxes, workers, problem, lanes, weights, period, boxes.largest(),
                               in_place);
}

// A row with its channels is one long row of a single group, under a window dilated by their
// number. Each tap's weights, and the bias, repeat along it.
template <typename T>
void InterleavedForward(ConvProblem p, Workers workers) {
  ConvGeometry& g = p.geometry;
  const int64_t period = g.groups, length = RoundUp(period + kLanes<T>, kLanes<T>);
  std::vector<T> table((g.taps() + 1) * length);
  const View weights = View::Of(table.data(), {0, 1, 0, g.columns.taps * length, length});
  Copy(p.w, weights, g.weights());
  T* const bias = &table[g.taps() * length];
  if (p.bias) std::copy_n(reinterpret_cast<const T*>(p.bias), period, bias);
  for (T* row = table.data(); row <= bias; row += length) {
    for (int64_t i = period; i < length; ++i) row[i] = row[i - period];
  }
  p.bias = reinterpret_cast<std::byte*>(bias);
  g.groups = p.x.strides[kColumn] = p.y.strides[kColumn] = 1;
  for (int64_t* size :
       {&g.columns.input, &g.columns.output, &g.columns.dilation, &g.columns.padding})
    *size *= period;
  SlideOverBoxes<T>(p, Lanes::kInterleaved, weights, period, false, workers);
}

}  // namespace

template <typename T>
void DepthwiseForward(const ConvProblem& problem, Lanes lanes, Workers workers) {
  if (lanes == Lanes::kInterleaved) return InterleavedForward<T>(problem, workers);
  const PackedWeights<T> weights(problem, lanes, workers);
  // An infinite weight makes a NaN of the padding, as it does in every other kernel.
  const bool in_place = Slider<T>::SuitsInPlace(problem, lanes) && weights.AreFinite();
  SlideOverBoxes<T>(problem, lanes, weights.view(), 0, in_place, workers);
}

template <typename T>
bool DepthwiseWeightGradient(const ConvProblem& problem, Lanes lanes, Workers workers) {
  const ConvGeometry& g = problem.geometry;
  const bool in_place = Slider<T>::SuitsInPlace(problem, lanes);
  auto [blocks, boxes] = BlocksOfGroups(g, CutForSliding<T>(problem, lanes, in_place, workers));
  const int64_t most_pixels = kMostRunsPerSum * kRun * (lanes == Lanes::kGroups ? 1 : kLanes<T>);
  while (boxes.SplitPixels(g, most_pixels / 2, kRun * kLanes<T>)) continue;
  std::atomic<bool> finite = true;
  SumWeightGradient<T, GradientKernel<T>>(problem, blocks, boxes, workers, lanes, in_place,
                                          &finite);
  return finite;
}

template void DepthwiseForward<BFloat16>(const ConvProblem&, Lanes, Workers);
template void DepthwiseForward<float>(const ConvProblem&, Lanes, Workers);
template void DepthwiseForward<double>(const ConvProblem&, Lanes, Workers);
template bool DepthwiseWeightGradient<float>(const ConvProblem&, Lanes, Workers);
template bool DepthwiseWeightGradient<double>(const ConvProblem&, Lanes, Workers);

}  // namespace numr
