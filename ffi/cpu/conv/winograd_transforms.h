// Winograd's F(4x4, 3x3) on vectors of channels: y = A' ((G w G') * (B' x B)) A, where * is
// elementwise. It takes 36 multiplications for what directly takes 144.
//
// The interpolation points are 0, +-p, +-q and infinity. With p = 2/3 and q = 3/2, float32 errors
// are under twice a direct sum's; the textbook 1 and 2 give several times more. Each pair of points
// shares its even and odd terms.
#pragma once

#include "cpu/simd.h"

namespace numr {

inline constexpr int kWinogradTile = 4, kWinogradSpan = 6, kWinogradPoints = 36;

template <typename T>
struct WinogradTransforms {
  using V = Vec<T>;
  static constexpr T p = T(2.0 / 3), q = T(1.5), p2 = T(4.0 / 9), q2 = T(2.25), p3 = T(8.0 / 27),
                     q3 = T(3.375);
  // The reciprocals of the Lagrange denominators at +-p and +-q.
  static constexpr T at_p = T(1 / (8.0 / 9 * (4.0 / 9 - 2.25))),
                     at_q = T(1 / (4.5 * (2.25 - 4.0 / 9)));

  struct Input {  // B'
    static constexpr int kFrom = 6, kTo = 6;
    NUMR_INLINE static void Apply(const V* x, V* out) {
      const V even_p = x[4] - q2 * x[2], odd_p = x[3] - q2 * x[1];
      const V even_q = x[4] - p2 * x[2], odd_q = x[3] - p2 * x[1];
      out[0] = x[0] + even_p - p2 * x[2];
      out[1] = even_p + p * odd_p, out[2] = even_p - p * odd_p;
      out[3] = even_q + q * odd_q, out[4] = even_q - q * odd_q;
      out[5] = x[1] + x[5] - (p2 + q2) * x[3];
    }
  };

  struct Weight {  // G
    static constexpr int kFrom = 3, kTo = 6;
    NUMR_INLINE static void Apply(const V* w, V* out) {
      const V even_p = at_p * (w[0] + p2 * w[2]), even_q = at_q * (w[0] + q2 * w[2]);
      out[0] = w[0], out[5] = w[2];
      out[1] = even_p + at_p * p * w[1], out[2] = even_p - at_p * p * w[1];
      out[3] = even_q + at_q * q * w[1], out[4] = even_q - at_q * q * w[1];
    }
  };

  struct Output {  // A'
    static constexpr int kFrom = 6, kTo = 4;
    NUMR_INLINE static void Apply(const V* m, V* out) {
      const V even_p = m[1] + m[2], odd_p = m[1] - m[2], even_q = m[3] + m[4], odd_q = m[3] - m[4];
      out[0] = m[0] + even_p + even_q;
      out[1] = p * odd_p + q * odd_q;
      out[2] = p2 * even_p + q2 * even_q;
      out[3] = m[5] + p3 * odd_p + q3 * odd_q;
    }
  };

  struct OutputTransposed {  // A
    static constexpr int kFrom = 4, kTo = 6;
    NUMR_INLINE static void Apply(const V* y, V* out) {
      const V even_p = y[0] + p2 * y[2], odd_p = y[1] + p2 * y[3];
      const V even_q = y[0] + q2 * y[2], odd_q = y[1] + q2 * y[3];
      out[0] = y[0], out[5] = y[3];
      out[1] = even_p + p * odd_p, out[2] = even_p - p * odd_p;
      out[3] = even_q + q * odd_q, out[4] = even_q - q * odd_q;
    }
  };

  struct WeightTransposed {  // G'
    static constexpr int kFrom = 6, kTo = 3;
    NUMR_INLINE static void Apply(const V* u, V* out) {
      const V even_p = at_p * (u[1] + u[2]), even_q = at_q * (u[3] + u[4]);
      out[0] = u[0] + even_p + even_q;
      out[1] = at_p * p * (u[1] - u[2]) + at_q * q * (u[3] - u[4]);
      out[2] = u[5] + p2 * even_p + q2 * even_q;
    }
  };
};

// Applies a transform along both axes of load(row, column), and calls store(row, column, vector).
template <typename Transform, typename LoadAt, typename StoreAt>
NUMR_INLINE void TransformTile(LoadAt load, StoreAt store) {
  using V = decltype(load(0, 0));
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  V half_done[kFrom][kTo];
#pragma GCC unroll 1  // unrolled, the addresses alone would overflow the registers
  for (int row = 0; row < kFrom; ++row) {
    V in[kFrom];
    Unroll<kFrom>([&](auto column) NUMR_INLINE_LAMBDA { in[column] = load(row, column); });
    Transform::Apply(in, half_done[row]);
  }
#pragma GCC unroll 1
  for (int column = 0; column < kTo; ++column) {
    V in[kFrom], out[kTo];
    Unroll<kFrom>([&](auto row) NUMR_INLINE_LAMBDA { in[row] = half_done[row][column]; });
    Transform::Apply(in, out);
    Unroll<kTo>([&](auto row) NUMR_INLINE_LAMBDA { store(row, column, out[row]); });
  }
}

}  // namespace numr
