#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace numr {

using Dims = std::span<const int64_t>;

// Maps an item of a result's batch to the item of each operand that it uses. Along an axis where an
// operand's size differs from the result's, the whole batch shares its first item.
class Broadcast {
 public:
  static constexpr int kMostOperands = 3;

  struct Axis {
    int64_t size;
    std::array<int64_t, kMostOperands> strides;  // in items; 0 where shared
  };

  Broadcast(Dims batch, std::span<const Dims> operands) {
    Axis next{1, {}};
    std::array<int64_t, kMostOperands> extents;
    extents.fill(1);
    for (size_t axis = batch.size(); axis-- > 0; size_ *= next.size) {
      next.size = batch[axis];
      bool continues = !axes_.empty();
      for (size_t i = 0; i < operands.size(); ++i) {
        next.strides[i] = operands[i][axis] == next.size ? extents[i] : 0;
        extents[i] *= operands[i][axis];
        continues = continues && next.strides[i] == axes_.back().strides[i] * axes_.back().size;
      }
      if (continues) {
        axes_.back().size *= next.size;
      } else if (next.size != 1) {
        axes_.push_back(next);
      }
    }
  }

  // A batch in which operand 0 has an item for each.
  explicit Broadcast(int64_t size) : axes_{{size, {1}}}, size_(size) {}

  int64_t size() const { return size_; }

  // One past the last item of an operand that the batch uses.
  int64_t Extent(int operand) const { return size_ ? Items(size_ - 1)[operand] + 1 : 0; }

  // The same batch, except that `operand` has the items of operand `model`.
  Broadcast WithOperand(int operand, int model) const {
    Broadcast other = *this;
    for (Axis& axis : other.axes_) axis.strides[operand] = axis.strides[model];
    return other;
  }

  // The same batch, except that `operand` has an item for each of the result's.
  Broadcast WithOwnItems(int operand) const {
    Broadcast other = *this;
    int64_t stride = 1;
    for (Axis& axis : other.axes_) axis.strides[operand] = stride, stride *= axis.size;
    return other;
  }

  // Axis 0 is the innermost. Axes that can be merged have been, and endless unit axes follow.
  Axis axis(size_t i) const { return i < axes_.size() ? axes_[i] : Axis{1, {}}; }

  std::array<int64_t, kMostOperands> Items(int64_t item) const {
    std::array<int64_t, kMostOperands> items{};
    for (const Axis& axis : axes_) {
      const int64_t position = &axis == &axes_.back() ? item : item % axis.size;
      if (&axis != &axes_.back()) item /= axis.size;
      for (int i = 0; i < kMostOperands; ++i) items[i] += position * axis.strides[i];
    }
    return items;
  }

  // The length of the runs of items that walk through operand `walker` and share all others.
  int64_t Run(int walker) const {
    std::array<int64_t, kMostOperands> strides{};
    strides[walker] = 1;
    return axis(0).strides == strides ? axis(0).size : 1;
  }

 private:
  std::vector<Axis> axes_;
  int64_t size_ = 1;
};

}  // namespace numr
