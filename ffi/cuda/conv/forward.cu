// The forward pass and the input's gradient: each thread sums one strip of a tile (sweep.cuh).
#include "cuda/conv/passes.cuh"

namespace numr {
namespace {

template <typename T>
__global__ void __launch_bounds__(kBlock, T::kLeastResident)
    Forward(const __grid_constant__ Sweep s, const __grid_constant__ ForwardArrays<T> arrays,
            typename T::Format format, int threads) {
  using Real = T::Real;
  using Held = T::Held;
  if (GridThread() >= threads) return;
  const auto [strip, member] = s.slice.Divide(GridThread());
  const Sweep::Place place = s.PlaceOf<T>(strip);
  const auto [image, slice] = s.slices.Divide(place.rest);
  const int tile = slice * s.slice.value() + member;
  if (tile >= s.tiles) return;
  const auto [group, filter] = s.ChannelsOf<T>(tile);
  const auto items = arrays.batch(image);
  const auto* const x = arrays.x + items.of[0] * s.x.image + group * s.x.group;
  const auto* const w =
      arrays.w + items.of[1] * s.w.image + (group * s.w.group + filter * s.w.filter);
  StripSums<T> sums(s, arrays, items.of[2], {group, filter});

  for (int number = 0; number < s.combs; ++number) {
    const Sweep::Comb comb = s.CombAt<T>(number);
    int first;
    if (!s.along.Locate(place.along, comb.first_tap, first)) continue;
    const uint32_t mask = s.InputMask(first, comb);
    const auto* const comb_x = x + int64_t{first} * s.x.along;
    const auto* const comb_w = w + comb.first_tap * s.w.along;
    VisitTaps<T>(comb.taps, [&]<int kTaps>() {
      Held inputs[kStrip + kTaps - 1] = {};
#pragma unroll 1
      for (int tap = 0; tap < s.across.taps; ++tap) {
        int line;
        if (!s.across.Locate(place.across, tap, line) || uint32_t(line) >= uint32_t(s.across.input))
          continue;
#pragma unroll 1
        for (int channel = 0; channel < (T::kGroups > 1 ? 1 : s.in_channels); ++channel) {
          LoadStrip<T>(inputs, comb_x + (line * s.x.across + channel * s.x.channel),
                       s.input_step.value() * s.x.along, mask);
          Held weights[T::kFilters][kTaps];
#pragma unroll
          for (int f = 0; f < T::kFilters; ++f) {
            LoadSpaced<T>(weights[f],
                          comb_w + (tap * s.w.across + channel * s.w.channel +
                                    min(f, sums.filters() - 1) * s.w.filter),
                          s.tap_step.value() * s.w.along, comb.present);
          }
          Real values[kStrip + kTaps - 1][T::kGroups];
#pragma unroll
          for (int i = 0; i < (kStrip + kTaps - 1) * T::kGroups; ++i)
            values[i / T::kGroups][i % T::kGroups] =
                T::Value(format, inputs[i / T::kGroups], i % T::kGroups);
#pragma unroll
          for (int m = 0; m < kTaps; ++m) {
            if (!(comb.present >> m & 1)) continue;
#pragma unroll
            for (int i = 0; i < T::kWidth * kStrip; ++i) {
              const int r = i % kStrip, v = i / kStrip, g = v % T::kGroups;
              sums.at[v][r] += T::Value(format, weights[v / T::kGroups][m], g) * values[m + r][g];
            }
          }
        }
      }
    });
  }
  sums.Store(image, place, format);
}

}  // namespace

void Conv(const ConvProblem& p, const Broadcast& batch, const Workers& workers) {
  const ConvGeometry& g = p.geometry;
  if (batch.size() == 0 || Volume(g.output()) == 0) return;
  CheckLimits(p);
  const ConvAlgorithm algorithm = ChooseForward(p, batch);
  if (p.w.dtype != p.x.dtype || (p.y.dtype != p.x.dtype && p.y.dtype.bytes != 4))
    throw Declined{"its dtypes are mixed"};
  if (algorithm == ConvAlgorithm::kPatches) {
    for (int64_t run = 0; run < batch.size() / batch.Run(0); ++run)
      ForwardByPatches(p.OfRun(batch, run), workers);
    return;
  }
  if (algorithm == ConvAlgorithm::kFilterBank) return ForwardByFilterBank(p, batch, workers);
  if (ForwardByMarching(p, batch, workers)) return;
  VisitTile(p, [&]<typename T>(auto format, T) {
    const Sweep s(p, T::kShape, Sweep::kAnywhere, kWidestForwardSlice);
    const int threads = CheckedThreads(batch.size() * s.slices.value() * s.slice.value() *
                                       s.strips.value() * s.lines.value());
    workers.Launch(Forward<T>, {CeilDiv(threads, kBlock)}, s, {p, s, batch}, format, threads);
  });
}

}  // namespace numr
