// The forward pass and the input's gradient by marching (march.cuh). Each row that a thread loads
// goes into the sums of all the output rows whose windows hold it, and finishes the first of those.
#include "cuda/conv/march.cuh"

namespace numr {
namespace {

struct March {
  Divisor<int32_t> bands, legs;  // in an image
  int leg;                       // output rows
  int threads;
  bool packs_output;  // whether a band of a row can be stored at once
};

template <typename T, int kTaps>
__global__ void __launch_bounds__(kMarchThreads, LeastMarching(kTaps * kTaps * T::kGroups))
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
  RowReader<T, kLoaded> x(arrays.x + items.of[0] * s.x.image + group * s.x.group +
                              int64_t{top} * s.x.across + int64_t{left} * s.x.along,
                          s.x, s.InputMask(left));
  const auto load = [&](int step) {
    x.LoadNext(uint32_t(top + step) < uint32_t(s.across.input) && step < rows + kTaps - 1);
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
    x.Decode(format, inputs);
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
  const Spans legs = Legs(s.across.output, kTaps, columns);
  const int threads = CheckedThreads(columns * legs.count);
  workers.Launch(MarchDown<T, kTaps>, {CeilDiv(threads, kMarchThreads), kMarchThreads}, s,
                 {p, s, batch}, format,
                 {bands, legs.count, int(legs.size), threads,
                  s.y.along == 1 && s.along.output % kBand == 0 && IsPackAligned(p.y.data)});
}

}  // namespace

bool ForwardByMarching(const ConvProblem& p, const Broadcast& batch, const Workers& workers) {
  return VisitMarch(
      p, [&]<typename T, int kTaps>(auto format) { MarchAs<T, kTaps>(p, batch, format, workers); });
}

}  // namespace numr
