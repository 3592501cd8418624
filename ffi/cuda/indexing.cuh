// Index arithmetic in kernels, where a division costs dozens of instructions.
#pragma once

#include <bit>

#include "common/broadcast.h"
#include "common/key_order.h"
#include "cuda/threads.cuh"

namespace numr {

constexpr int CeilLog2(int64_t x) { return x > 1 ? std::bit_width(uint64_t(x - 1)) : 0; }

// Divides a non-negative Int by multiplying with a rounded-up reciprocal, which is exact.
template <typename Int = int64_t>
class Divisor {
 public:
  struct Result {
    Int quotient, remainder;
  };

  Divisor(int64_t value = 1)
      : value_(std::max<int64_t>(value, 1)),
        shift_(CeilLog2(value_)),
        reciprocal_((__uint128_t{1} << (kBitsOf<Int> - 1 + shift_)) / value_ + 1) {}

  constexpr Int value() const { return value_; }

  NUMR_DEVICE Result Divide(Int x) const {
    const Unsigned<Int> doubled = 2 * Unsigned<Int>(x);
    const Int quotient =
        (sizeof(Int) == 8 ? __umul64hi(doubled, reciprocal_) : __umulhi(doubled, reciprocal_)) >>
        shift_;
    return {quotient, x - quotient * value_};
  }

 private:
  Int value_;
  int shift_;
  Unsigned<Int> reciprocal_;
};

// A Broadcast as a kernel's parameter.
template <typename Int = int64_t>
class DeviceBroadcast {
 public:
  static constexpr int kOperands = Broadcast::kMostOperands;
  struct Items {
    Int of[kOperands];
    Int position;  // along the innermost axis
  };

  DeviceBroadcast(const Broadcast& batch) {
    for (rank_ = 0; rank_ == 0 || batch.axis(rank_).size > 1; ++rank_) {
      if (rank_ == kMostAxes) throw Declined{"its operands broadcast along too many axes"};
      sizes_[rank_] = batch.axis(rank_).size;
      std::ranges::copy(batch.axis(rank_).strides, strides_[rank_]);
    }
  }

  NUMR_DEVICE Int inner_size() const { return sizes_[0].value(); }
  NUMR_DEVICE Int inner_stride(int operand) const { return strides_[0][operand]; }

  NUMR_DEVICE Items operator()(Int item) const {
    Items items{{}, item};
#pragma unroll 1
    for (int axis = 0; axis < rank_ - 1; ++axis) {
      const auto [rest, position] = sizes_[axis].Divide(item);
      for (int i = 0; i < kOperands; ++i) items.of[i] += position * strides_[axis][i];
      if (axis == 0) items.position = position;
      item = rest;
    }
    for (int i = 0; i < kOperands; ++i) items.of[i] += item * strides_[rank_ - 1][i];
    return items;
  }

 private:
  static constexpr int kMostAxes = 8;  // that cannot be merged

  int rank_;
  Divisor<Int> sizes_[kMostAxes];
  Int strides_[kMostAxes][kOperands];
};

// Numbers the spans of an AxisShape's rows so that interleaved rows are worked on at the same time,
// and so share their cache lines.
struct SpanOrder {
  struct Place {
    int64_t outer, span, column, row;

    NUMR_DEVICE int64_t Start(const AxisShape& shape) const {
      return outer * shape.slab() + column;
    }
  };

  NUMR_DEVICE Place operator()(int64_t i) const {
    const auto [rest, column] = inner.Divide(i);
    const auto [outer, span] = spans.Divide(rest);
    return {outer, span, column, outer * inner.value() + column};
  }

  Divisor<> spans, inner;
};

// For arrays of int32 or int64.
NUMR_DEVICE int64_t LoadIndex(Input array, int64_t i) {
  return array.bytes == 4 ? array.as<int32_t>()[i] : array.as<int64_t>()[i];
}
NUMR_DEVICE void StoreIndex(Output array, int64_t i, int64_t value) {
  if (array.bytes == 4) {
    array.as<int32_t>()[i] = value;
  } else {
    array.as<int64_t>()[i] = value;
  }
}

// Consecutive elements that one instruction loads or stores.
inline constexpr int kPackBytes = 16;
template <typename T, int kSize = kPackBytes / sizeof(T)>
struct alignas(std::min<size_t>(kSize * sizeof(T), kPackBytes)) Pack {
  T at[kSize];
};

inline bool IsPackAligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % kPackBytes == 0;
}

}  // namespace numr
