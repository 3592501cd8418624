// A small matrix in shared memory, and the team of threads that works on it, one for each row.
//
// Algorithms keep a row or column in registers and go through it four elements, a quad, at a time.
// After each quad they shift the registers by four. So their loops stay rolled up although
// registers cannot be indexed: unrolled, they outgrow the instruction cache.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/solve/determinant.cuh"

namespace numr {

inline constexpr int kQuad = 4;

// CeilDiv would take 64-bit registers.
constexpr int QuadsIn(int elements) { return (elements + kQuad - 1) / kQuad; }

// Divides by multiplying. One correction makes the quotient as good as a division's, so whole
// numbers stay whole.
template <typename T>
struct alignas(kPackBytes) Divider {
  // Both sides are scaled up if the divisor is subnormal, or its reciprocal might overflow.
  NUMR_DEVICE static Divider By(T divisor) {
    const T scale = abs(divisor) < std::numeric_limits<T>::min() ? 0x1p64 : 1;
    return {scale, divisor * scale, 1 / (divisor * scale)};
  }

  NUMR_DEVICE T operator()(T dividend) const {
    const T x = dividend * scale, estimate = x * reciprocal, error = fma(-estimate, divisor, x);
    return isfinite(error) ? fma(error, reciprocal, estimate) : estimate;
  }

  T scale, divisor, reciprocal;
};

// The shared memory of a team, whose matrix has at most kSize rows and columns. Several teams
// share a warp, or else one has its block to itself.
template <typename T, int kSize>
struct alignas(kPackBytes) Team {
  using Quad = Pack<T, kQuad>;
  static constexpr int kThreads = kSize > kWarp / 2 ? RoundUp(kSize, kWarp) : kSize;
  static constexpr int kWarps = CeilDiv(kThreads, kWarp), kLanes = kThreads / kWarps;
  static constexpr int kQuads = kSize / kQuad;
  // Loads do not overlap across a branch, so loops along a row take this many quads between two.
  static constexpr int kChunk = std::min<int>((kSize < kWarp ? 32 : 64) / sizeof(Quad), kQuads);

  enum Part { kWhole, kLower, kUpper };

  NUMR_DEVICE static int Member() { return threadIdx.x % kThreads; }
  NUMR_DEVICE static void Sync() { kWarps > 1 ? __syncthreads() : __syncwarp(); }

  NUMR_DEVICE static bool Any(bool condition) {
    if constexpr (kWarps > 1) return __syncthreads_or(condition);
    return Ballot(condition) >> (Lane() - Member()) & kAllLanes >> (kWarp - kLanes);
  }

  NUMR_DEVICE Quad& QuadAt(int row, int column) { return reinterpret_cast<Quad&>(at[row][column]); }

  // Copies a part of a matrix in, as it is or transposed. Zeros fill up each row's last quad, and
  // all else is left undefined.
  NUMR_DEVICE void Fetch(const T* matrix, int rows, int columns, Part part, bool transposed) {
    const int j = Member(), begin = part == kLower ? j : 0;
    const uint32_t count = j >= columns ? 0 : part == kUpper ? j + 1 : rows - begin;
    const T* from = matrix + j;
    T* to = transposed ? at[j] : at[0] + j;
    const int step = transposed ? 1 : kStride;
#pragma unroll 4
    for (int i = 0; i < rows; ++i, from += columns, to += step) {
      if (uint32_t(i - begin) < count) __pipeline_memcpy_async(to, from, sizeof(T));
    }
    __pipeline_commit();
    for (int column = columns; column % kQuad && Member() < rows; ++column)
      at[Member()][column] = 0;
    __pipeline_wait_prior(0);
    Sync();
  }

  // Calls visit(j) with the first element of quads [begin, end), as a constant once unrolled. It
  // stops only after a whole number of chunks.
  template <int kQuadsPerChunk = kChunk, typename Visit>
  NUMR_DEVICE static void ForEachQuad(int begin, int end, Visit visit) {
#pragma unroll
    for (int quad = begin; quad < kQuads; ++quad) {
      if (quad % kQuadsPerChunk == 0 && quad >= end) break;
      visit(quad * kQuad);
    }
  }

  NUMR_DEVICE void Load(T (&registers)[kSize], int row, int quads) {
    ForEachQuad(0, quads, [&](int j) {
      const Quad quad = QuadAt(row, j);
      for (int i = 0; i < kQuad; ++i) registers[j + i] = quad.at[i];
    });
  }

  NUMR_DEVICE void StoreQuad(const T* registers, int row, int column) {
    QuadAt(row, column) = {{registers[0], registers[1], registers[2], registers[3]}};
  }

  NUMR_DEVICE void Store(const T (&registers)[kSize], int row, int first_column, int quads) {
    ForEachQuad(0, quads, [&](int j) { StoreQuad(registers + j, row, first_column + j); });
  }

  // The last chunk may overhang its row. An odd number of packs puts rows on different banks.
  static constexpr int kPack = kPackBytes / sizeof(T);
  static constexpr int kStride = ((kSize + (kChunk - 1) * kQuad) / kPack | 1) * kPack;
  T at[kSize][kStride];
  union {
    Divider<T> diagonal[kSize];
    double scratch[kSize];
  };
  int order[kSize];    // a permutation of the rows
  int sources[kSize];  // the row of a right side that each register gets
  // What warps tell each other.
  struct Candidate {
    WideKey<T> size;
    int rank;
  };
  Candidate candidates[kWarps];
  ScaledProduct<T> products[kWarps];
  T solved[kWarps > 1 ? kSize : 1];
};

}  // namespace numr
