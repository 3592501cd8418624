// Transposition, in registers and in memory.
#pragma once

#include <algorithm>

#include "common/dtype.h"
#include "cpu/simd_intrinsics.h"

namespace numr {

// A strip is kLanes<T> rows of one piece each. Transposed, it is a vector per column.

// Transposes the square that each 16-byte piece of the vectors forms, by repeated interleaving.
template <typename T>
NUMR_INLINE void TransposePieces(Vec<T>* v) {
  constexpr int kN = kPieceLanes<T>;
  constexpr auto kLow = [](int i) { return i / kN * kN + i % kN / 2 + i % 2 * kLanes<T>; };
  constexpr auto kHigh = [](int i) { return i / kN * kN + (i % kN + kN) / 2 + i % 2 * kLanes<T>; };
  Unroll<std::countr_zero(unsigned{kN})>([&](auto) NUMR_INLINE_LAMBDA {
    Vec<T> zipped[kN];
    Unroll<kN / 2>([&](auto i) NUMR_INLINE_LAMBDA {
      zipped[2 * i] = Shuffle<kLow>(v[i], v[i + kN / 2]);
      zipped[2 * i + 1] = Shuffle<kHigh>(v[i], v[i + kN / 2]);
    });
    Unroll<kN>([&](auto i) NUMR_INLINE_LAMBDA { v[i] = zipped[i]; });
  });
}

// columns[c][r] = rows[r * stride + c]
template <typename T>
NUMR_INLINE void LoadStrip(const T* rows, int64_t stride, Vec<T>* columns) {
  constexpr int kN = kPieceLanes<T>;
  Vec<T> v[kN];
  Unroll<kN>([&](auto r) NUMR_INLINE_LAMBDA { v[r] = LoadPieces(rows + r * stride, kN * stride); });
  TransposePieces<T>(v);
  Unroll<kN>([&](auto c) NUMR_INLINE_LAMBDA { columns[c] = v[c]; });
}

// The inverse. Rows are written in order, so with a short stride each repairs the overrun of the
// last.
template <typename T>
NUMR_INLINE void StoreStrip(const Vec<T>* columns, T* rows, int64_t stride) {
  constexpr int kN = kPieceLanes<T>;
  Vec<T> v[kN];
  Unroll<kN>([&](auto c) NUMR_INLINE_LAMBDA { v[c] = columns[c]; });
  TransposePieces<T>(v);
  Unroll<kLanes<T>>([&](auto r)
                        NUMR_INLINE_LAMBDA { StorePiece<r / kN>(rows + r * stride, v[r % kN]); });
}

// to[c * to_stride + r] = from[r * from_stride + c], for a matrix that is in the cache or is
// narrow. Strips at the edges step back to fit, and so write some elements twice.
template <typename T>
NUMR_INLINE void Transpose(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to,
                           int64_t to_stride) {
  constexpr int kLong = kLanes<T>, kShort = kPieceLanes<T>;
  Vec<T> strip[kShort];
  if (rows >= kLong && columns >= kShort && (rows <= columns || columns < kLong)) {
    for (int64_t row = 0; row < rows; row += kLong) {
      for (int64_t column = 0; column < columns; column += kShort) {
        const int64_t r = std::min(row, rows - kLong), c = std::min(column, columns - kShort);
        LoadStrip(from + r * from_stride + c, from_stride, strip);
        Unroll<kShort>([&](auto i)
                           NUMR_INLINE_LAMBDA { Store(to + (c + i) * to_stride + r, strip[i]); });
      }
    }
  } else if (rows >= kShort && columns >= kLong) {
    for (int64_t column = 0; column < columns; column += kLong) {
      for (int64_t row = 0; row < rows; row += kShort) {
        const int64_t r = std::min(row, rows - kShort), c = std::min(column, columns - kLong);
        Unroll<kShort>(
            [&](auto i) NUMR_INLINE_LAMBDA { strip[i] = Load(from + (r + i) * from_stride + c); });
        StoreStrip(strip, to + c * to_stride + r, to_stride);
      }
    }
  } else if (rows < columns) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c) to[c * to_stride + r] = from[r * from_stride + c];
    }
  } else {
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t r = 0; r < rows; ++r) to[c * to_stride + r] = from[r * from_stride + c];
    }
  }
}

// to[r * to_stride + c] = from[r * from_stride + c]
void CopyMatrix(Input from, int64_t from_stride, int64_t rows, int64_t columns, Output to,
                int64_t to_stride);

// Transpose for any size and element width.
void TransposeMatrix(Input from, int64_t from_stride, int64_t rows, int64_t columns, Output to,
                     int64_t to_stride);

}  // namespace numr
