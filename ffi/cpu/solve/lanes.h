// Moves matrices between memory and the lanes of vectors, one matrix to a lane.
#pragma once

#include "common/broadcast.h"
#include "cpu/transpose.h"

namespace numr {

// A vector's worth of consecutive items of a batch. Spare lanes repeat the last.
template <typename T>
class LaneGroup {
 public:
  LaneGroup(const Broadcast& batch, int64_t first)
      : first(first),
        count(std::min<int64_t>(kLanes<T>, batch.size() - first)),
        batch_(batch),
        inner_(batch.axis(0)),
        starts_(batch.Items(first)),
        one_run_(count == kLanes<T> &&
                 (inner_.size == batch.size() || first % inner_.size + count <= inner_.size)) {}

  // The item of an operand that a lane holds.
  int64_t Item(int operand, int lane) const {
    return one_run_ ? starts_[operand] + lane * inner_.strides[operand]
                    : batch_.Items(first + std::min<int64_t>(lane, count - 1))[operand];
  }

  [[gnu::noinline]] void Gather(Input array, int operand, int64_t size, Vec<T>* out) const {
    T* const to = reinterpret_cast<T*>(out);
    if (one_run_) {
      return Transpose(array.as<T>() + starts_[operand] * size, inner_.strides[operand] * size,
                       kLanes<T>, size, to, kLanes<T>);
    }
    for (int64_t lane = 0, run; lane < kLanes<T>; lane += run) {
      const bool spare = lane >= count;
      run = spare ? kLanes<T> - lane
                  : std::min(count - lane, inner_.size - (first + lane) % inner_.size);
      Transpose(array.as<T>() + Item(operand, lane) * size,
                spare ? 0 : inner_.strides[operand] * size, run, size, to + lane, kLanes<T>);
    }
  }

  [[gnu::noinline]] void Scatter(const Vec<T>* in, int64_t size, Output array) const {
    Transpose(reinterpret_cast<const T*>(in), kLanes<T>, size, count, array.as<T>() + first * size,
              size);
  }

  const int64_t first, count;

 private:
  const Broadcast& batch_;
  const Broadcast::Axis inner_;
  const std::array<int64_t, Broadcast::kMostOperands> starts_;
  const bool one_run_;
};

}  // namespace numr
