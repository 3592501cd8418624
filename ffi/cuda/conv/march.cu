// The common depthwise windows, 3x3 to 9x9 without stride or dilation, with the weights in
// registers. A thread marches down a band of a few columns. Each row that it loads goes into the
// sums of all the output rows whose windows hold it, and finishes the first of those. So every
// input is loaded and converted once per band, and most instructions are multiply-adds.
#include <limits>

#include "cuda/conv/passes.cuh"

namespace numr {
namespace {

constexpr int kBand = 4;  // columns
constexpr int kThreads = 128;
constexpr int64_t kLeastPlanarWidth = 24;  // on narrower planes, a warp loads from too many lines

struct March {
  Divisor<int32_t> bands, legs;  // in an image
  int leg;                       // output rows
  int threads;
  bool packs_output;  // whether a band of a row can be stored at once
};

// Blocks, such that the registers hold that many weights without spilling.
constexpr int LeastResident(int weights) { return weights > 49 ? 3 : weights > 25 ? 4 : 5; }

template <typename T, int kTaps>
__global__ void __launch_bounds__(kThreads, LeastResident(kTaps * kTaps * T::kGroups))
    MarchDown(const __grid_constant__ Sweep s, const __grid_constant__ ForwardArrays<T> arrays,
              typename T::Format format, March march) {
  using Real = T::Real;
  constexpr int kLoaded = kBand + kTaps - 1, kGroups = T::kGroups;
  if (GridThread() >= march.threads) return;
  const auto [of_slice, member] = s.slice.Divide(GridThread());
  const auto [of_band, band] = march.bands.Divide(of_slice);
  const auto [of_image, slice] = s.slices.Divide(of_band);
  const auto [image, leg] = march.legs.Divide(of_image);
  const int tile = slice * s.slice.value() + member, group = tile * kGroups;
  if (tile >= s.tiles) return;
  const auto items = arrays.batch(image);
  const int column = band * kBand, row = leg * march.leg,
            rows = min(march.leg, s.across.output - row);
  int left, top;
  s.along.Locate(column, 0, left), s.across.Locate(row, 0, top);
  const uint32_t mask = s.InputMask(left);
  const auto* x = arrays.x + items.of[0] * s.x.image + group * s.x.group +
                  int64_t{top} * s.x.across + int64_t{left} * s.x.along;

  typename T::Held next[kLoaded] = {};  // loaded one row ahead
  const auto load = [&](int step) {
    if (uint32_t(top + step) < uint32_t(s.across.input) && step < rows + kTaps - 1) {
      LoadSpaced<T>(next, x, s.x.along, mask);
    } else {
#pragma unroll
      for (auto& stack : next) stack = {};
    }
    x += s.x.across;
  };
  load(0);

  Real weights[kTaps][kTaps][kGroups], biases[kGroups], sums[kTaps][kBand][kGroups] = {};
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    typename T::Held stacks[kTaps];
    LoadSpaced<T>(stacks, arrays.w + items.of[1] * s.w.image + (group * s.w.group + i * s.w.across),
                  s.w.along, ~0u);
#pragma unroll
    for (int j = 0; j < kTaps * kGroups; ++j)
      weights[i][j / kGroups][j % kGroups] = T::Value(format, stacks[j / kGroups], j % kGroups);
  }
  for (int g = 0; g < kGroups; ++g)
    biases[g] = arrays.bias ? arrays.bias[items.of[2] * arrays.bias_stride + group + g] : 0;

