// What the kernels of the forward pass share, and the kernels that each pass chooses among.
#pragma once

#include "cuda/conv/sweep.cuh"

namespace numr {

// In tiles of channels. A cut between slices is seldom aligned, so two
// blocks write parts of one sector; yet much wider slices crowd a pixel's neighbours out of L1.
inline constexpr int kWidestForwardSlice = 128;

template <typename T>
struct ForwardArrays {
  ForwardArrays(const ConvProblem& p, const Sweep& sweep, const Broadcast& batch)
      : x(p.x.as<typename T::Stored>()),
        w(p.w.as<typename T::Stored>() + sweep.first_weight),
        bias(reinterpret_cast<const T::Real*>(p.bias)),
        y(p.y.data),
        rounds(p.y.dtype == p.x.dtype),
        bias_stride(p.geometry.groups * p.geometry.out_channels),
        batch(batch) {}

  const T::Stored *x, *w;
  const T::Real* bias;
  std::byte* y;
  bool rounds;  // y to the format of x; otherwise it holds Reals
  int64_t bias_stride;
  DeviceBroadcast<int32_t> batch;
};

// The outputs of a thread's strip, for each filter or group of its tile. They start as the bias.
template <typename T>
class StripSums {
 public:
  using Real = T::Real;

  NUMR_DEVICE StripSums(const Sweep& s, const ForwardArrays<T>& arrays, int bias_item,
                        Sweep::Channels first)
      : s_(s), arrays_(arrays), first_(first) {
#pragma unroll
    for (int v = 0; v < T::kWidth; ++v) {
      const int channel = first.group * s.filters + first.filter + v;
      const bool biased = arrays.bias && v / T::kGroups < filters();
      const Real bias = biased ? arrays.bias[bias_item * arrays.bias_stride + channel] : 0;
      for (Real& sum : at[v]) sum = bias;
    }
  }

  NUMR_DEVICE int filters() const { return min(s_.filters - first_.filter, T::kFilters); }

  NUMR_DEVICE void Store(int image, Sweep::Place place, typename T::Format format) const {
    const Strides& strides = s_.y;
    const int64_t start =
        image * strides.image + (first_.group * strides.group + first_.filter * strides.channel +
                                 place.across * strides.across + place.along * strides.along);
    const int step = s_.output_step.value(), left = s_.along.output - place.along;
    const auto store = [&](auto encoding) {
      constexpr int kRun = T::kPacked ? kRowPack : 1;
      using Out = decltype(encoding)::Stored;
#pragma unroll
      for (int f = 0; f < T::kFilters; ++f) {
        Out* y = reinterpret_cast<Out*>(arrays_.y) + start + f * strides.channel;
#pragma unroll
        for (int r = 0; r < kStrip; r += kRun, y += kRun * step * strides.along) {
          Pack<Out, kRun * T::kGroups> pack;
          for (int i = 0; i < kRun * T::kGroups; ++i)
            pack.at[i] = encoding.Encode(at[f + i / kRun][r + i % kRun]);
          if (f < filters() && r * step < left) *reinterpret_cast<decltype(pack)*>(y) = pack;
        }
      }
    };
    sizeof(typename T::Stored) < sizeof(Real) && arrays_.rounds ? store(format)
                                                                : store(WideFloats<Real>());
  }

  Real at[T::kWidth][kStrip];

 private:
  const Sweep& s_;
  const ForwardArrays<T>& arrays_;
  const Sweep::Channels first_;
};

enum class ConvAlgorithm { kStrips, kFilterBank, kPatches };

// These decline what cuDNN does better.
ConvAlgorithm ChooseForward(const ConvProblem& problem, const Broadcast& batch);
ConvAlgorithm ChooseWeightGradient(const ConvProblem& problem, const Broadcast& batch);

// Of a batch's input and output, which workspace must stay within.
inline int64_t ImageBytes(const ConvProblem& p, int64_t images) {
  return images * (p.x.strides[kImage] + p.y.strides[kImage]) * p.x.dtype.bytes;
}

// These return false if the problem is not one of the few that they take.
bool ForwardByMarching(const ConvProblem& problem, const Broadcast& batch, const Workers& workers);
bool WeightGradientByMarching(const ConvProblem& problem, const Workers& workers);

bool SuitsFilterBank(const ConvProblem& problem, const Broadcast& batch);
void ForwardByFilterBank(const ConvProblem& problem, const Broadcast& batch,
                         const Workers& workers);

// These take one set of weights.
void ForwardByPatches(const ConvProblem& problem, const Workers& workers);
void WeightGradientByPatches(const ConvProblem& problem, const Workers& workers);

}  // namespace numr
