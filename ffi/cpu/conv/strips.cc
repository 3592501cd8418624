// Lays the strips of strip.h over boxes of planes. Arrays are used in place, unless their dtype or
// layout calls for a plain copy.
#include <atomic>

#include "cpu/conv/gradient_sum.h"
#include "cpu/conv/output_box.h"
#include "cpu/conv/packed_weights.h"
#include "cpu/conv/passes.h"
#include "cpu/conv/strip.h"

namespace numr {
namespace {

constexpr int64_t kBoxBytes = 96 << 10;    // a band of a plane, and the next, stay in the L2 cache
constexpr int64_t kLeastVectors = 16;      // in a box
constexpr int64_t kMostImagesPerSum = 32;  // in one box, as its rounding error grows with them

// One axis of a box, counted from its first window.
struct Frame {
  Frame(const SpatialAxis& along, int64_t first_output, int64_t count) {
    const int64_t spread = along.input_dilation,
                  start = first_output * along.stride - along.padding;
    const int64_t early = start & (spread - 1);  // a spreading strip starts at an input
    const int64_t origin = (start - early) / spread;
    const int64_t length = (early + (count - 1) * along.stride + along.reach()) / spread + 1;
    first_input = std::clamp<int64_t>(origin, 0, along.input);
    inputs = {first_input - origin, std::clamp<int64_t>(origin + length, 0, along.input) - origin};
    outputs = {early, early + count};
  }

  int64_t first_input;
  Span inputs, outputs;
};

template <typename T, typename Strip>
class Planes {
 public:
  using Weights = Vec<Real<T>>[Strip::kRows * Strip::kColumns];

  explicit Planes(const ConvProblem& problem) : problem_(problem) {}

  // Calls visit(filter, group, run) for the planes of a box, where run(weights, bias, done) walks
  // one, and calls done() after each strip.
  template <bool kWrites, typename Visit>
  NUMR_INLINE void ForEach(const Box& box, Visit visit) {
    const ConvGeometry& g = problem_.geometry;
    const Frame rows(g.rows, box.begin[kRow], box.size[kRow]),
        columns(g.columns, box.begin[kColumn], box.size[kColumn]);
    Box inputs = InputsOf(g, box);
    inputs.begin[kRow] = rows.first_input, inputs.size[kRow] = rows.inputs.end - rows.inputs.begin;
    inputs.begin[kColumn] = columns.first_input;
    inputs.size[kColumn] = columns.inputs.end - columns.inputs.begin;
    const View given_x = problem_.x.At(inputs.begin), given_y = problem_.y.At(box.begin);
    const View x = Staged(given_x, inputs.size, x_storage_),
               y = Staged(given_y, box.size, y_storage_);
    if (x.data != given_x.data) Copy(given_x, x, inputs.size);
    if (!kWrites && y.data != given_y.data) Copy(given_y, y, box.size);
    strips_.clear();
    for (int64_t i = 0; i * Strip::kOutputs < columns.outputs.end; ++i)
      strips_.emplace_back(i, columns.outputs, columns.inputs, g.columns.dilation);

    // A dilated window joins only rows that are as far apart.
    const int64_t spacing = g.rows.dilation;
    const int64_t x_lead = Lead(x, inputs.size), y_lead = Lead(y, box.size);
    for (int64_t phase = 0; phase < std::min(spacing, box.size[kRow]); ++phase) {
      const auto every = [&](Span span) {
        return Span{CeilDiv(std::max<int64_t>(span.begin - phase, 0), spacing),
                    CeilDiv(std::max<int64_t>(span.end - phase, 0), spacing)};
      };
      const Walk walk{every(rows.inputs), every(rows.outputs), spacing * x.strides[kRow],
                      g.columns.dilation, spacing * y.strides[kRow]};
      const int64_t x_corner =
          x.Offset({0, 0, 0, phase - rows.inputs.begin, -columns.inputs.begin});
      const int64_t y_corner =
          y.Offset({0, 0, 0, phase - rows.outputs.begin, -columns.outputs.begin});
      for (int64_t image = 0; image < box.size[kImage]; ++image) {
        for (int64_t filter = 0; filter < box.size[kChannel]; ++filter) {
          const T* from = x.At({image}).as<T>();
          T* to = y.At({image, 0, filter}).as<T>();
          for (int64_t group = 0; group < box.size[kGroup]; ++group) {
            visit(filter, group, [&](Weights& w, Wide<T> bias, auto done) NUMR_INLINE_LAMBDA {
              Ahead ahead{uintptr_t(from) + x_lead, uintptr_t(to) + y_lead};
              for (const Strip& strip : strips_)
                strip.Run(walk, from + x_corner, w, bias, to + y_corner, ahead), done();
            });
            from += x.strides[kGroup], to += y.strides[kGroup];
          }
        }
      }
    }
    if (kWrites && y.data != given_y.data) Copy(y, given_y, box.size);
  }

