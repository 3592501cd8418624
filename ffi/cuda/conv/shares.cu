#include "cuda/conv/shares.cuh"

namespace numr {
namespace {

// A block takes `width` adjacent weights, and deals their shares out among its threads.
template <typename Format>
__global__ void __launch_bounds__(kBlock)
    AddShares(const typename Format::Real* shares, int count, Divisor<> weights, int64_t total,
              int width_bits, Format format, typename Format::Stored* out) {
  __shared__ double sums[kBlock];
  const int width = 1 << width_bits;
  const int64_t weight = (int64_t{blockIdx.x} << width_bits) + (threadIdx.x & (width - 1));
  const auto [item, own] = weights.Divide(weight);
  double sum = 0;
#pragma unroll 4
  for (int share = threadIdx.x >> width_bits; share < count && weight < total;
       share += kBlock >> width_bits) {
    sum += shares[(item * count + share) * weights.value() + own];
  }
  for (int step = kBlock / 2; step >= width; step /= 2) {
    if (threadIdx.x >= step && threadIdx.x < 2 * step) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < step) sum += sums[threadIdx.x + step];
  }
  if (threadIdx.x < width && weight < total)
    out[weight] = format.Encode(typename Format::Real(sum));
}

}  // namespace

void AddUpShares(const ConvProblem& p, const void* shares, int64_t count, int64_t items,
                 const Workers& workers) {
  const int64_t weights = Volume(p.geometry.weights()), total = items * weights;
  const int width_bits =
      std::clamp(CeilLog2(total / (4 * kMultiprocessors)),
                 std::max(CeilLog2(kBlock) - CeilLog2(count), 0), CeilLog2(kBlock));
  VisitFormat(p.w.dtype, [&]<typename Format>(Format format) {
    workers.Launch(AddShares<Format>, {CeilDiv(total, 1 << width_bits)},
                   static_cast<const Format::Real*>(shares), count, weights, total, width_bits,
                   format, p.w.as<typename Format::Stored>());
  });
}

}  // namespace numr
