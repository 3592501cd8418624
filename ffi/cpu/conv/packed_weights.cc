#include "cpu/conv/packed_weights.h"

#include <cmath>
#include <limits>

#include "cpu/conv/pairs.h"
#include "cpu/simd_intrinsics.h"

namespace numr {
namespace {

// With so few, each weight is read only once or twice, and packing it would cost more.
constexpr int64_t kMostPixelsUnpacked = 12;
// Panels whose vectors adjoin in the source are packed together, to read whole cache lines.
constexpr int kPanelsTogether = 8, kFiltersTogether = 32;

}  // namespace

template <typename T>
PackedWeights<T>::PackedWeights(const ConvProblem& problem, Lanes lanes, Workers workers)
    : g_(problem.geometry),
      view_(problem.w),
      depth_(lanes == Lanes::kInputs ? CeilDiv(g_.in_channels, kPieceLanes<T>) : g_.in_channels),
      // The order of the terms follows the source's, so that packing copies or transposes long
      // runs.
      channels_inner_(problem.w.strides[kChannel] < problem.w.strides[kColumn] || g_.taps() == 1 ||
                      lanes == Lanes::kInputs) {
  workers = workers.For(Volume(g_.weights()) / 2);
  if (lanes == Lanes::kInputs) {
    // Only the depthwise kernels keep bfloat16, and they never take these lanes.
    if constexpr (std::floating_point<T>) PackPieces(problem.w, workers);
  } else if (lanes != Lanes::kPixels) {
    PackVectors(problem.w, lanes == Lanes::kGroups ? kGroup : kFilter, workers);
  } else if (!ReadsWeightsInPlace(problem)) {
    Convert(problem.w, workers);
  }
}

template <typename T>
Extents PackedWeights<T>::DenseStrides() const {
  const int64_t tap = channels_inner_ ? depth_ : 1;
  return {terms(), terms() * g_.out_channels, channels_inner_ ? 1 : g_.taps(),
          g_.columns.taps * tap, tap};
}

template <typename T>
void PackedWeights<T>::ReservePanels(int axis, int64_t vectors) {
  const int other = kGroup + kFilter - axis;
  const int64_t panel = terms() * kLanes<T>;
  packed_ = g_.weights()[other] * vectors * panel;
  view_ = View::Of(storage_.Reserve(packed_), DenseStrides());
  for (int64_t& stride : view_.strides) stride *= kLanes<T>;
  view_.strides[axis] = panel, view_.strides[other] = vectors * panel;
}

template <typename T>
void PackedWeights<T>::Convert(const View& w, Workers workers) {
  view_ = View::Of(storage_.Reserve(Volume(g_.weights())), DenseStrides());
  ParallelRanges(workers, g_.out_channels, kFiltersTogether, [&](int64_t begin, int64_t end) {
    Extents size = g_.weights();
    size[kFilter] = end - begin;
    Copy(w.At({begin}), view_.At({begin}), size);
  });
}

template <typename T>
void PackedWeights<T>::PackVectors(const View& w, int axis, Workers workers) {
  const int other = kGroup + kFilter - axis;
  const int64_t count = g_.weights()[axis], vectors = CeilDiv(count, kLanes<T>);
  const bool has_vectors = w.dtype == kFloatDType<T> && w.strides[axis] == 1 && count >= kLanes<T>;
  unpacked_ = has_vectors && axis == kFilter && count % kLanes<T> == 0 &&
              Pixels(g_.output()) <= kMostPixelsUnpacked;
  if (unpacked_) {
    view_.strides[axis] = kLanes<T>;
    return;
  }
  ReservePanels(axis, vectors);
  if (count < kLanes<T>) std::fill_n(view_.as<T>(), packed_, T{});
  const int64_t panel = view_.strides[axis];
  const auto start_of = [&](int64_t i) {
    Extents at{};
    at[other] = i / vectors, at[axis] = VectorStart<T>(i % vectors, count);
    return w.At(at);
  };
  ParallelRanges(workers, packed_ / panel, kPanelsTogether, [&](int64_t i, int64_t end) {
    while (i < end) {
      T* to = view_.as<T>() + i * panel;
      if (has_vectors) {
        const T* from[kPanelsTogether];
        int together = 0;
        while (together < kPanelsTogether && i < end)
          from[together++] = start_of(i++).template as<T>();
        ForEachTerm([&](int64_t channel, int64_t row, int64_t column) {
          const int64_t at = w.Offset({0, 0, channel, row, column});
          for (int j = 0; j < together; ++j) Store(to + j * panel, Load(from[j] + at));
          to += kLanes<T>;
        });
      } else {
        Extents size = g_.weights();
        size[other] = 1, size[axis] = std::min<int64_t>(count, kLanes<T>);
        View target = View::Of(to, view_.strides);
        target.strides[axis] = 1;
        Copy(start_of(i++), target, size);
      }
    }
  });
}

// The last piece of channels steps back to fit. A channel that is then in two pieces has half its
// weight in each, since a zero would turn an infinite input into NaN.
template <typename T>
void PackedWeights<T>::PackPieces(const View& w, Workers workers)
  requires std::floating_point<T>
{
  const int64_t filters = g_.out_channels, channels = g_.in_channels;
  const int64_t vectors = CeilDiv(filters, kPieces), filter = g_.taps() * channels;
  ReservePanels(kFilter, vectors);
  ParallelRanges(workers, g_.groups * vectors, 1, [&](int64_t begin, int64_t end) {
    std::vector<T> dense(kPieces * filter);
    T* to = view_.as<T>() + begin * view_.strides[kFilter];
    for (int64_t i = begin; i < end; ++i) {
      Copy(w.At({VectorStart(i % vectors, filters, kPieces), i / vectors}),
           View::Of(dense.data(), {filter, 0, 1, g_.columns.taps * channels, channels}),
           {std::min<int64_t>(filters, kPieces), 1, channels, g_.rows.taps, g_.columns.taps});
      for (size_t tap = 0; tap < dense.size(); tap += channels) {
        for (int64_t c = channels - kPieceLanes<T>; c < (depth_ - 1) * kPieceLanes<T>; ++c) {
          T& weight = dense[tap + c];
          if (weight != 0 && std::abs(weight) < 2 * std::numeric_limits<T>::min()) exact_ = false;
          weight /= 2;
        }
      }
      for (int64_t tap = 0; tap < filter; tap += channels) {
        for (int64_t c = 0; c < depth_; ++c, to += kLanes<T>)
          Store(to, LoadPieces(&dense[tap + VectorStart(c, channels, kPieceLanes<T>)], filter));
      }
    }
  });
}

template <typename T>
void PackedWeights<T>::PairChannels(Workers workers) {
  const View single = view_;
  const Scratch<T> single_storage = std::exchange(storage_, {});
  const int64_t vectors = CeilDiv(g_.out_channels, kLanes<T>), next = single.strides[kChannel];
  depth_ = CeilDiv(depth_, 2);
  ReservePanels(kFilter, vectors);
  ParallelRanges(workers.For(packed_ / 4), g_.groups * vectors, 1, [&](int64_t panel, int64_t end) {
    for (float* to = view_.as<float>() + panel * view_.strides[kFilter]; panel < end; ++panel) {
      ForEachTerm([&](int64_t pair, int64_t row, int64_t column) {
        const float* const from = single.At({panel, 0, 2 * pair, row, column}).as<float>();
        Store(to, Squeeze(Load(from),
                          2 * pair + 1 < g_.in_channels ? Load(from + next) : Vec<float>{}));
        to += kLanes<float>;
      });
    }
  });
}

template <typename T>
bool PackedWeights<T>::AreFinite() const {
  if (packed_) return AllFinite(view_.as<T>(), packed_);
  bool finite = true;
  ForEachTerm([&](int64_t channel, int64_t row, int64_t column) {
    for (int64_t filter = 0; filter < g_.out_channels; ++filter) {
      const T* const w = view_.At({filter, 0, channel, row, column}).template as<T>();
      for (int64_t i = 0; i < g_.groups; ++i) finite &= std::isfinite(w[i * view_.strides[kGroup]]);
    }
  });
  return finite;
}

template class PackedWeights<BFloat16>;
template class PackedWeights<float>;
template class PackedWeights<double>;

}  // namespace numr