 private:
  // The view itself, or else dense room for a copy.
  static View Staged(const View& view, const Extents& size, Scratch<T>& storage) {
    if (view.dtype == kFloatDType<T> && view.strides[kColumn] == 1) return view;
    Extents strides;
    std::exclusive_scan(size.rbegin(), size.rend(), strides.rbegin(), int64_t{1},
                        std::multiplies());
    return View::Of(storage.Reserve(Volume(size)), strides);
  }

  static int64_t Lead(const View& view, const Extents& size) {
    return std::max<int64_t>((size[kRow] - 1) * view.strides[kRow] * sizeof(T), kPrefetchLead);
  }

  const ConvProblem& problem_;
  std::vector<Strip> strips_;
  Scratch<T> x_storage_, y_storage_;
};

// The weights in the order of their taps.
View ByTap(View weights, const ConvGeometry& g) {
  for (int axis : {kRow, kColumn}) {
    if (g.along(axis).reversed) weights = weights.Every(axis, g.along(axis).taps - 1, -1);
  }
  return weights;
}

template <typename T, typename Strip>
class ForwardKernel {
 public:
  ForwardKernel(const ConvProblem& problem, const View& weights)
      : problem_(problem), weights_(ByTap(weights, problem.geometry)), planes_(problem) {}

  void Run(const Box& box) {
    constexpr int kColumns = Strip::kColumns, kTaps = Strip::kRows * kColumns;
    const View weights = weights_.At({box.begin[kChannel], box.begin[kGroup]});
    const int64_t filters = problem_.geometry.out_channels;
    const Real<T>* bias = reinterpret_cast<const Real<T>*>(problem_.bias);
    if (bias) bias += box.begin[kGroup] * filters + box.begin[kChannel];
    planes_.template ForEach<true>(box, [&](int64_t filter, int64_t group,
                                            auto run) NUMR_INLINE_LAMBDA {
      Vec<Real<T>> w[kTaps];
      const Real<T>* const window = weights.At({filter, group}).template as<Real<T>>();
      Unroll<kTaps>([&](auto i) NUMR_INLINE_LAMBDA {
        w[i] = Splat(
            window[i / kColumns * weights.strides[kRow] + i % kColumns * weights.strides[kColumn]]);
      });
      run(w, WideSplat<T>(Splat(bias ? bias[group * filters + filter] : 0)), [] {});
    });
  }

 private:
  const ConvProblem& problem_;
  const View weights_;
  Planes<T, Strip> planes_;
};

// A block has one filter per group, and each sum is a whole vector.
template <typename T, typename Strip>
class GradientKernel {
 public:
  GradientKernel(const ConvProblem& problem, const Extents& block, const Extents&,
                 std::atomic<bool>* finite)
      : size_(block[kGroup] * kPerGroup), planes_(problem), finite_(*finite) {}

  int64_t size() const { return size_; }

