// The weights' gradient by patches (patches.cuh). A warp multiplies 32 terms' columns by the
// output's gradient for one tile of filters, over one share of the pixels. The shares are then
// added up in a fixed order.
#include "cuda/conv/patches.cuh"
#include "cuda/conv/shares.cuh"

namespace numr {
namespace {

constexpr int64_t kWarpsWanted = kMultiprocessors * 32;  // two waves
constexpr int64_t kLeastShare = 128;  // pixels, to be worth their sums' trip through memory
constexpr int64_t kMostShare = 4096;  // to bound the rounding error

template <typename T>
struct Shares {
  T::Real* sums;  // [share][weight]
  Divisor<int32_t> term_blocks;
  int size, weights, warps;
};

template <typename T>
__global__ void __launch_bounds__(kPatchThreads, T::kLeastResident)
    SumPatches(const __grid_constant__ Patches patches, Operands<T> arrays, Shares<T> shares) {
  using Real = T::Real;
  using Product = T::Product;
  if (GridThread() / kWarp >= shares.warps) return;
  const auto [of_block, block] = shares.term_blocks.Divide(GridThread() / kWarp);
  const auto [of_tile, tile] = arrays.tiles.Divide(of_block);
  const auto [share, group] = arrays.groups.Divide(of_tile);
  Term terms[Product::kRows];
  uint32_t weights[Product::kRows];
  for (int i = 0; i < Product::kRows; ++i)
    terms[i] = patches.TermAt(block * kWarp + Product::Line() + 8 * i, weights[i]);
  const int first_filter = tile * Product::kColumns, filters = patches.filters - first_filter;
  Product sums;
  const int end = min(share * shares.size + shares.size, patches.pixels);
  for (int first = share * shares.size; first < end; first += kWarp) {
    const Pixel own = patches.PixelAt(first + Lane(), group, first_filter);
#pragma unroll 2
    for (int step = 0; step < kWarp; step += Product::kDepth) {
      typename T::Stored inputs[Product::kRows][2], changes[T::kBlocks][2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int lane = step + Product::Term() + 4 * j;
        const Pixel pixel{FromLane(own.x, lane), FromLane(own.y, lane), FromLane(own.absent, lane)};
        for (int i = 0; i < Product::kRows; ++i)
          inputs[i][j] = T::Gather(arrays.x, pixel, terms[i]);
        for (int i = 0; i < T::kBlocks; ++i) {
          const bool exists = first + lane < end && Product::Line() + 8 * i < filters;
          changes[i][j] =
              exists ? arrays.y[pixel.y + (Product::Line() + 8 * i) * patches.y.channel] : 0;
        }
      }
      Real rows[Product::kRows][2];
      for (int j = 0; j < 2 * Product::kRows; ++j)
        rows[j / 2][j % 2] = T::Factor(inputs[j / 2][j % 2]);
#pragma unroll
      for (int i = 0; i < T::kBlocks; ++i)
        sums.Add(rows, i, T::Factor(changes[i][0]), T::Factor(changes[i][1]));
    }
  }
  Real* const out = shares.sums + int64_t{share} * shares.weights +
                    (group * patches.w.group + first_filter * patches.w.image);
  sums.ForEach(0, T::kBlocks, [&](int i, int filter, Real sum) {
    if (terms[i].taps != kNoTerm && filter < filters)
      out[weights[i] + filter * patches.w.image] = sum;
  });
}

}  // namespace

void WeightGradientByPatches(const ConvProblem& p, const Workers& workers) {
  const ConvGeometry& g = p.geometry;
  const Workers::Scope scope(workers);
  const Patches patches(p);
  VisitFilterTile(p, [&]<typename T>(Operands<T> arrays) {
    const int64_t weights = Volume(g.weights()), term_blocks = CeilDiv(patches.terms, kWarp),
                  tasks = g.groups * arrays.tiles.value() * term_blocks;
    const int64_t wanted = std::clamp(kWarpsWanted / tasks, CeilDiv(patches.pixels, kMostShare),
                                      CeilDiv(patches.pixels, kLeastShare));
    const Spans shares(1, patches.pixels, std::min(wanted, AffordableShares(p)), kWarp);
    auto* const sums = workers.Take<typename T::Real>(shares.count * weights);
    const int warps = CheckedThreads(tasks * shares.count);
    workers.Launch(SumPatches<T>, {CeilDiv(warps, kPatchWarps), kPatchThreads}, patches, arrays,
                   {sums, term_blocks, int(shares.size), int(weights), warps});
    AddUpShares(p, sums, shares.count, 1, workers);
  });
}

}  // namespace numr
