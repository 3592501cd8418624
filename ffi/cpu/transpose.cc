#include "cpu/transpose.h"

#include <algorithm>

#include "cpu/memory.h"

namespace numr {
namespace {

// Hardware prefetchers do not follow long strides; this many rows ahead covers memory latency.
constexpr int64_t kPrefetchRows = 16;

template <typename T>
void Transpose(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to,
               int64_t to_stride) {
  constexpr int kHeight = kLanes<T>, kWidth = kStripColumns<T>;
  if (rows < kHeight || columns < kWidth) {
    if (rows < columns) {
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = 0; c < columns; ++c) to[c * to_stride + r] = from[r * from_stride + c];
      }
    } else {
      for (int64_t c = 0; c < columns; ++c) {
        for (int64_t r = 0; r < rows; ++r) to[c * to_stride + r] = from[r * from_stride + c];
      }
    }
    return;
  }
  // Tiles one cache line square, so each line on either side is used whole while it is at hand.
  // Strips at the edges step back to fit, and so write some elements twice.
  constexpr int64_t kTile = kCacheLineBytes / sizeof(T);
  for (int64_t top = 0; top < rows; top += kTile) {
    for (int64_t left = 0; left < columns; left += kTile) {
      for (int64_t i = 0; i < kTile; ++i) {
        if (rows > columns) __builtin_prefetch(from + (top + i + 2 * kTile) * from_stride + left);
        if (rows < columns) __builtin_prefetch(to + (left + i + 2 * kTile) * to_stride + top, 1);
      }
      for (int64_t row = top; row < std::min(top + kTile, rows); row += kHeight) {
        for (int64_t column = left; column < std::min(left + kTile, columns); column += kWidth) {
          const int64_t r = std::min(row, rows - kHeight), c = std::min(column, columns - kWidth);
          Vec<T> strip[kWidth];
          LoadStrip(from + r * from_stride + c, from_stride, strip);
          Unroll<kWidth>([&](auto i) { Store(to + (c + i) * to_stride + r, strip[i]); });
        }
      }
    }
  }
}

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
    Transpose(from.as<T>(), from_stride, rows, columns, to.as<T>(), to_stride);
  });
}

}  // namespace numr
