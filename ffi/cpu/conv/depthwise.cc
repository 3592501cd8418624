// Convolution with one input channel per group. Without channels to share them, loads would bound a
// plain product, so this kernel reuses them along the window: a run of outputs slides along one
// axis, and each input vector serves every tap that passes over it. Such taps form a chain.
//
// With groups in the lanes, outputs slide along the columns, and an input of the right dtype and
// layout is read in place, its padding skipped. With pixels in the lanes, they slide along the rows
// or, if those are few, along the vectors of a row, in the Window's padded copy.
//
// Little arithmetic is left to hide memory behind, so each box prefetches the next.
#include "cpu/conv/output_box.h"
#include "cpu/conv/packed_weights.h"
#include "cpu/conv/passes.h"
#include "cpu/prefetch.h"
#include "cpu/simd_intrinsics.h"

namespace numr {
namespace {

// The run's sums, a chain's weights and one input fill sixteen registers.
constexpr int kRun = 8;
constexpr int kLongestChain = 7;
// A box, its copy and the next box share the L2 cache. Smaller ones cost more in set-up.
constexpr int64_t kPlanarBoxBytes = 48 << 10;
constexpr int64_t kBoxBytes = 96 << 10;

struct Chain {
  int64_t x, w;           // offsets of its first input and weight
  int64_t across, along;  // the input position of its first tap, from the window's
  int taps;
};

// What is the same for many runs. Steps are in elements.
struct Slide {
  std::span<const Chain> chains;
  int64_t x_step, w_step, y_step;
  // For a clipped run: the input positions that exist, and the distance between outputs' windows.
  uint64_t length, stride;
};

// With kClipped, only `count` outputs are written, and inputs outside the slide's length are zero.
// `position` is that of the first output's window.
template <bool kClipped, typename T>
NUMR_INLINE void Run(const Slide& slide, const T* x, const T* w, Vec<T> bias, T* y,
                     int64_t position, int64_t count) {
  alignas(kVectorBytes) static constexpr T kZeros[kLanes<T>] = {};
  const int64_t x_step = slide.x_step;
  Vec<T> sums[kRun];
  Unroll<kRun>([&](auto j) NUMR_INLINE_LAMBDA { sums[j] = bias; });
  for (const Chain& chain : slide.chains) {
    const auto add = [&]<int kTaps>() NUMR_INLINE_LAMBDA {
      Vec<T> weights[kTaps];
      Unroll<kTaps>([&](auto k)
                        NUMR_INLINE_LAMBDA { weights[k] = Load(w + chain.w + k * slide.w_step); });
      const T* at = x + chain.x;
      uint64_t place = position + chain.along;
      Unroll<kRun + kTaps - 1>([&](auto i) NUMR_INLINE_LAMBDA {
        const bool exists = !kClipped || ((place < slide.length) & (i < count + kTaps - 1));
        Vec<T> input = Load(exists ? at : kZeros);
        KeepInRegister(input);
        Unroll<kTaps>([&](auto k) NUMR_INLINE_LAMBDA {
          if constexpr (0 <= i - k && i - k < kRun) sums[i - k] += input * weights[k];
        });
        at += x_step, place += slide.stride;
        asm("" : "+r"(at));  // one running pointer, in place of a spilled table of offsets
      });
    };
    static_assert(kLongestChain == 7);
    switch (chain.taps) {
      case 1:
        add.template operator()<1>();
        break;
      case 2:
        add.template operator()<2>();
        break;
      case 3:
        add.template operator()<3>();
        break;
      case 4:
        add.template operator()<4>();
        break;
      case 5:
        add.template operator()<5>();
        break;
      case 6:
        add.template operator()<6>();
        break;
      default:
        add.template operator()<7>();
    }
  }
  const int64_t y_step = slide.y_step;
  Unroll<kRun>([&](auto j) NUMR_INLINE_LAMBDA {
    if (!kClipped || j < count) Store(y, sums[j]);
    y += y_step;
  });
}

// Runs side by side: one per vector of `width` lanes, with weights `w_stride` apart.
template <typename T>
struct Runs {
  const T *x, *w, *bias;
  T* y;
  int64_t width, w_stride;  // with no stride, they share one bias too
  int64_t position, count;
};

template <bool kClipped, typename T>
[[gnu::noinline]] void RunAcross(const Slide slide, const Runs<T> runs, Prefetcher (&ahead)[2]) {
  const T* w = runs.w;
  for (int64_t v = 0; v * kLanes<T> < runs.width; ++v, w += runs.w_stride) {
    const int64_t at = VectorStart<T>(v, runs.width);
    ahead[0].Step(), ahead[1].Step();
    Run<kClipped>(slide, runs.x + at, w, Load(runs.bias + (runs.w_stride ? at : 0)), runs.y + at,
                  runs.position, runs.count);
  }
}

template <typename T>
class DepthwiseKernel {
 public:
  DepthwiseKernel(const ConvProblem& problem, Lanes lanes, const PackedWeights<T>& weights,
                  const Extents& largest)
      : problem_(problem),
        g_(problem.geometry),
        by_groups_(lanes == Lanes::kGroups),
        weights_(weights.view()),
        axis_(by_groups_ || largest[kRow] < kRun / 2 ? kColumn : kRow),
        window_(g_, problem.x, InputsOf(g_, {{}, largest}).size, !by_groups_,
                largest[LaneAxis(lanes)] < kLanes<T> ? Aliasing::kNever
                : by_groups_                         ? Aliasing::kEvenIfPadded
                                                     : Aliasing::kUnpadded),
        output_(problem.y, largest, LaneAxis(lanes), largest[LaneAxis(lanes)] >= kLanes<T>),
        spacing_(!by_groups_ && axis_ == kColumn ? kLanes<T> : 1),
        bias_(RoundUp(by_groups_ ? largest[kGroup] : 1, kLanes<T>)) {
    slide_.x_step = spacing_ * window_.step(axis_);
    slide_.y_step = spacing_ * output_.strides()[axis_];
    slide_.stride = spacing_ * g_.along(axis_).stride;
    LinkChains();
    slide_.chains = chains_;
  }

