// The boundaries among our convolution kernels, and with cuDNN. They come from H100s and H200s.
#include "cuda/conv/patches.cuh"

namespace numr {
namespace {

constexpr const char* kReason = "cuDNN is faster with this many channels per group";
constexpr int64_t kLeastTiledFilters = 8;  // fewer leave most of the tensor cores' tile empty

int64_t Products(const ConvGeometry& g) { return g.in_channels * g.out_channels; }

bool HasChannelsLast(const ConvProblem& p) {
  return ChannelsAreAdjacent(p) || ChannelsAreAdjacent(p.Transposed());
}

// Tensor cores take over soonest where channels are adjacent, which is their own layout.
bool SuitsStrips(const ConvProblem& p) {
  return Products(p.geometry) <= (HasChannelsLast(p) ? 15 : 64);
}

// Whether cuDNN's tensor cores take the channels without padding.
bool FillsTiles(const ConvProblem& p) {
  const ConvGeometry& g = p.geometry;
  return g.in_channels % 8 == 0 && g.out_channels % 8 == 0 &&
         (p.x.dtype.bytes < 8 || g.taps() == 1);
}

bool BankBeatsCudnn(const ConvProblem& p, int64_t images) {
  // A thread takes its terms in turn, each for as long as cuDNN spends on so many elements.
  constexpr int64_t kElementsPerTerm = 40'000, kTermsPerLaunch = 128;
  const ConvGeometry& g = p.geometry;
  const int64_t elements = ImageBytes(p, images) / p.x.dtype.bytes;
  return g.in_channels * g.taps() <= kTermsPerLaunch + elements / kElementsPerTerm &&
         Products(g) <= (FillsTiles(p) ? 128 : 400);
}

// The estimates below are in microseconds.
constexpr double kLaunches = 15;  // of either, which has two or three

double CudnnTime(const ConvProblem& p, int64_t images) {
  constexpr double kPassesThroughMemory = 4, kBytesPerMicrosecond = 2.8e6;
  const ConvGeometry& g = p.geometry;
  const int bytes = p.x.dtype.bytes;
  const double products_per_microsecond = bytes == 8 ? 8e6 : 400e6 / bytes;
  const double products = double(images) * g.groups * g.rows.output * g.columns.output * g.taps() *
                          RoundUp(g.in_channels, 16) * RoundUp(g.out_channels, 64) /
                          (g.rows.input_dilation * g.columns.input_dilation);
  return kLaunches + kPassesThroughMemory * ImageBytes(p, images) / kBytesPerMicrosecond +
         products / products_per_microsecond;
}

// Patches are bound by the L1 cache, which serves one line a cycle, or else by one warp's steps.
double PatchesTime(const ConvProblem& p, int64_t images, bool gives_weights) {
  constexpr double kCyclesPerMicrosecond = kMultiprocessors * 1755, kStepLatency = 0.45;
  const ConvGeometry& g = p.geometry;
  const FilterTiling tiling(p);
  const int64_t pixels = images * g.rows.output * g.columns.output,
                terms = g.in_channels * g.taps();
  const int64_t steps = CeilDiv(gives_weights ? pixels : terms, 8),
                warps = g.groups * tiling.tiles * CeilDiv(gives_weights ? terms : pixels, kWarp);
  const int64_t scattering =
      p.x.strides[kChannel] == 1 ? 2 * std::min<int64_t>(g.in_channels, 24) : 0;
  const int64_t cycles =
      gives_weights ? 45 + 45 * tiling.pairs : 35 + 14 * tiling.pairs + scattering;
  const double busy = double(warps) * steps * cycles * (p.x.dtype.bytes == 8 ? 1.5 : 1);
  return std::max(busy / kCyclesPerMicrosecond, gives_weights ? 0 : steps * kStepLatency);
}

// Each of `sets` sets of weights has that many images, and launches of its own.
bool SuitsPatches(const ConvProblem& p, int64_t sets, int64_t images, bool gives_weights) {
  const ConvGeometry& g = p.geometry;
  const int bytes = p.x.dtype.bytes;
  if (bytes == 1 || (bytes == 4 && !p.may_round_more) || p.y.dtype != p.x.dtype ||
      p.w.dtype != p.x.dtype || g.rows.taps + g.columns.taps > kMostPatchTaps ||
      ImageBytes(p, images) / bytes >> 30) {
    return false;
  }
  // Among such layers, XLA changes the layout once for all.
  if (FillsTiles(p) && (g.groups == 1 || HasChannelsLast(p))) return false;
  // XLA makes a plain matrix product of this, which needs no padding.
  if (g.taps() == 1 && g.groups == 1 && HasChannelsLast(p) && bytes < 8) return false;
  // The workspace holds the weights in whole tiles, or at least one share of their gradient.
  const FilterTiling tiling(p);
  const int64_t packed_bytes = g.groups * tiling.tiles * tiling.pairs * 16 *
                               RoundUp(g.in_channels * g.taps(), 8) * std::max(bytes, 4);
  return packed_bytes <= ImageBytes(p, images) &&
         sets * std::max(PatchesTime(p, images, gives_weights), kLaunches) <
             CudnnTime(p, sets * images);
}

}  // namespace

ConvAlgorithm ChooseForward(const ConvProblem& p, const Broadcast& batch) {
  const bool banked = SuitsFilterBank(p, batch);
  if (SuitsStrips(p)) return banked ? ConvAlgorithm::kFilterBank : ConvAlgorithm::kStrips;
  const bool by_bank = banked && BankBeatsCudnn(p, batch.size());
  const bool by_patches = SuitsPatches(p, batch.size() / batch.Run(0), batch.Run(0), false);
  if (by_patches && (!by_bank || p.geometry.out_channels >= kLeastTiledFilters))
    return ConvAlgorithm::kPatches;
  if (!by_bank) throw Declined{kReason};
  return ConvAlgorithm::kFilterBank;
}

ConvAlgorithm ChooseWeightGradient(const ConvProblem& p, const Broadcast& batch) {
  if (SuitsStrips(p)) return ConvAlgorithm::kStrips;
  if (!SuitsPatches(p, batch.size(), p.geometry.images, true)) throw Declined{kReason};
  return ConvAlgorithm::kPatches;
}

}  // namespace numr
