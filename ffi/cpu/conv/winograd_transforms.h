// Winograd's F(4, 3) and F(2, 5) on vectors of channels: y = A' ((G w) * (B' x)), where * is
// elementwise. Along one axis, six multiplications do what directly takes twelve or ten.
//
// The interpolation points are 0, +-p, +-q and infinity. With p = 2/3 and q = 3/2, float32 errors
// stay under 1e-6 on random data; the textbook 1 and 2 give several times more. Each pair of points
// shares its even and odd terms.
#pragma once

#include "cpu/simd.h"

namespace numr {

inline constexpr int kWinogradSpan = 6;

// The inputs and the outputs of a tile along an axis. One with a single tap is left as it is.
constexpr int SpanFor(int taps) { return taps == 1 ? 1 : kWinogradSpan; }
constexpr int TileFor(int taps) { return SpanFor(taps) - taps + 1; }

namespace winograd {

inline constexpr double kP = 2.0 / 3, kQ = 1.5;

constexpr double Power(double base, int n) { return n ? base * Power(base, n - 1) : 1; }

// The reciprocal of the Lagrange denominator at +-point.
constexpr double Scale(double point) {
  return 1 / (2 * point * point * (point * point - 1 / (point * point)));
}

// The polynomial with kTerms coefficients, at each point.
template <int kTerms, bool kScaled>
struct Evaluate {
  static constexpr int kFrom = kTerms, kTo = kWinogradSpan;

  template <typename V>
  NUMR_INLINE static void Apply(const V* x, V* out) {
    using T = LaneOf<V>;
    out[0] = x[0], out[5] = x[kTerms - 1];
    Unroll<2>([&](auto pair) NUMR_INLINE_LAMBDA {
      constexpr double kPoint = pair ? kQ : kP, kScale = kScaled ? Scale(kPoint) : 1;
      V halves[2] = {x[0], x[1]};  // the even and the odd terms
      Unroll<kTerms - 2>([&](auto i) NUMR_INLINE_LAMBDA {
        constexpr T kFactor = Power(kPoint, i / 2 * 2 + 2);
        halves[i % 2] += kFactor * x[i + 2];
      });
      const V even = T(kScale) * halves[0];
      out[2 * pair + 1] = even + T(kScale * kPoint) * halves[1];
      out[2 * pair + 2] = even - T(kScale * kPoint) * halves[1];
    });
  }
};

template <int kTerms, bool kScaled>
struct EvaluateTransposed {
  static constexpr int kFrom = kWinogradSpan, kTo = kTerms;

  template <typename V>
  NUMR_INLINE static void Apply(const V* m, V* out) {
    const V at_p[2] = {m[1] + m[2], m[1] - m[2]}, at_q[2] = {m[3] + m[4], m[3] - m[4]};
    Unroll<kTerms>([&](auto i) NUMR_INLINE_LAMBDA {
      constexpr LaneOf<V> kOfP = (kScaled ? Scale(kP) : 1) * Power(kP, i),
                          kOfQ = (kScaled ? Scale(kQ) : 1) * Power(kQ, i);
      out[i] = kOfP * at_p[i % 2] + kOfQ * at_q[i % 2];
    });
    out[0] += m[0], out[kTerms - 1] += m[5];
  }
};

// Each of these takes the taps along an axis.

template <int>
struct Input {  // B'
  static constexpr int kFrom = kWinogradSpan, kTo = kWinogradSpan;

  template <typename V>
  NUMR_INLINE static void Apply(const V* x, V* out) {
    constexpr LaneOf<V> p = kP, q = kQ, p2 = kP * kP, q2 = kQ * kQ;
    const V even_p = x[4] - q2 * x[2], odd_p = x[3] - q2 * x[1];
    const V even_q = x[4] - p2 * x[2], odd_q = x[3] - p2 * x[1];
    out[0] = x[0] + even_p - p2 * x[2];
    out[1] = even_p + p * odd_p, out[2] = even_p - p * odd_p;
    out[3] = even_q + q * odd_q, out[4] = even_q - q * odd_q;
    out[5] = x[1] + x[5] - (p2 + q2) * x[3];
  }
};

template <int kTaps>
using Weight = Evaluate<kTaps, true>;  // G
template <int kTaps>
using Output = EvaluateTransposed<TileFor(kTaps), false>;  // A'
template <int kTaps>
using OutputTransposed = Evaluate<TileFor(kTaps), false>;  // A
template <int kTaps>
using WeightTransposed = EvaluateTransposed<kTaps, true>;  // G'

}  // namespace winograd

// Transforms load(row, column) for a window of so many taps, and calls store(row, column, vector).
template <template <int> typename Transform, int kRowTaps, int kColumnTaps, typename LoadAt,
          typename StoreAt>
NUMR_INLINE void TransformTile(LoadAt load, StoreAt store) {
  using V = decltype(load(0, 0));
  using Along = Transform<kColumnTaps>;
  const auto transform_row = [&](int row, V* out) NUMR_INLINE_LAMBDA {
    V in[Along::kFrom];
    Unroll<Along::kFrom>([&](auto column) NUMR_INLINE_LAMBDA { in[column] = load(row, column); });
    Along::Apply(in, out);
  };
  if constexpr (kRowTaps == 1) {
    V out[Along::kTo];
    transform_row(0, out);
    Unroll<Along::kTo>([&](auto column) NUMR_INLINE_LAMBDA { store(0, column, out[column]); });
  } else {
    using Down = Transform<kRowTaps>;
    V half_done[Down::kFrom][Along::kTo];
#pragma GCC unroll 1  // unrolled, the addresses alone would overflow the registers
    for (int row = 0; row < Down::kFrom; ++row) transform_row(row, half_done[row]);
#pragma GCC unroll 1
    for (int column = 0; column < Along::kTo; ++column) {
      V in[Down::kFrom], out[Down::kTo];
      Unroll<Down::kFrom>([&](auto row) NUMR_INLINE_LAMBDA { in[row] = half_done[row][column]; });
      Down::Apply(in, out);
      Unroll<Down::kTo>([&](auto row) NUMR_INLINE_LAMBDA { store(row, column, out[row]); });
    }
  }
}

}  // namespace numr
