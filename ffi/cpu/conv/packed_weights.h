#pragma once

#include <cmath>

#include "cpu/conv/output_box.h"

namespace numr {

// The weights in the arithmetic's type. With a `lane_axis`, kFilter or kGroup, each vector along it
// gets a panel that holds one vector per term. Without, they are left in place if they can be.
template <typename T>
class PackedWeights {
 public:
  PackedWeights(const ConvProblem& problem, std::optional<int> lane_axis, Workers workers)
      : view_(problem.w) {
    const ConvGeometry& g = problem.geometry;
    const int64_t terms = g.in_channels * g.taps();
    // The order of the terms follows the source's, so that packing copies or transposes long runs.
    channels_inner_ = problem.w.strides[kChannel] < problem.w.strides[kColumn] || g.taps() == 1;
    const int64_t tap = channels_inner_ ? g.in_channels : 1;
    const Extents strides = {terms, terms * g.out_channels, channels_inner_ ? 1 : g.taps(),
                             g.columns.taps * tap, tap};
    if (!lane_axis) {
      if (ReadsWeightsInPlace(problem)) return;
      view_ = View::Of(storage_.Reserve(Volume(g.weights())), strides);
      ParallelRanges(workers.For(Volume(g.weights()) / 2), g.out_channels, kFiltersTogether,
                     [&](int64_t begin, int64_t end) {
                       Extents size = g.weights();
                       size[kFilter] = end - begin;
                       Copy(problem.w.At({begin}), view_.At({begin}), size);
                     });
      return;
    }
    const int lanes = *lane_axis, other = kGroup + kFilter - lanes;
    const int64_t count = g.weights()[lanes], vectors = CeilDiv(count, kLanes<T>);
    const int64_t panels = vectors * g.weights()[other], panel = terms * kLanes<T>;
    const bool has_vectors =
        problem.w.dtype == kFloatDType<T> && problem.w.strides[lanes] == 1 && count >= kLanes<T>;
    if (has_vectors && lanes == kFilter && count % kLanes<T> == 0 &&
        Pixels(g.output()) <= kMostPixelsUnpacked) {
      view_.strides[lanes] = kLanes<T>;
      unpacked_ = true;
      return;
    }
    packed_ = panels * panel;
    view_ = View::Of(storage_.Reserve(packed_), strides);
    for (int64_t& stride : view_.strides) stride *= kLanes<T>;
    view_.strides[lanes] = panel, view_.strides[other] = vectors * panel;
    if (count < kLanes<T>) std::fill_n(view_.as<T>(), panels * panel, T{});
    const auto start_of = [&](int64_t i) {
      Extents at{};
      at[other] = i / vectors, at[lanes] = VectorStart<T>(i % vectors, count);
      return problem.w.At(at);
    };
    ParallelRanges(workers.For(panels * panel / 2), panels, kPanelsTogether,
                   [&](int64_t begin, int64_t end) {
                     for (int64_t i = begin; i < end;) {
                       T* to = view_.as<T>() + i * panel;
                       if (has_vectors) {
                         const T* from[kPanelsTogether];
                         int together = 0;
                         while (together < kPanelsTogether && i < end)
                           from[together++] = start_of(i++).template as<T>();
                         ForEachTerm(g, [&](int64_t channel, int64_t row, int64_t column) {
                           const int64_t at = problem.w.Offset({0, 0, channel, row, column});
                           for (int j = 0; j < together; ++j)
                             Store(to + j * panel, Load(from[j] + at));
                           to += kLanes<T>;
                         });
                       } else {
                         Extents size = g.weights();
                         size[other] = 1, size[lanes] = std::min<int64_t>(count, kLanes<T>);
                         View target = View::Of(to, view_.strides);
                         target.strides[lanes] = 1;
                         Copy(start_of(i++), target, size);
                       }
                     }
                   });
  }

  // Its lane axis counts vectors.
  const View& view() const { return view_; }

  bool AreFinite(const ConvGeometry& g) const {
    if (packed_) return AllFinite(view_.as<T>(), packed_);
    bool finite = true;
    ForEachTerm(g, [&](int64_t channel, int64_t row, int64_t column) {
      for (int64_t filter = 0; filter < g.out_channels; ++filter) {
        const T* const w = view_.At({filter, 0, channel, row, column}).template as<T>();
        for (int64_t i = 0; i < g.groups; ++i)
          finite &= std::isfinite(w[i * view_.strides[kGroup]]);
      }
    });
    return finite;
  }

  // Whether a lane axis was asked for, but the weights are read as they lie.
  bool unpacked() const { return unpacked_; }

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
  // With so few, each weight is read only once or twice, and packing it would cost more.
  static constexpr int64_t kMostPixelsUnpacked = 12;
  // Panels whose vectors adjoin in the source are packed together, to read whole cache lines.
  static constexpr int kPanelsTogether = 8, kFiltersTogether = 32;

  View view_;
  bool channels_inner_;
  bool unpacked_ = false;
  int64_t packed_ = 0;  // elements in the panels
  Scratch<T> storage_;
};

}  // namespace numr
