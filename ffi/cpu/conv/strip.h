// The micro-kernels for depthwise convolution of planes under small windows. A strip, usually one
// vector wide, is walked from top to bottom. Each input row is loaded once per column of the
// window, with masks for the padding, and meets the few output rows that are in flight. The window
// stays in registers and nothing is copied, so a plane takes almost no set-up.
//
// A strip is made from its number, the outputs that it may write, and the inputs that are not
// padding. These and the pointers that it gets all count from the first window's corner.
#pragma once

#include "cpu/conv/plan.h"
#include "cpu/prefetch.h"
#include "cpu/simd_intrinsics.h"

namespace numr {

struct Span {
  int64_t begin, end;

  bool Holds(int64_t i) const { return uint64_t(i - begin) < uint64_t(end - begin); }
  template <typename T>
  LaneMask<T> LanesFrom(int64_t first) const {
    return LanesBetween<T>(begin - first, end - first);
  }
};

// What the strips of a plane share. Strides are in elements.
struct Walk {
  Span x_rows, y_rows;
  int64_t x_row, x_column, y_row;
};

// Addresses in the next plane or band. They advance as fast as this one is used up.
struct Ahead {
  uintptr_t x, y;

  template <int kVectors>
  NUMR_INLINE static void Step(uintptr_t& at) {
    Prefetch<kVectors * kVectorBytes>(at);
    at += kVectors * kVectorBytes;
  }
};

template <typename Mask, size_t kCount>
NUMR_INLINE std::array<Mask, kCount> InRegisters(std::array<Mask, kCount> masks) {
  Unroll<kCount>([&](auto i) NUMR_INLINE_LAMBDA {
    Mask mask = masks[i];
    KeepInRegister(mask);
    masks[i] = mask;
  });
  return masks;
}

template <int kOdd>
constexpr int EvenOrOdd(int lane) {
  return 2 * lane + kOdd;
}

template <int kCount, int kHalf>
constexpr int Interleave(int lane) {
  return (kHalf * kCount + lane) / 2 + lane % 2 * kCount;
}

// Moves each row in flight on by one.
template <typename Row, size_t kCount>
NUMR_INLINE void Age(std::array<Row, kCount>& rows) {
  Unroll<kCount - 1>([&](auto i)
                         NUMR_INLINE_LAMBDA { rows[kCount - 1 - i] = rows[kCount - 2 - i]; });
}

template <bool kGradient, typename V, typename Weight>
NUMR_INLINE void MultiplyAdd(V input, Weight& weight, V& output) {
  if constexpr (kGradient) {
    weight += input * output;
  } else {
    output += input * weight;
  }
}

// Writes y or, with kGradient, takes y as the output's gradient and adds the weights' to w. That
// may turn an infinity into a NaN.
template <typename T, int kTaps, int kStride, bool kGradient>
class Strip {
 public:
  static constexpr int kRows = kTaps, kColumns = kTaps, kOutputs = kLanes<T>;

  Strip(int64_t number, Span outputs, Span inputs, int64_t dilation)
      : first_(VectorStart<T>(number, outputs.end)) {
    for (int i = 0; i < kLoads; ++i)
      masks_[i] = inputs.LanesFrom<T>(first_ * kStride + Offset(i, dilation));
    if (kGradient) outputs.begin = number * kLanes<T>;  // or the last strip would repeat some terms
    masks_[kLoads] = outputs.LanesFrom<T>(first_);
  }

