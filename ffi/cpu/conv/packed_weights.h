#pragma once

#include <atomic>
#include <concepts>

#include "cpu/conv/plan.h"
#include "cpu/memory.h"

namespace numr {

// The weights in the arithmetic's type. Each vector of filters or groups gets a panel, which holds
// a vector per term. With pixels in the lanes there are no such vectors, and no panels.
template <typename T>
class PackedWeights {
 public:
  PackedWeights(const ConvProblem& problem, Lanes lanes, Workers workers);

  // Axes that lie across the lanes count vectors.
  const View& view() const { return view_; }

  // Turns panels of filters into ones with a term for each pair of channels (pairs.h).
  void PairChannels(Workers workers);

  bool AreFinite() const;

  // False if pieces of channels have lost a weight to underflow.
  bool exact() const { return exact_; }

  // Whether vectors are read from the weights as they lie.
  bool unpacked() const { return unpacked_; }

  // Calls visit(channel, row, column), as the view counts them, in the order in which they lie.
  template <typename Visit>
  void ForEachTerm(Visit visit) const {
    const int64_t inner = channels_inner_ ? depth_ : 1, outer = channels_inner_ ? 1 : depth_;
    for (int64_t i = 0; i < outer; ++i) {
      for (int64_t row = 0; row < g_.rows.taps; ++row) {
        for (int64_t column = 0; column < g_.columns.taps; ++column) {
          for (int64_t j = 0; j < inner; ++j) visit(i + j, row, column);
        }
      }
    }
  }

 private:
  int64_t terms() const { return depth_ * g_.taps(); }
  Extents DenseStrides() const;
  void ReservePanels(int axis, int64_t vectors);

  void Convert(const View& w, Workers workers);
  void PackVectors(const View& w, int axis, Workers workers);
  void PackPieces(const View& w, Workers workers)
    requires std::floating_point<T>;

  const ConvGeometry& g_;
  View view_;
  int64_t depth_;  // terms per tap
  bool channels_inner_;
  bool unpacked_ = false;
  std::atomic<bool> exact_ = true;
  int64_t packed_ = 0;  // elements in the panels
  Scratch<T> storage_;
};

}  // namespace numr
