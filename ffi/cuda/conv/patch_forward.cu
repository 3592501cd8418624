// The forward pass and the input's gradient by patches (patches.cuh). A first launch lays out the
// weights as the tensor cores take them, and lists the terms. In the second, a warp multiplies 32
// pixels' patches by one tile of filters.
#include "cuda/conv/patches.cuh"

namespace numr {
namespace {

template <typename T>
struct Packed {
  Pack<Term, 2>* terms;  // [step][a lane's term], and two steps of kNoTerm
  T::Weights* weights;   // [group][tile][step][pair of blocks][lane]
  Divisor<int32_t> steps;
};

template <typename T>
struct PackWeights {
  static constexpr int kEach = 1, kPairs = T::kBlocks / 2;
  using Product = T::Product;

  NUMR_DEVICE void operator()(int i) const {
    const auto [of_step, step] = packed.steps.Divide(i / kWarp / kPairs);
    const auto [group, tile] = arrays.tiles.Divide(of_step);
    const int first = tile * Product::kColumns + i / kWarp % kPairs * 16 + Product::Line();
    Pack<Term, 2> terms;
    typename T::Weights weights;
    for (int j = 0; j < 4; ++j) {
      uint32_t weight;
      const Term term = terms.at[j % 2] =
          patches.TermAt(step * Product::kDepth + Product::Term() + j % 2 * 4, weight);
      const int filter = first + j / 2 * 8;
      weights.at[j] =
          term.taps == kNoTerm || filter >= patches.filters
              ? 0
              : T::Factor(arrays.w[group * patches.w.group + filter * patches.w.image + weight]);
    }
    packed.weights[i] = weights;
    if (of_step == 0 && first == 0) packed.terms[4 * step + Product::Term()] = terms;
    if (i < 8) packed.terms[4 * packed.steps.value() + i] = {{{0, kNoTerm}, {0, kNoTerm}}};
  }

  Patches patches;
  Operands<T> arrays;
  Packed<T> packed;
};

template <typename T>
__global__ void __launch_bounds__(kPatchThreads, T::kLeastResident)
    MultiplyPatches(const __grid_constant__ Patches patches, Operands<T> arrays, Packed<T> packed,
                    const typename T::Real* bias) {
  using Real = T::Real;
  using Product = T::Product;
  const auto [of_tile, tile] = arrays.tiles.Divide(blockIdx.x);
  const auto [block, group] = arrays.groups.Divide(of_tile);
  const int first_filter = tile * Product::kColumns, filters = patches.filters - first_filter;
  const Pixel own = patches.PixelAt(block * kPatchThreads + threadIdx.x, group, first_filter);
  Pixel pixels[Product::kRows];
  for (int i = 0; i < Product::kRows; ++i) {
    const int lane = Product::Line() + 8 * i;
    pixels[i] = {FromLane(own.x, lane), 0, FromLane(own.absent, lane)};
  }
  Product sums;
  if (bias) {
    bias += group * patches.filters + first_filter;
    sums.ForEach(0, T::kBlocks,
                 [&](int, int filter, Real& sum) { sum = filter < filters ? bias[filter] : 0; });
  }

  // Terms are loaded two steps ahead, and patches one.
  const Pack<Term, 2>* table = packed.terms + Product::Term();
  Pack<Term, 2> terms = *table;
  typename T::Stored next[Product::kRows][2];
  const auto gather = [&] {
#pragma unroll
    for (int j = 0; j < 2 * Product::kRows; ++j)
      next[j / 2][j % 2] = T::Gather(arrays.x, pixels[j / 2], terms.at[j % 2]);
    terms = *(table += 4);
  };
  gather();
  const auto* weights =
      packed.weights + Lane() +
      (group * arrays.tiles.value() + tile) * packed.steps.value() * (T::kBlocks / 2 * kWarp);
#pragma unroll 1
  for (int step = 0; step < packed.steps.value(); ++step, weights += T::kBlocks / 2 * kWarp) {
    typename T::Weights pairs[T::kBlocks / 2];
    for (int pair = 0; pair < T::kBlocks / 2; ++pair) pairs[pair] = weights[pair * kWarp];
    Real rows[Product::kRows][2];
    for (int j = 0; j < 2 * Product::kRows; ++j) rows[j / 2][j % 2] = T::Factor(next[j / 2][j % 2]);
    gather();
#pragma unroll
    for (int j = 0; j < T::kBlocks; ++j)
      sums.Add(rows, j, pairs[j / 2].at[j % 2 * 2], pairs[j / 2].at[j % 2 * 2 + 1]);
  }

  // Sums leave through shared memory, 32 filters at a time, so that lanes store neighbours.
  __shared__ Real staged[kPatchWarps][kWarp][kWarp + 1];
  auto& stage = staged[Warp()];
  const int pixel_count = __popc(Ballot(block * kPatchThreads + threadIdx.x < patches.pixels));
#pragma unroll
  for (int first = 0; first < Product::kColumns; first += kWarp) {
    __syncwarp();
    sums.ForEach(first / 8, min(first / 8 + 4, T::kBlocks), [&](int i, int filter, Real sum) {
      stage[Product::Line() + 8 * i][filter - first] = sum;
    });
    __syncwarp();
    const int count = min(min(filters, Product::kColumns) - first, kWarp);
    if (patches.y.channel == 1) {
#pragma unroll 8
      for (int pixel = 0; pixel < pixel_count; ++pixel) {
        const uint32_t at = FromLane(own.y, pixel) + first + Lane();
        const auto value = typename T::Format().Encode(stage[pixel][Lane()]);
        if (Lane() < count) arrays.y[at] = value;
      }
    } else if (Lane() < pixel_count) {
#pragma unroll 8
      for (int filter = 0; filter < count; ++filter)
        arrays.y[own.y + (first + filter) * patches.y.channel] =
            typename T::Format().Encode(stage[Lane()][filter]);
    }
  }
}

}  // namespace

void ForwardByPatches(const ConvProblem& p, const Workers& workers) {
  const Workers::Scope scope(workers);
  const Patches patches(p);
  VisitFilterTile(p, [&]<typename T>(Operands<T> arrays) {
    const int64_t steps = CeilDiv(patches.terms, T::Product::kDepth),
                  tiles = p.geometry.groups * arrays.tiles.value(),
                  packs = CheckedThreads(tiles * steps * T::kBlocks / 2 * kWarp);
    const Packed<T> packed{workers.Take<Pack<Term, 2>>(4 * (steps + 2)),
                           workers.Take<typename T::Weights>(packs), steps};
    ForEach(workers, packs, PackWeights<T>{patches, arrays, packed});
    workers.Launch(MultiplyPatches<T>,
                   {CeilDiv(patches.pixels, kPatchThreads) * tiles, kPatchThreads}, patches, arrays,
                   packed, reinterpret_cast<const T::Real*>(p.bias));
  });
}

}  // namespace numr
