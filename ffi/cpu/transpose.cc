#include "cpu/transpose.h"

#include <algorithm>

#include "cpu/memory.h"

namespace numr {
namespace {

// Hardware prefetchers do not follow long strides; this many rows ahead covers memory latency.
constexpr int64_t kPrefetchRows = 16;

}  // namespace

void CopyMatrix(Input from, int64_t from_stride, int64_t rows, int64_t columns, Output to,
                int64_t to_stride) {
  for (int64_t r = 0; r < rows; ++r) {
    __builtin_prefetch((from + (r + kPrefetchRows) * from_stride).data);
    __builtin_prefetch((to + (r + kPrefetchRows) * to_stride).data, 1);
    std::memcpy((to + r * to_stride).data, (from + r * from_stride).data, columns * from.bytes);
  }
}

void TransposeMatrix(Input from, int64_t from_stride, int64_t rows, int64_t columns, Output to,
                     int64_t to_stride) {
  VisitWidth(from.bytes, [&]<typename T>() {
    // Tiles one cache line square, so each line on either side is used whole while it is at hand.
    // Those at the edges step back to fit.
    constexpr int64_t kTile = kCacheLineBytes / sizeof(T);
    if (rows < kTile || columns < kTile) {
      return Transpose(from.as<T>(), from_stride, rows, columns, to.as<T>(), to_stride);
    }
    for (int64_t top = 0; top < rows; top += kTile) {
      for (int64_t left = 0; left < columns; left += kTile) {
        const int64_t r = std::min(top, rows - kTile), c = std::min(left, columns - kTile);
        const T* const source = from.as<T>() + r * from_stride + c;
        T* const target = to.as<T>() + c * to_stride + r;
        for (int64_t i = 2 * kTile; i < 3 * kTile; ++i) {
          if (rows > columns) __builtin_prefetch(source + i * from_stride);
          if (rows < columns) __builtin_prefetch(target + i * to_stride, 1);
        }
        Transpose(source, from_stride, kTile, kTile, target, to_stride);
      }
    }
  });
}

}  // namespace numr