  auto* y = reinterpret_cast<T::Stored*>(arrays.y) + image * s.y.image +
            (group * s.y.group + row * s.y.across + column * s.y.along);
#pragma unroll 1
  for (int step = 0; step < rows + kTaps - 1; ++step) {
    Real inputs[kLoaded][kGroups];
#pragma unroll
    for (int j = 0; j < kLoaded * kGroups; ++j)
      inputs[j / kGroups][j % kGroups] = T::Value(format, next[j / kGroups], j % kGroups);
    load(step + 1);
    // sums[i] becomes the output row that has had its taps up to row i.
#pragma unroll
    for (int i = kTaps - 1; i >= 0; --i) {
#pragma unroll
      for (int k = 0; k < kBand * kGroups; ++k) {
        const int r = k / kGroups, g = k % kGroups;
        Real sum = i ? sums[i - 1][r][g] : biases[g];
#pragma unroll
        for (int j = 0; j < kTaps; ++j) sum += weights[i][j][g] * inputs[r + j][g];
        sums[i][r][g] = sum;
      }
    }
    if (step < kTaps - 1) continue;
    Pack<Pack<typename T::Stored, kGroups>, kBand> done;
#pragma unroll
    for (int k = 0; k < kBand * kGroups; ++k)
      done.at[k / kGroups].at[k % kGroups] =
          format.Encode(sums[kTaps - 1][k / kGroups][k % kGroups]);
    if (kGroups == 1 && march.packs_output) {
      *reinterpret_cast<decltype(done)*>(y) = done;
    } else {
      auto* to = y;
#pragma unroll
      for (int r = 0; r < kBand; ++r, to += s.y.along) {
        if (column + r < s.along.output) *reinterpret_cast<decltype(+done.at)>(to) = done.at[r];
      }
    }
    y += s.y.across;
  }
}

template <typename T, int kTaps>
void MarchAs(const ConvProblem& p, const Broadcast& batch, typename T::Format format,
             const Workers& workers) {
  const Sweep s(p, T::kShape, Sweep::kConsecutive, kWidestForwardSlice);
  const int64_t bands = CeilDiv(s.along.output, kBand),
                columns = batch.size() * bands * s.slices.value() * s.slice.value();
  // A leg repeats kTaps - 1 rows of the one before, so legs are only as many as keep the GPU evenly
  // busy.
  const int64_t wanted = std::clamp<int64_t>(CeilDiv(kResidentThreads, columns), 1,
                                             CeilDiv(s.across.output, 4 * (kTaps - 1)));
  const Spans legs(1, s.across.output, wanted, 1);
  const int threads = CheckedThreads(columns * legs.count);
  workers.Launch(MarchDown<T, kTaps>, {CeilDiv(threads, kThreads), kThreads}, s, {p, s, batch},
                 format,
                 {bands, legs.count, int(legs.size), threads,
                  s.y.along == 1 && s.along.output % kBand == 0 && IsPackAligned(p.y.data)});
}

}  // namespace

bool ForwardByMarching(const ConvProblem& p, const Broadcast& batch, const Workers& workers) {
  const ConvGeometry& g = p.geometry;
  const int64_t taps = g.rows.taps, bytes = p.x.dtype.bytes;
  if (g.in_channels * g.out_channels > 1 || !IsPlain(g.rows) || !IsPlain(g.columns) ||
      g.columns.taps != taps || taps % 2 == 0 || taps < 3 || taps > 9 ||
      (bytes != 2 && bytes != 4) || p.y.dtype != p.x.dtype ||
      (!ChannelsAreAdjacent(p) && g.columns.output < kLeastPlanarWidth)) {
    return false;
  }
  VisitFormat(p.x.dtype, [&]<typename Format>(Format format) {
    if constexpr (constexpr int kBytes = sizeof(typename Format::Stored);
                  kBytes == 2 || kBytes == 4) {
      using Single = Tile<Format, 1, 1>;
      // Pairs double the bytes in flight, which only small windows need and have registers for.
      const auto three = CanPairGroups(p) ? MarchAs<Tile<Format, 2, 1>, 3> : MarchAs<Single, 3>;
      (taps == 3   ? three
       : taps == 5 ? MarchAs<Single, 5>
       : taps == 7 ? MarchAs<Single, 7>
                   : MarchAs<Single, 9>)(p, batch, format, workers);
    }
  });
  return true;
}

}  // namespace numr
