// The direct convolution. The output is cut into boxes; for each, a Window presents the input and
// one call of Products per group does the arithmetic, with channels and taps as its steps. The
// ways to fill the lanes differ only in their tables:
//
//   lanes      rows              vectors           weights
//   channels   pixels            output channels   packed, a panel per vector
//   inputs     pixels            a few of those    the same, with a piece of channels per filter
//   pixels     output channels   runs of pixels    read in place
#include "cpu/conv/output_box.h"
#include "cpu/conv/packed_weights.h"
#include "cpu/conv/pairs.h"
#include "cpu/conv/passes.h"
#include "cpu/simd_intrinsics.h"

namespace numr {
namespace {

// A box's input stays in the L2 cache beside the weights.
constexpr int64_t kBoxBytes = 96 << 10;
// Each box reads all its weights, and needs this many pixels to be worth that; twice as many if
// they come from beyond the L2 cache.
constexpr int64_t kLeastPixels = 48;
constexpr size_t kCachedWeightBytes = 384 << 10;
constexpr size_t kTermsPerSweep = 16;  // as many streams as the hardware prefetches

// X is the type of the window's elements: T, or BFloat16 if they are multiplied in pairs.
template <typename T, typename X>
class DenseKernel {
  static constexpr int kPerFactor = sizeof(T) / sizeof(X);

 public:
  DenseKernel(const ConvProblem& problem, Lanes lanes, const PackedWeights<T>& weights,
              const Extents& largest)
      : problem_(problem),
        by_pixels_(lanes == Lanes::kPixels),
        factor_(lanes == Lanes::kInputs ? Factor::kPiece
                : kPerFactor == 2       ? Factor::kPair
                                        : Factor::kScalar),
        width_(lanes == Lanes::kInputs ? kPieces : kLanes<T>),
        weights_(weights),
        window_(problem.geometry, problem.x, InputsOf(problem.geometry, {{}, largest}).size,
                by_pixels_, ReadsInPlace(largest) ? Aliasing::kUnpadded : Aliasing::kNever),
        output_(problem.y, largest, LaneAxis(lanes), largest[LaneAxis(lanes)] >= width_) {
    if (problem.geometry.in_channels % kPerFactor) window_.Clear();  // the odd one's partner
    steps_.reserve(problem.geometry.in_channels * problem.geometry.taps());
    weights.ForEachTerm([&](int64_t channel, int64_t row, int64_t column) {
      const int64_t first = VectorStart(channel, problem.geometry.in_channels, kLanes<T> / width_);
      const int64_t x = first * window_.step(kChannel) + window_.Tap(row, column) / kPerFactor;
      const int64_t w = weights.view().Offset({0, 0, channel, row, column});
      steps_.push_back(by_pixels_ ? Step{w, x} : Step{x, w});
    });
  }

  void Run(const Box& box) {
    if (box.size != listed_) List(box.size);
    const X* const x = window_.Load(InputsOf(problem_.geometry, box));
    T* const y = output_.Start(box);
    const int64_t first_filter = box.begin[kChannel], filters = box.size[kChannel];
    for (int64_t i = 0; i < box.size[kGroup]; ++i) {
      const int64_t group = box.begin[kGroup] + i;
      const T* const inputs = reinterpret_cast<const T*>(x + i * window_.step(kGroup));
      const T* const w = weights_.view()
                             .At({by_pixels_ ? first_filter : first_filter / width_, group})
                             .template as<T>();
      Products<T> products{by_pixels_ ? w : inputs,
                           by_pixels_ ? inputs : w,
                           y + i * output_.strides()[kGroup],
                           steps_,
                           std::ssize(a_rows_),
                           std::ssize(c_vectors_),
                           a_rows_.data(),
                           c_rows_.data(),
                           b_vectors_.data(),
                           c_vectors_.data(),
                           factor_};
      T padded_bias[kLanes<T>] = {};
      if (problem_.bias) {
        products.start = by_pixels_ ? products.kBiasPerRow : products.kBiasPerVector;
        products.bias = reinterpret_cast<const T*>(problem_.bias) +
                        group * problem_.geometry.out_channels + first_filter;
        if (filters < width_)
          std::copy_n(std::exchange(products.bias, padded_bias), filters, padded_bias);
      }
      // Unpacked weights are swept a few terms at a time, which reads them in long stretches.
      const size_t sweep = weights_.unpacked() ? kTermsPerSweep : steps_.size();
      for (size_t first = 0; first < steps_.size(); first += sweep) {
        products.steps = std::span(steps_).subspan(first, std::min(sweep, steps_.size() - first));
        products.Run();
        products.start = products.kAccumulate;
      }
    }
    output_.Finish(box);
  }

 private:
  bool ReadsInPlace(const Extents& largest) const {
    const int64_t channels = problem_.geometry.in_channels;
    // Many planes would compete for the same cache sets.
    return by_pixels_ ? largest[kColumn] >= kLanes<T> && channels <= 4 : channels % kPerFactor == 0;
  }

  void List(const Extents& size) {
    listed_ = size;
    const Extents& y = output_.strides();
    const int64_t filter_stride = weights_.view().strides[kFilter];
    if (by_pixels_) {
      a_rows_ = Progression(size[kChannel], filter_stride);
      c_rows_ = Progression(size[kChannel], y[kChannel]);
      ListPixels(size, window_.steps(), kLanes<T>, b_vectors_);
      ListPixels(size, y, kLanes<T>, c_vectors_);
    } else {
      ListPixels(size, window_.steps(), 1, a_rows_);
      for (int64_t& offset : a_rows_) offset /= kPerFactor;
      ListPixels(size, y, 1, c_rows_);
      ListPixels({1, 1, 1, 1, size[kChannel]}, {0, 0, 0, 0, 1}, width_, c_vectors_);
      b_vectors_ = Progression(c_vectors_.size(), filter_stride);
    }
  }

  const ConvProblem& problem_;
  const bool by_pixels_;
  const Factor factor_;
  const int width_;  // of a vector of outputs
  const PackedWeights<T>& weights_;
  Window<X> window_;
  OutputBox<T> output_;
  std::vector<Step> steps_;
  Extents listed_{};
  Offsets a_rows_, c_rows_, b_vectors_, c_vectors_;
};

}  // namespace

template <typename T>
void DenseForward(const ConvProblem& problem, Lanes lanes, Workers workers) {
  const bool by_pixels = lanes == Lanes::kPixels;
  PackedWeights<T> weights(problem, lanes, workers);
  if (!weights.exact()) return DenseForward<T>(problem, Lanes::kChannels, workers);
  const bool far = Volume(problem.geometry.weights()) * sizeof(T) > kCachedWeightBytes;
  const int64_t least_pixels = (by_pixels ? 8 * kLanes<T> : kLeastPixels) * (far ? 2 : 1);
  const Boxes boxes = CutOutput<T>(problem, lanes, Boxes(problem.geometry.output()), kBoxBytes,
                                   least_pixels, workers);
  if constexpr (std::is_same_v<T, float>) {
    if (lanes == Lanes::kChannels && SuitsPairs(problem)) {
      weights.PairChannels(workers);
      return ForEachBox<DenseKernel<T, BFloat16>>(boxes, workers, problem, lanes, weights,
                                                  boxes.largest());
    }
  }
  ForEachBox<DenseKernel<T, T>>(boxes, workers, problem, lanes, weights, boxes.largest());
}

template void DenseForward<float>(const ConvProblem&, Lanes, Workers);
template void DenseForward<double>(const ConvProblem&, Lanes, Workers);

}  // namespace numr