  void Run(const Box& box) {
    const T* const x = window_.Load(InputsOf(g_, box));
    T* const y = output_.Start(box);
    PlanPrefetch(box);
    const Extents& y_strides = output_.strides();
    for (int64_t filter = 0; filter < box.size[kChannel]; ++filter) {
      for (int64_t group = 0; group < (by_groups_ ? 1 : box.size[kGroup]); ++group) {
        Runs<T> runs = WeightsOf(box, box.begin[kChannel] + filter, box.begin[kGroup] + group);
        for (int64_t image = 0; image < box.size[kImage]; ++image) {
          runs.x = x + image * window_.step(kImage) + group * window_.step(kGroup);
          runs.y = y + image * y_strides[kImage] + group * y_strides[kGroup] +
                   filter * y_strides[kChannel];
          if (axis_ == kRow) {
            RunLine(box, runs);
            continue;
          }
          for (int64_t row = 0; row < box.size[kRow]; ++row) {
            if (window_.aliases()) KeepChainsInside(box.begin[kRow] + row);
            RunLine(box, runs);
            runs.x += window_.step(kRow), runs.y += y_strides[kRow];
          }
        }
      }
    }
    output_.Finish(box);
  }

 private:
  // Taps `period` apart form a chain if the later one reads what the earlier does at the next
  // output.
  void LinkChains() {
    const SpatialAxis &along = g_.along(axis_), &across = g_.along(kRow + kColumn - axis_);
    const auto weight = [](const SpatialAxis& a, int64_t tap) {
      return a.reversed ? a.taps - 1 - tap : tap;
    };
    const auto offsets = [&](int64_t line, int64_t tap) {
      int64_t row = weight(across, line), column = weight(along, tap);
      if (axis_ == kRow) std::swap(row, column);
      return Step{window_.Tap(row, column), (row * g_.columns.taps + column) * kLanes<T>};
    };
    const int64_t period = std::max<int64_t>(slide_.stride / along.dilation, 1);
    const bool links = period < along.taps && period * along.dilation == int64_t(slide_.stride) &&
                       offsets(0, period).a - offsets(0, 0).a == slide_.x_step;
    slide_.w_step = links ? offsets(0, period).b - offsets(0, 0).b : 0;
    for (int64_t line = 0; line < across.taps; ++line) {
      for (int64_t first = 0; first < (links ? period : along.taps); ++first) {
        const int64_t taps = links ? CeilDiv(along.taps - first, period) : 1;
        const Chunks pieces{taps, CeilDiv(taps, kLongestChain)};
        for (int64_t i = 0; i < pieces.count; ++i) {
          const int64_t tap = first + pieces.Begin(i) * period;
          const auto [x, w] = offsets(line, tap);
          chains_.push_back(
              {x, w, line * across.dilation, tap * along.dilation, int(pieces.Size(i))});
        }
      }
    }
  }

  void KeepChainsInside(int64_t output_row) {
    const int64_t top = output_row * g_.rows.stride - g_.rows.padding;
    const auto before = [&](int64_t row) {
      return std::ranges::partition_point(
          chains_, [=](const Chain& chain) { return top + chain.across < row; });
    };
    slide_.chains = {before(0), before(g_.rows.input)};
  }

  Runs<T> WeightsOf(const Box& box, int64_t filter, int64_t group) {
    const T* const bias = reinterpret_cast<const T*>(problem_.bias);
    for (int64_t i = 0; bias && i < (by_groups_ ? box.size[kGroup] : kLanes<T>); ++i) {
      bias_[i] = bias[(group + i * by_groups_) * g_.out_channels + filter];
    }
    const T* const w =
        weights_.At({filter, by_groups_ ? group / kLanes<T> : group}).template as<T>();
    if (by_groups_)
      return {nullptr, w, bias_.data(), nullptr, box.size[kGroup], weights_.strides[kGroup], 0, 0};
    T* const splats = splats_.Reserve(g_.taps() * kLanes<T>);
    for (int64_t row = 0, i = 0; row < g_.rows.taps; ++row) {
      for (int64_t column = 0; column < g_.columns.taps; ++column, i += kLanes<T>) {
        Store(splats + i,
              Splat(w[row * weights_.strides[kRow] + column * weights_.strides[kColumn]]));
      }
    }
    return {nullptr, splats, bias_.data(), nullptr, axis_ == kRow ? box.size[kColumn] : 1, 0, 0, 0};
  }

