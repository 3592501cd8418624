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

// `present` marks the lanes of the weight gradient's y.
template <bool kGradient, bool kClipped, int kTaps, typename T, typename Mask>
NUMR_INLINE void RunChain(const Slide& slide, const Runs<T>& runs, const Chain& chain, const T* x,
                          T* w, Mask present, Wide<T> (&y)[kRun]) {
  Wide<T> weights[kTaps];
  Walk<kTaps>(w + chain.w, slide.w_step, [&](auto k, T* at) NUMR_INLINE_LAMBDA {
    weights[k] = kGradient ? Wide<T>{} : Widened(Load(at));
  });
  int64_t place = runs.position + chain.along;
  const uint64_t end =
      std::max<int64_t>(std::min(place + (runs.count + kTaps - 1) * slide.stride, slide.length), 0);
  Walk<kRun + kTaps - 1>(x + chain.x, slide.x_step, [&](auto i, const T* at) NUMR_INLINE_LAMBDA {
    if (!kClipped || uint64_t(place) < end) [[likely]] {
      Vec<T> loaded = Load(at);
      if constexpr (kTaps > 1) KeepInRegister(loaded);
      const Wide<T> input = Widened(loaded);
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

template <bool kGradient, bool kClipped, int kTaps, typename T>
void RunAll(Slide& shared, const Runs<T>& given) {
  Slide slide = shared;  // copies, which no store can alias
  Runs<T> runs = given;
  for (; runs.repeats > 0; --runs.repeats) {
    for (int64_t v = 0; v * kLanes<T> < runs.width; ++v) {
      const int64_t first = VectorStart<T>(v, runs.width);
      using Int = IntegerOf<T>;
      const Vec<Int> lanes = Iota<Int>();
      const Vec<Int> present = (lanes >= Int(v * kLanes<T> - first + runs.first_lane)) &
                               (lanes < Int(std::min<int64_t>(runs.width, kLanes<T>)));
      const T* x = runs.x + first;
      T* out = runs.y + first;
      const int64_t phase = runs.period ? uint32_t(runs.phase + first) % runs.period : 0;
      T* const w =
          runs.w + (kGradient ? first * runs.w_stride / kLanes<T> : v * runs.w_stride + phase);
      for (int64_t line = 0; line < runs.lines; ++line, x += slide.x_line, out += slide.y_line) {
        slide.ahead[0].Step(), slide.ahead[1].Step();
        Wide<T> y[kRun];
        if constexpr (kGradient) {
          Walk<kRun>(out, slide.y_step, [&](auto j, T* at) NUMR_INLINE_LAMBDA {
            y[j] = !kClipped || j < runs.count ? Load(at) : Vec<T>{};
          });
        } else {
          const Wide<T> bias = Widened(Load(runs.bias + (runs.w_stride ? first : phase)));
          Unroll<kRun>([&](auto j) NUMR_INLINE_LAMBDA { y[j] = bias; });
        }
        for (const Chain& chain : slide.chains) {
          constexpr int kFewer = std::max(kTaps - 1, 1);
          if (kTaps == 1 || chain.taps == kTaps) [[likely]] {
            RunChain<kGradient, kClipped, kTaps>(slide, runs, chain, x, w, present, y);
          } else {
            RunChain<kGradient, kClipped, kFewer>(slide, runs, chain, x, w, present, y);
          }
        }
        if constexpr (!kGradient) {
          Walk<kRun>(out, slide.y_step, [&](auto j, T* at) NUMR_INLINE_LAMBDA {
            if (!kClipped || j < runs.count) Store(at, Rounded(y[j]));
          });
        }
      }
    }
    runs.x += kRun * slide.x_step, runs.y += kRun * slide.y_step;
  }
  shared.ahead[0] = slide.ahead[0], shared.ahead[1] = slide.ahead[1];
}

template <bool kGradient, typename T, int... I>
NUMR_INLINE void Dispatch(Slide& slide, const Runs<T>& runs, std::integer_sequence<int, I...>) {
  static constexpr void (*kKernels[][2])(Slide&, const Runs<T>&) = {
      {RunAll<kGradient, false, I + 1, T>, RunAll<kGradient, true, I + 1, T>}...};
  kKernels[slide.taps - 1][runs.clipped](slide, runs);
}

}  // namespace

template <typename T>
void SlideForward(Slide& slide, const Runs<T>& runs) {
  Dispatch<false>(slide, runs, std::make_integer_sequence<int, kMostChainTaps>());
}

template <typename T>
void SlideWeightGradient(Slide& slide, const Runs<T>& runs) {
  Dispatch<true>(slide, runs, std::make_integer_sequence<int, kMostChainTaps>());
}

template void SlideForward(Slide&, const Runs<BFloat16>&);
template void SlideForward(Slide&, const Runs<float>&);
template void SlideForward(Slide&, const Runs<double>&);
template void SlideWeightGradient(Slide&, const Runs<float>&);
template void SlideWeightGradient(Slide&, const Runs<double>&);

}  // namespace numr
