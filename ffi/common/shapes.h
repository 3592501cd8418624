// How kernels see the shapes of their row-major operands.
#pragma once

#include <cstdint>

namespace numr {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// An array seen from one axis. A "row" is the `length` elements along it, `inner` apart in memory.
// A "slab" is the `inner` interleaved rows that share an outer index.
struct AxisShape {
  int64_t outer;
  int64_t length;
  int64_t inner;

  constexpr int64_t rows() const { return outer * inner; }
  constexpr int64_t slab() const { return length * inner; }
  constexpr int64_t size() const { return outer * slab(); }
  constexpr int64_t RowStart(int64_t row) const {
    return inner == 1 ? row * length : row / inner * slab() + row % inner;
  }
  constexpr AxisShape WithLength(int64_t other) const { return {outer, other, inner}; }
  constexpr bool operator==(const AxisShape&) const = default;
};

// [0, size) cut into `count` consecutive pieces of nearly equal size.
struct Chunks {
  int64_t size;
  int64_t count;

  constexpr int64_t Begin(int64_t i) const {
    return size / count * i + (i < size % count ? i : size % count);
  }
  constexpr int64_t Size(int64_t i) const { return Begin(i + 1) - Begin(i); }
};

}  // namespace numr