  // All outputs along the sliding axis. The last run steps back to fit, if it can.
  void RunLine(const Box& box, const Runs<T>& line) {
    const SpatialAxis& along = g_.along(axis_);
    const int64_t size = box.size[axis_], span = kRun * spacing_;
    // Positions count from the input's start in place, and from the box's in a copy.
    const int64_t origin = window_.aliases() ? box.begin[axis_] * along.stride - along.padding : 0;
    slide_.length = window_.aliases() ? along.input : (size - 1) * along.stride + along.reach() + 1;
    slide_.length -= size >= spacing_ ? (spacing_ - 1) * along.stride : 0;  // a vector must fit
    const auto run = [&](int64_t at, int64_t count) {
      Runs<T> runs = line;
      runs.x += at * window_.step(axis_), runs.y += at * output_.strides()[axis_];
      runs.position = origin + at * along.stride, runs.count = count;
      const bool inside = count == kRun && runs.position >= 0 &&
                          uint64_t(runs.position + (span - spacing_) * along.stride +
                                   along.reach()) < slide_.length;
      inside ? RunAcross<false>(slide_, runs, ahead_) : RunAcross<true>(slide_, runs, ahead_);
    };
    if (size >= span) {
      for (int64_t at = 0; at < size; at += span) run(std::min(at, size - span), kRun);
    } else {
      run(0, size / spacing_);
      if (size % spacing_) run(std::max<int64_t>(size - spacing_, 0), 1);
    }
  }

  // The next box usually follows this one in memory, if this one is a single stretch of it.
  void PlanPrefetch(const Box& box) {
    const int64_t steps = CeilDiv(Volume(box.size), kRun * kLanes<T>);
    const auto after = [&](const View& view, const Box& part, int64_t overlap) {
      const int64_t span = view.Offset(part.size) - view.Offset({1, 1, 1, 1, 1}) + 1;
      if (span > 2 * Volume(part.size)) return Prefetcher();
      return Prefetcher(view.At(part.begin).data + (span + overlap) * view.dtype.bytes,
                        span * view.dtype.bytes, steps);
    };
    Box inputs = InputsOf(g_, box);
    for (int axis : {kRow, kColumn}) {
      inputs.begin[axis] *= g_.along(axis).stride;
      inputs.size[axis] = std::min(inputs.size[axis] * g_.along(axis).stride, g_.along(axis).input);
    }
    const bool band = box.size[kRow] < g_.rows.output;
    ahead_[0] = after(problem_.x, inputs,
                      band ? (g_.rows.reach() - g_.rows.padding) * problem_.x.strides[kRow] : 0);
    ahead_[1] = after(problem_.y, box, 0);
  }

  const ConvProblem& problem_;
  const ConvGeometry& g_;
  const bool by_groups_;
  const View weights_;
  const int axis_;  // that outputs slide along
  Window<T> window_;
  OutputBox<T> output_;
  const int64_t spacing_;  // between the outputs of a run
  std::vector<Chain> chains_;
  Slide slide_{};
  Prefetcher ahead_[2];
  std::vector<T> bias_;
  Scratch<T> splats_;
};

}  // namespace

template <typename T>
void DepthwiseForward(const ConvProblem& problem, Lanes lanes, Workers workers) {
  const bool by_groups = lanes == Lanes::kGroups;
  const PackedWeights<T> weights(problem, by_groups ? std::optional<int>(kGroup) : std::nullopt,
                                 workers);
  // Boxes that are read in place overlap for free, so they are cut as if they did not overlap.
  ConvProblem cut = problem;
  const bool in_place =
      by_groups && problem.x.dtype == kFloatDType<T> && problem.x.strides[kGroup] == 1;
  for (SpatialAxis* axis : {&cut.geometry.rows, &cut.geometry.columns}) {
    if (in_place) axis->taps = axis->stride, axis->dilation = 1;
  }
  const Boxes boxes = CutOutput<T>(cut, lanes, by_groups ? kBoxBytes : kPlanarBoxBytes,
                                   by_groups ? 2 * kRun : 2 * kRun * kLanes<T>, workers);
  ForEachBox<DepthwiseKernel<T>>(boxes, workers, problem, lanes, weights, boxes.largest());
}

template void DepthwiseForward<float>(const ConvProblem&, Lanes, Workers);
template void DepthwiseForward<double>(const ConvProblem&, Lanes, Workers);

}  // namespace numr
