// A dense convolution of very few pixels, whose weights lie filter by filter. Packing them would
// take longer than the arithmetic, so the lanes hold terms: each pixel's window is listed in the
// weights' order, and every output is a dot product.
#include "cpu/conv/passes.h"
#include "cpu/conv/window.h"

namespace numr {
namespace {

constexpr int64_t kFilterBlock = 40;  // whole tiles, whose sums stay in the L1 cache

template <typename T>
void ListWindows(const ConvProblem& problem, int64_t stride, T* windows) {
  const ConvGeometry& g = problem.geometry;
  const Box all = InputsOf(g, {{}, g.output()});
  Window<T> window(g, problem.x, all.size, IsPlanar(problem.x, g.input()), Aliasing::kUnpadded);
  const T* const x = window.Load(all);
  const int64_t taps = g.taps(), channel_step = window.step(kChannel);
  Offsets pixels;
  ListPixels(all.size, window.steps(), 1, pixels);
  for (const int64_t pixel : pixels) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      const T* const from = x + pixel + window.Tap(tap / g.columns.taps, tap % g.columns.taps);
      for (int64_t c = 0; c < g.in_channels; ++c) windows[c * taps + tap] = from[c * channel_step];
    }
    windows += stride;
  }
}

}  // namespace

template <typename T>
void DotProductForward(const ConvProblem& problem, Workers workers) {
  const ConvGeometry& g = problem.geometry;
  const int64_t terms = g.in_channels * g.taps(), pixels = Pixels(g.output());
  const int64_t stride = RoundUp(terms, kLanes<T>), whole = terms / kLanes<T> * kLanes<T>;
  Scratch<T> storage;
  T* const windows = storage.Reserve(pixels * stride);
  ListWindows(problem, stride, windows);
  std::vector<Step> steps;
  for (int64_t term = 0; term < whole; term += kLanes<T>) steps.push_back({term, term});
  const int64_t filter_stride = problem.w.strides[kFilter], sum_stride = pixels * kLanes<T>;
  const Offsets a_rows = Progression(kFilterBlock, filter_stride),
                c_rows = Progression(kFilterBlock, sum_stride),
                b_vectors = Progression(pixels, stride), c_vectors = Progression(pixels, kLanes<T>);
  const int64_t blocks = CeilDiv(g.out_channels, kFilterBlock);
  ParallelRanges(workers, blocks, 1, [&](int64_t begin, int64_t end) {
    Scratch<T> sum_storage;
    T* const sums = sum_storage.Reserve(kFilterBlock * sum_stride);
    for (int64_t first = begin * kFilterBlock; first < end * kFilterBlock; first += kFilterBlock) {
      Extents size = g.output();
      const int64_t filters = size[kChannel] = std::min(kFilterBlock, g.out_channels - first);
      const T* const w = problem.w.At({first}).as<T>();
      Products<T>{w,
                  windows,
                  sums,
                  steps,
                  filters,
                  pixels,
                  a_rows.data(),
                  c_rows.data(),
                  b_vectors.data(),
                  c_vectors.data(),
                  Factor::kVector}
          .Run();
      AddUpLanes(sums, filters * sum_stride);
      for (int64_t filter = 0; filter < filters; ++filter) {
        const T bias = problem.bias ? reinterpret_cast<const T*>(problem.bias)[first + filter] : 0;
        for (int64_t pixel = 0; pixel < pixels; ++pixel) {
          T& sum = sums[c_rows[filter] + c_vectors[pixel]];
          for (int64_t term = whole; term < terms; ++term)
            sum += w[a_rows[filter] + term] * windows[b_vectors[pixel] + term];
          sum += bias;
        }
      }
      const int64_t row = size[kColumn] * kLanes<T>;
      Copy(View::Of(sums, {size[kRow] * row, 0, sum_stride, row, kLanes<T>}),
           problem.y.At({0, 0, first}), size);
    }
  });
}

template void DotProductForward<float>(const ConvProblem&, Workers);
template void DotProductForward<double>(const ConvProblem&, Workers);

}  // namespace numr
