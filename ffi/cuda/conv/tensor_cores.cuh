// A warp's matrix product on the tensor cores. Factors are float64 or TensorFloat-32, which holds
// both kinds of half exactly.
#pragma once

#include "cuda/threads.cuh"

namespace numr {

NUMR_DEVICE double AsFactor(double value) { return value; }
NUMR_DEVICE float AsFactor(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// A product of 32 rows and 8 * kBlocks columns, which grows by 8 terms at a time.
//
// The hardware deals the factors out: a lane has rows and columns Line() + 8 i, and of each the
// terms Term() and Term() + 4. Of the product, it has those rows, but columns 2 Term() + 8 i and
// the next.
template <typename Real, int kBlocks>
struct WarpProduct {
  static constexpr int kRows = 4, kDepth = 8, kColumns = 8 * kBlocks;

  NUMR_DEVICE static int Line() { return Lane() / 4; }
  NUMR_DEVICE static int Term() { return Lane() % 4; }

  // Adds the product of all rows with one block of columns.
  NUMR_DEVICE void Add(const Real (&rows)[kRows][2], int block, Real b0, Real b1) {
#pragma unroll
    for (int i = 0; i < kRows; i += 2) {
      Real *const upper = at[i][block], *const lower = at[i + 1][block];
      if constexpr (sizeof(Real) == 8) {
        for (int j = 0; j < 4; ++j) {
          Real* const sums = j % 2 ? lower : upper;
          asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1},{%2},{%3},{%0,%1};"
                       : "+d"(sums[0]), "+d"(sums[1])
                       : "d"(rows[i + j % 2][j / 2]), "d"(j / 2 ? b1 : b0));
        }
      } else {
        const auto bits = [](float value) { return __float_as_uint(value); };
        asm volatile(
            "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
            " {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
            : "r"(bits(rows[i][0])), "r"(bits(rows[i + 1][0])), "r"(bits(rows[i][1])),
              "r"(bits(rows[i + 1][1])), "r"(bits(b0)), "r"(bits(b1)));
      }
    }
  }

  // Calls visit(i, column, element) for this lane's part of blocks [begin, end). The row is
  // Line() + 8 i.
  template <typename Visit>
  NUMR_DEVICE void ForEach(int begin, int end, Visit visit) {
#pragma unroll
    for (int block = begin; block < end; ++block) {
#pragma unroll
      for (int j = 0; j < 2 * kRows; ++j)
        visit(j / 2, 8 * block + 2 * Term() + j % 2, at[j / 2][block][j % 2]);
    }
  }

  Real at[kRows][kBlocks][2] = {};
};

}  // namespace numr
