#pragma once

#include <optional>

#include "cpu/conv/window.h"
#include "cpu/simd.h"

namespace numr {

// Where a kernel writes one box of the output: in place if it can, and otherwise in scratch memory,
// from which Finish copies and rounds. There, `lane_axis` has room for a whole number of vectors.
template <typename T>
class OutputBox {
 public:
  OutputBox(const View& output, Extents largest, int lane_axis, bool whole_vectors)
      : output_(output),
        direct_(whole_vectors && output.dtype == kFloatDType<T> && output.strides[lane_axis] == 1) {
    if (direct_) return;
    largest[lane_axis] = RoundUp(largest[lane_axis], kLanes<T>);
    if (lane_axis == kGroup) std::swap(largest[kGroup], largest[kChannel]);  // groups go innermost
    Extents strides = ScratchStrides<T>(largest, lane_axis == kColumn);
    if (lane_axis == kGroup) std::swap(strides[kGroup], strides[kChannel]);
    staging_ = View::Of(storage_.Reserve(largest[kImage] * strides[kImage]), strides);
  }

  const Extents& strides() const { return (direct_ ? output_ : staging_).strides; }
  T* Start(const Box& box) const {
    return (direct_ ? output_.At(box.begin) : staging_).template as<T>();
  }
  void Finish(const Box& box) const {
    if (!direct_) Copy(staging_, output_.At(box.begin), box.size);
  }

 private:
  View output_, staging_{};
  bool direct_;
  Scratch<T> storage_;
};

// Runs Kernel(arguments...).Run(box) on all boxes, with one Kernel per worker.
template <typename Kernel, typename... Arguments>
void ForEachBox(const Boxes& boxes, Workers workers, const Arguments&... arguments) {
  std::vector<std::optional<Kernel>> kernels(workers.count());
  const Chunks tasks{boxes.count(), std::min(boxes.count(), 4 * workers.Tasks(boxes.count()))};
  ParallelFor(workers, tasks.count, [&](int64_t task, int worker) {
    std::optional<Kernel>& kernel = kernels[worker];
    if (!kernel) kernel.emplace(arguments...);
    for (int64_t i = tasks.Begin(task); i < tasks.Begin(task + 1); ++i) kernel->Run(boxes[i]);
  });
}

}  // namespace numr
