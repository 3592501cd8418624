// Both passes hold a run's vectors of y and a chain's vectors of w in registers, while the inputs
// pass by. They differ in which of the two they add to.
#include "cpu/conv/slide.h"

#include <algorithm>

#include "cpu/conv/plan.h"
#include "cpu/simd_intrinsics.h"

namespace numr {
namespace {

// Calls visit(i, first + i * step) for i below kCount. Addresses are formed in fours, as the
// processor can do for free; left alone, the compiler would spill a table of offsets.
template <int kCount, typename T, typename Visit>
NUMR_INLINE void Walk(T* first, int64_t step, Visit visit) {
  uintptr_t at = reinterpret_cast<uintptr_t>(first);
  const uintptr_t bytes = step * sizeof(T);
  Unroll<kCount>([&](auto i) NUMR_INLINE_LAMBDA {
    if constexpr (i % 4 == 0) asm("" : "+r"(at));
    visit(i, reinterpret_cast<T*>(at + i % 4 * bytes));
    if constexpr (i % 4 == 3) at += 4 * bytes;
  });
}

// The even elements of two vectors are quickest to gather within each 16-byte piece. This is the
// output that a lane then holds; the order is restored on storing.
template <typename T>
constexpr int OutputInLane(int lane) {
  constexpr int kHalf = kPieceBytes / sizeof(T) / 2;
  return lane / kHalf % 2 * (kLanes<T> / 2) + lane / (2 * kHalf) * kHalf + lane % kHalf;
}

template <typename T>
constexpr int LaneOfOutput(int output) {
  int lane = 0;
  while (OutputInLane<T>(lane) != output) ++lane;
  return lane;
}

template <int kSpread, typename T>
NUMR_INLINE Vec<T> EveryNth(Vec<T> low, Vec<T> high) {
  return kSpread == 2 ? Shuffle<[](int i) { return 2 * OutputInLane<T>(i); }>(low, high) : low;
}

// `present` marks the lanes of the weight gradient's y, and with kSpread holds each lane's column.
template <bool kGradient, bool kClipped, int kSpread, int kTaps, typename T, typename Mask>
NUMR_INLINE void RunChain(const Slide& slide, const Runs<T>& runs, const Chain& chain, const T* x,
                          T* w, Mask present, Vec<T> (&y)[kRun]) {
  Vec<T> weights[kTaps];
  Walk<kTaps>(w + chain.w, slide.w_step, [&](auto k, T* at) NUMR_INLINE_LAMBDA {
    weights[k] = kGradient ? Vec<T>{} : Load(at);
  });
  if constexpr (kSpread > 0) {
    const Mask columns = present + IntegerOf<T>(chain.across);
    present = (columns >= 0) & (columns < IntegerOf<T>(slide.row_length));
  }
  int64_t place = runs.position + chain.along;
  const uint64_t end =
      std::max<int64_t>(std::min(place + (runs.count + kTaps - 1) * slide.stride, slide.length), 0);
  Walk<kRun + kTaps - 1>(x + chain.x, slide.x_step, [&](auto i, const T* at) NUMR_INLINE_LAMBDA {
    if (!kClipped || uint64_t(place) < end) [[likely]] {
      Vec<T> input = Load(at);
      if constexpr (kSpread > 0)
        input = Vec<T>(Mask(EveryNth<kSpread, T>(input, Load(at + (kSpread - 1) * kLanes<T>))) &
                       present);
      if constexpr (kTaps > 1) KeepInRegister(input);
      Unroll<kTaps>([&](auto k) NUMR_INLINE_LAMBDA {
        if constexpr (0 <= i - k && i - k < kRun) {
          if constexpr (kGradient) {
            weights[k] += input * y[i - k];
          } else {
            y[i - k] += input * weights[k];
          }
        }
      });
    }
    place += slide.stride;
  });
  if constexpr (kGradient) {
    Walk<kTaps>(w + chain.w, slide.w_step, [&](auto k, T* at) NUMR_INLINE_LAMBDA {
      Store(at, Load(at) + (present ? weights[k] : Vec<T>{}));
    });
  }
}

template <bool kGradient, bool kClipped, int kSpread, int kTaps, typename T>
void RunAll(Slide& shared, const Runs<T>& given) {
  Slide slide = shared;  // copies, which no store can alias
  Runs<T> runs = given;
  for (; runs.repeats > 0; --runs.repeats) {
    for (int64_t v = 0; v * kLanes<T> < runs.width; ++v) {
      const int64_t first = VectorStart<T>(v, runs.width);
      using Int = IntegerOf<T>;
      const Vec<Int> lanes = Iota<Int>();
      const Vec<Int> present = kSpread
                                   ? EveryNth<kSpread, Int>(lanes, lanes + kLanes<T>) +
                                         Int(runs.column + first * kSpread)
                                   : (lanes >= Int(v * kLanes<T> - first + runs.first_lane)) &
                                         (lanes < Int(std::min<int64_t>(runs.width, kLanes<T>)));
      const T* x = runs.x + first * std::max(kSpread, 1);
      T* out = runs.y + first;
      T* const w = runs.w + (kGradient ? first * runs.w_stride / kLanes<T> : v * runs.w_stride);
      for (int64_t line = 0; line < runs.lines; ++line, x += slide.x_line, out += slide.y_line) {
        slide.ahead[0].Step(), slide.ahead[1].Step();
        Vec<T> y[kRun];
        if constexpr (kGradient) {
          Walk<kRun>(out, slide.y_step, [&](auto j, T* at) NUMR_INLINE_LAMBDA {
            y[j] = !kClipped || j < runs.count ? Load(at) : Vec<T>{};
          });
        } else {
          const Vec<T> bias = Load(runs.bias + (runs.w_stride ? first : 0));
          Unroll<kRun>([&](auto j) NUMR_INLINE_LAMBDA { y[j] = bias; });
        }
        for (const Chain& chain : slide.chains) {
          constexpr int kFewer = std::max(kTaps - 1, 1);
          if (kTaps == 1 || chain.taps == kTaps) [[likely]] {
            RunChain<kGradient, kClipped, kSpread, kTaps>(slide, runs, chain, x, w, present, y);
          } else {
            RunChain<kGradient, kClipped, kSpread, kFewer>(slide, runs, chain, x, w, present, y);
          }
        }
        if constexpr (!kGradient) {
          Walk<kRun>(out, slide.y_step, [&](auto j, T* at) NUMR_INLINE_LAMBDA {
            if constexpr (kSpread == 2) y[j] = Shuffle<LaneOfOutput<T>>(y[j], y[j]);
            if (!kClipped || j < runs.count) Store(at, y[j]);
          });
        }
      }
    }
    runs.x += kRun * slide.x_step, runs.y += kRun * slide.y_step;
  }
  shared.ahead[0] = slide.ahead[0], shared.ahead[1] = slide.ahead[1];
}

template <bool kGradient, int kSpread, typename T, int... I>
NUMR_INLINE void Dispatch(Slide& slide, const Runs<T>& runs, std::integer_sequence<int, I...>) {
  static constexpr void (*kKernels[][2])(Slide&, const Runs<T>&) = {
      {RunAll<kGradient, false, kSpread, I + 1, T>, RunAll<kGradient, true, kSpread, I + 1, T>}...};
  kKernels[slide.taps - 1][runs.clipped](slide, runs);
}

}  // namespace

template <typename T>
void SlideForward(Slide& slide, const Runs<T>& runs) {
  constexpr auto kMasked = std::make_integer_sequence<int, kMostMaskedTaps>();
  if (slide.spread == 1) return Dispatch<false, 1>(slide, runs, kMasked);
  if (slide.spread == 2) return Dispatch<false, 2>(slide, runs, kMasked);
  Dispatch<false, 0>(slide, runs, std::make_integer_sequence<int, kMostChainTaps>());
}

template <typename T>
void SlideWeightGradient(Slide& slide, const Runs<T>& runs) {
  Dispatch<true, 0>(slide, runs, std::make_integer_sequence<int, kMostChainTaps>());
}

template void SlideForward(Slide&, const Runs<float>&);
template void SlideForward(Slide&, const Runs<double>&);
template void SlideWeightGradient(Slide&, const Runs<float>&);
template void SlideWeightGradient(Slide&, const Runs<double>&);

}  // namespace numr