  void Add(const Box& block, const Box& box, T* sums) {
    const auto add = [&](int64_t, int64_t group, auto run) NUMR_INLINE_LAMBDA {
      Vec<T> w[kTaps] = {};
      // Each strip has a subtotal, as the rounding error grows with the length of a sum.
      run(w, Vec<T>{}, [&]() NUMR_INLINE_LAMBDA {
        Unroll<kTaps>([&](auto i) NUMR_INLINE_LAMBDA {
          T* const sum = sums + group * kPerGroup + i * kLanes<T>;
          Store(sum, Load(sum) + std::exchange(w[i], Vec<T>{}));
        });
      });
    };
    planes_.template ForEach<false>(ChannelsOf(block, kFilter, box), add);
  }

  View Finish(const Box& block, T* sums) const {
    if (!AllFinite(sums, size_)) finite_ = false;
    return FinishLaneSums(block, sums);
  }

 private:
  static constexpr int kTaps = Strip::kRows * Strip::kColumns, kPerGroup = kTaps * kLanes<T>;

  const int64_t size_;
  Planes<T, Strip> planes_;
  std::atomic<bool>& finite_;
};

template <typename T>
Boxes CutForStrips(const ConvProblem& problem, Workers workers) {
  return CutOutput<T>(WithoutOverlap(problem), Lanes::kPixels, Boxes(problem.geometry.output()),
                      kBoxBytes, kLeastVectors * kLanes<T>, workers);
}

// Calls visit.operator()<Strip>() with the one for this geometry.
template <typename T, bool kGradient, typename Visit>
void VisitStrip(const ConvGeometry& g, Visit visit) {
  Unroll<std::max(kWidestStrip, kWidestFlatStrip) + 1>([&](auto taps) {
    constexpr int kTaps = taps;
    if (g.columns.taps != kTaps) return;
    if constexpr (IsStripWindow(1, kTaps, kGradient)) {
      if (g.rows.taps == 1) return visit.template operator()<FlatStrip<T, kTaps, kGradient>>();
    }
    if constexpr (IsStripWindow(kTaps, kTaps, kGradient)) {
      if constexpr (!kGradient) {
        if (g.rows.input_dilation == 2)
          return visit.template operator()<SpreadingStrip<T, kTaps>>();
      }
      g.rows.stride == 1 ? visit.template operator()<Strip<T, kTaps, 1, kGradient>>()
                         : visit.template operator()<Strip<T, kTaps, 2, kGradient>>();
    }
  });
}

}  // namespace

template <typename T>
bool StripForward(const ConvProblem& problem, Workers workers) {
  const PackedWeights<Real<T>> weights(problem, Lanes::kPixels, workers);
  if (!weights.AreFinite()) return false;
  const Boxes boxes = CutForStrips<T>(problem, workers);
  VisitStrip<T, false>(problem.geometry, [&]<typename Strip>() {
    ForEachBox<ForwardKernel<T, Strip>>(boxes, workers, problem, weights.view());
  });
  return true;
}

template <typename T>
bool StripWeightGradient(const ConvProblem& problem, Workers workers) {
  auto cut = BlocksOfGroups(problem.geometry, CutForStrips<T>(problem, workers));
  while (cut.second.largest()[kImage] > kMostImagesPerSum && cut.second.Split(kImage)) continue;
  std::atomic<bool> finite = true;
  VisitStrip<T, true>(problem.geometry, [&]<typename Strip>() {
    SumWeightGradient<T, GradientKernel<T, Strip>>(problem, cut.first, cut.second, workers,
                                                   &finite);
  });
  return finite;
}

#ifdef __AVX512F__  // kHasBFloat16Strips
template bool StripForward<BFloat16>(const ConvProblem&, Workers);
#endif
template bool StripForward<float>(const ConvProblem&, Workers);
template bool StripForward<double>(const ConvProblem&, Workers);
template bool StripWeightGradient<float>(const ConvProblem&, Workers);
template bool StripWeightGradient<double>(const ConvProblem&, Workers);

}  // namespace numr