  NUMR_INLINE void Run(const Walk& walk, const T* x, Vec<Real<T>> (&w)[kTaps * kTaps], Wide<T> bias,
                       T* y, Ahead& ahead) const {
    const auto masks = InRegisters(masks_);
    const auto load = [&](int i) NUMR_INLINE_LAMBDA {
      return LoadWhere(masks[i], x + Offset(i, walk.x_column));
    };
    x += first_ * kStride, y += first_;
    constexpr int kInFlight = CeilDiv(kTaps, kStride);
    std::array<Wide<T>, kInFlight> rows;
    Unroll<kInFlight>([&](auto i) NUMR_INLINE_LAMBDA { rows[i] = bias; });
    for (int64_t step = 0; step < walk.y_rows.end + kInFlight - 1; ++step) {
      if (kGradient && step < walk.y_rows.end) [[likely]] {
        Ahead::Step<1>(ahead.y);
        rows[0] = Widened(LoadWhere(masks[kLoads], std::exchange(y, y + walk.y_row)));
      }
      Unroll<kStride>([&](auto phase) NUMR_INLINE_LAMBDA {
        if (walk.x_rows.Holds(step * kStride + phase)) [[likely]] {
          Ahead::Step<kStride>(ahead.x);
          Unroll<kTaps>([&](auto column) NUMR_INLINE_LAMBDA {
            constexpr int kOdd = column % kStride;
            Vec<T> input = load(column - kOdd);
            if constexpr (kStride == 2)
              input = Shuffle<EvenOrOdd<kOdd>>(input, load(column - kOdd + 1));
            Unroll<kInFlight>([&](auto age) NUMR_INLINE_LAMBDA {
              constexpr int kTap = (age * kStride + phase) * kTaps + column;
              if constexpr (kTap < kTaps * kTaps)
                MultiplyAdd<kGradient>(Widened(input), w[kTap], rows[age]);
            });
          });
        }
        x += walk.x_row;
      });
      if (!kGradient && step >= kInFlight - 1) [[likely]] {
        Ahead::Step<1>(ahead.y);
        StoreWhere(masks[kLoads], std::exchange(y, y + walk.y_row), Rounded(rows.back()));
      }
      Age(rows);
      rows[0] = bias;
    }
  }

 private:
  // With a stride, two loads serve two columns of the window: their even lanes, and their odd ones.
  static constexpr int kLoads = RoundUp(kTaps, kStride);
  static constexpr int64_t Offset(int load, int64_t dilation) {
    return kStride == 1 ? load * dilation : load / 2 * 2 + load % 2 * kLanes<T>;
  }

  int64_t first_;
  std::array<LaneMask<T>, kLoads + 1> masks_;  // the last is y's
};

// For an input that is spread out by two, as in the gradient of a strided convolution. Each lane
// has a square of four outputs. Along either axis, tap k joins output 2 i + k % 2 with input
// i + (k + 1) / 2.
template <typename T, int kTaps>
class SpreadingStrip {
 public:
  static constexpr int kRows = kTaps, kColumns = kTaps, kOutputs = 2 * kLanes<T>;

  SpreadingStrip(int64_t number, Span outputs, Span inputs, int64_t) : first_(number * kLanes<T>) {
    for (int i = 0; i < kReach; ++i) masks_[i] = inputs.LanesFrom<T>(first_ + i);
    for (int i = 0; i < 2; ++i)
      masks_[kReach + i] = outputs.LanesFrom<T>(2 * first_ + i * kLanes<T>);
  }

  NUMR_INLINE void Run(const Walk& walk, const T* x, Vec<Real<T>> (&w)[kTaps * kTaps], Wide<T> bias,
                       T* y, Ahead& ahead) const {
    const auto masks = InRegisters(masks_);
    x += first_, y += 2 * first_;
    const std::array<Wide<T>, 4> fresh = {bias, bias, bias, bias};
    std::array<std::array<Wide<T>, 4>, kReach> squares;
    Unroll<kReach>([&](auto i) NUMR_INLINE_LAMBDA { squares[i] = fresh; });
    for (int64_t row = 2 - 2 * kReach, step = 0; row < walk.y_rows.end; ++step, x += walk.x_row) {
      if (walk.x_rows.Holds(step)) [[likely]] {
        Ahead::Step<1>(ahead.x);
        Unroll<kTaps>([&](auto j) NUMR_INLINE_LAMBDA {
          const Wide<T> input = Widened(LoadWhere(masks[(j + 1) / 2], x + (j + 1) / 2));
          Unroll<kTaps>([&](auto i) NUMR_INLINE_LAMBDA {
            squares[(i + 1) / 2][i % 2 * 2 + j % 2] += input * w[i * kTaps + j];
          });
        });
      }
      Unroll<2>([&](auto i) NUMR_INLINE_LAMBDA {
        if (walk.y_rows.Holds(row)) [[likely]] {
          Ahead::Step<2>(ahead.y);
          Unroll<2>([&](auto half) NUMR_INLINE_LAMBDA {
            StoreWhere(masks[kReach + half], y + row * walk.y_row + half * kLanes<T>,
                       Shuffle<Interleave<kLanes<T>, half>>(Rounded(squares.back()[2 * i]),
                                                            Rounded(squares.back()[2 * i + 1])));
          });
        }
        ++row;
      });
      Age(squares);
      squares[0] = fresh;
    }
  }

