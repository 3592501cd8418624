// Channels-first layers with several filters per group. A block takes one tile of filters, and
// keeps its weights in shared memory with the filters adjacent, where one load gives a thread four.
// So nearly all of a strip's instructions (sweep.cuh) are multiply-adds.
#include "cuda/conv/passes.cuh"

namespace numr {
namespace {

constexpr int kThreads = 128, kLeastResident = 4;
constexpr int64_t kMostSharedBytes = 48 << 10;  // leaves room for that many blocks
constexpr int kBytesPerTerm = 32;               // of the widest tile's weights

struct Bank {
  Divisor<int32_t> along_taps, across_taps;
  int lines;  // of the window: its input channels times its taps across
  // A set is all the images or, if each has weights of its own, one.
  int images, strips;
  Divisor<int32_t> shares;  // of a set, a block's worth each
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kLeastResident)
    ApplyBank(const __grid_constant__ Sweep s, const __grid_constant__ ForwardArrays<T> arrays,
              typename T::Format format, Bank bank) {
  using Real = T::Real;
  using Weights = Pack<Real, T::kFilters>;
  Weights* const staged = DynamicShared<Weights>();  // [channel][tap across][tap along]
  const auto [of_tile, tile] = s.slices.Divide(blockIdx.x);
  const auto [set, share] = bank.shares.Divide(of_tile);
  const auto* const w = arrays.w + arrays.batch(set * bank.images).of[1] * s.w.image;
  const auto [group, filter] = s.ChannelsOf<T>(tile);
  for (int i = threadIdx.x; i < bank.lines * s.along.taps * T::kFilters; i += kThreads) {
    const auto [line, along] = bank.along_taps.Divide(i / T::kFilters);
    const auto [channel, across] = bank.across_taps.Divide(line);
    staged[i / T::kFilters].at[i % T::kFilters] = format.Decode(
        w[group * s.w.group + min(filter + i % T::kFilters, s.filters - 1) * s.w.filter +
          channel * s.w.channel + across * s.w.across + along * s.w.along]);
  }
  __syncthreads();
  const int strip = share * kThreads + threadIdx.x;
  if (strip >= bank.strips) return;
  const Sweep::Place place = s.PlaceOf<T>(strip);
  const int image = set * bank.images + place.rest;
  const auto items = arrays.batch(image);
  StripSums<T> sums(s, arrays, items.of[2], {group, filter});

  for (int number = 0; number < s.combs; ++number) {
    const Sweep::Comb comb = s.CombAt<T>(number);
    int first;
    if (!s.along.Locate(place.along, comb.first_tap, first)) continue;
    const uint32_t mask = s.InputMask(first, comb);
    const auto* x =
        arrays.x + items.of[0] * s.x.image + group * s.x.group + int64_t{first} * s.x.along;
    VisitTaps<T>(comb.taps, [&]<int kTaps>() {
      typename T::Held next[kStrip + kTaps - 1] = {};  // loaded one line ahead
      int tap = 0;
      const auto load = [&] {
        int line;
        const bool exists =
            s.across.Locate(place.across, tap, line) && uint32_t(line) < uint32_t(s.across.input);
        if (exists)
          LoadStrip<T>(next, x + line * s.x.across, s.input_step.value() * s.x.along, mask);
        if (++tap == s.across.taps) tap = 0, x += s.x.channel;
        return exists;
      };
      bool loaded = load();
      const Weights* weights = staged + comb.first_tap;
#pragma unroll 1
      for (int left = bank.lines; left-- > 0; weights += s.along.taps) {
        Real values[kStrip + kTaps - 1];
#pragma unroll
        for (int i = 0; i < kStrip + kTaps - 1; ++i) values[i] = T::Value(format, next[i], 0);
        const bool exists = loaded;
        if (left > 0) loaded = load();
        if (!exists) continue;
#pragma unroll
        for (int m = 0; m < kTaps; ++m) {
          const Weights own = weights[m * s.tap_step.value()];
#pragma unroll
          for (int i = 0; i < T::kFilters * kStrip; ++i)
            sums.at[i / kStrip][i % kStrip] += own.at[i / kStrip] * values[m + i % kStrip];
        }
      }
    });
  }
  sums.Store(image, place, format);
}

int64_t StagedBytes(const ConvProblem& p) {
  return p.geometry.in_channels * p.geometry.taps() * kBytesPerTerm;
}

template <typename T>
void ApplyAs(const ConvProblem& p, const Broadcast& batch, typename T::Format format,
             const Workers& workers) {
  const Sweep s(p, T::kShape);
  const int images = CheckedThreads(batch.Extent(1) > 1 ? 1 : batch.size()),
            strips = CheckedThreads(int64_t{images} * s.strips.value() * s.lines.value());
  const int64_t shares = CeilDiv(strips, kThreads);
  workers.Launch(
      ApplyBank<T>,
      {CheckedThreads(batch.size() / images * shares * s.tiles), kThreads, StagedBytes(p)}, s,
      {p, s, batch}, format,
      {s.along.taps, s.across.taps, s.in_channels * s.across.taps, images, strips, shares});
}

}  // namespace

bool SuitsFilterBank(const ConvProblem& p, const Broadcast& batch) {
  const bool fills_blocks = batch.Extent(1) == 1 ||
                            p.geometry.rows.output * p.geometry.columns.output >= kThreads * kStrip;
  return p.geometry.out_channels > 2 && p.x.dtype.bytes > 1 && p.x.strides[kColumn] == 1 &&
         !ChannelsAreAdjacent(p) && fills_blocks && StagedBytes(p) <= kMostSharedBytes &&
         !(CanPackRows(p) &&
           p.geometry.columns.taps > kStrip);  // packed strips load far less there
}

void ForwardByFilterBank(const ConvProblem& p, const Broadcast& batch, const Workers& workers) {
  const int64_t filters = p.geometry.out_channels;
  VisitFormat(p.x.dtype, [&]<typename Format>(Format format) {
    if constexpr (sizeof(typename Format::Stored) > 1) {
      using Wide = Tile<Format, 1, kBytesPerTerm / sizeof(typename Format::Real)>;
      // A wide tile takes a sixth less time for each filter, if it is full.
      const bool wide = 5 * RoundUp(filters, 8) < 6 * RoundUp(filters, 4);
      (wide ? ApplyAs<Wide> : ApplyAs<Tile<Format, 1, 4>>)(p, batch, format, workers);
    }
  });
}

}  // namespace numr
