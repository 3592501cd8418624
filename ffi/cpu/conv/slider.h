// Lays the runs of slide.h over a box of outputs.
//
// With groups in the lanes, outputs slide along the columns. With pixels in the lanes, they slide
// along the rows or, if those are few, along the vectors of a row. Groups are read in
// place where they can be, with their padding skipped; the rest is read in the Window's padded
// copy.
//
// Little arithmetic is left to hide memory behind, so each box prefetches the next.
#pragma once

#include "cpu/conv/slide.h"
#include "cpu/conv/window.h"

namespace numr {

template <typename T>
class Slider {
 public:
  using Pass = void (*)(Slide&, const Runs<T>&);

  // `in_place` needs SuitsInPlace and finite weights.
  // `largest` bounds the boxes. The runs' y has `y_strides`, and their taps lie `tap_stride` apart.
  Slider(const ConvProblem& problem, Lanes lanes, const Extents& largest, bool in_place,
         const Extents& y_strides, int64_t tap_stride, Pass pass);

  static bool SuitsInPlace(const ConvProblem& problem, Lanes lanes);

  void Load(const Box& box);

  // One filter of the loaded box, and one of its groups or, with groups in the lanes, all of them.
  // `runs` gives the weights and the bias, and y for that filter in the box's first group.
  void Run(int64_t group, Runs<T> runs);

 private:
  void LinkChains(int64_t tap_stride);
  std::span<const Chain> ChainsInside(int64_t row_of_box) const;
  void RunLine(const Runs<T>& line);
  void PlanPrefetch();

  const ConvProblem& problem_;
  const ConvGeometry& g_;
  const bool by_groups_;
  const int axis_;  // that outputs slide along
  const Extents y_strides_;
  const Pass pass_;
  Window<T> window_;
  const bool in_place_;
  const bool along_vectors_;
  int64_t spacing_ = 1;  // between the outputs of a run
  std::vector<Chain> chains_;
  Slide slide_{};
  Box box_{};
  const T* x_ = nullptr;
};

}  // namespace numr