 private:
  static constexpr int kReach = kTaps / 2 + 1;  // inputs each way

  int64_t first_;
  std::array<LaneMask<T>, kReach + 2> masks_;  // the last two are y's
};

// For a window of a single row, as in 1-D. With no rows in flight, it is several vectors wide.
template <typename T, int kTaps, bool kGradient>
class FlatStrip {
 public:
  static constexpr int kRows = 1, kColumns = kTaps, kVectors = 8, kOutputs = kVectors * kLanes<T>;

  FlatStrip(int64_t number, Span outputs, Span inputs, int64_t dilation)
      : first_(number * kOutputs),
        vectors_(std::min<int64_t>(CeilDiv(outputs.end - first_, kLanes<T>), kVectors)),
        whole_(inputs.begin <= first_ && first_ + kOutputs <= outputs.end &&
               first_ + kOutputs + (kTaps - 1) * dilation <= inputs.end),
        shifts_(kShiftsPay && whole_ && dilation == 1 &&
                first_ + kOutputs + kLanes<T> <= inputs.end) {
    for (int v = 0; !whole_ && v < vectors_; ++v) {
      const int64_t at = first_ + v * kLanes<T>;
      for (int k = 0; k < kTaps; ++k) masks_[v][k] = inputs.LanesFrom<T>(at + k * dilation);
      masks_[v][kTaps] = outputs.LanesFrom<T>(at);
    }
  }

  // No row is padding.
  NUMR_INLINE void Run(const Walk& walk, const T* x, Vec<Real<T>> (&w)[kTaps], Wide<T> bias, T* y,
                       Ahead& ahead) const {
    x += first_, y += first_;
    const auto run = [&]<bool kWhole, bool kShifts>(int v) NUMR_INLINE_LAMBDA {
      const auto load = [&](int mask, const T* at) NUMR_INLINE_LAMBDA {
        return kWhole ? Load(at + v * kLanes<T>) : LoadWhere(masks_[v][mask], at + v * kLanes<T>);
      };
      Ahead::Step<1>(ahead.x), Ahead::Step<1>(ahead.y);
      Wide<T> output = kGradient ? Widened(load(kTaps, y)) : bias;
      Unroll<kTaps>([&](auto k) NUMR_INLINE_LAMBDA {
        Vec<T> input;
        if constexpr (kShifts) {
          input = ShiftIn<kLanes<T> - k>(load(0, x), load(0, x + kLanes<T>));
        } else {
          input = load(k, x + k * walk.x_column);
        }
        MultiplyAdd<kGradient>(Widened(input), w[k], output);
      });
      if (kGradient) return;
      kWhole ? Store(y + v * kLanes<T>, Rounded(output))
             : StoreWhere(masks_[v][kTaps], y + v * kLanes<T>, Rounded(output));
    };
    for (int64_t row = 0; row < walk.y_rows.end; ++row, x += walk.x_row, y += walk.y_row) {
      for (int v = 0; shifts_ && v < kVectors; ++v) run.template operator()<true, kShiftsPay>(v);
      for (int v = 0; whole_ && !shifts_ && v < kVectors; ++v)
        run.template operator()<true, false>(v);
      for (int v = 0; !whole_ && v < vectors_; ++v) run.template operator()<false, false>(v);
    }
  }

 private:
  // A load of 64 bytes spans two cache lines. With many taps those loads would bound the loop.
  static constexpr bool kShiftsPay = kVectorBytes == 64 && kTaps > 4;

  int64_t first_;
  int vectors_;
  bool whole_;   // whether it needs no masks
  bool shifts_;  // whether each tap is cut from the same two vectors
  LaneMask<T> masks_[kVectors][kTaps + 1];
};

}  // namespace numr
