// The weights' gradient. A thread keeps the sums for one comb of a tile (sweep.cuh), at one tap
// across and one input channel, while it goes through a share of all the strips. Threads that read
// the same strips are close together, so that they meet in the cache.
#include "cuda/conv/shares.cuh"

namespace numr {
namespace {

constexpr int64_t kLeastStrips = 8;   // per thread, to be worth its sums' trip through memory
constexpr int64_t kMostStrips = 512;  // per thread, to bound the rounding error

template <typename T>
struct Work {
  const T::Stored *x, *dy;
  T::Real* shares;  // [item][share][weight]
  DeviceBroadcast<int32_t> batch;
  int64_t images;
  int team_bits;
  Divisor<int32_t> tasks, combs, channels, share_count;
  int strips, share_size;
};

template <typename T>
__global__ void __launch_bounds__(kBlock, T::kLeastResident)
    SumShares(const __grid_constant__ Sweep s, const __grid_constant__ Work<T> work,
              typename T::Format format, int teams) {
  using Real = T::Real;
  using Held = T::Held;
  if (GridThread() >> work.team_bits >= teams) return;
  const int team = 1 << work.team_bits, turn = threadIdx.x & (team - 1);
  const auto [of_slice, member] = s.slice.Divide(GridThread() >> work.team_bits);
  const auto [of_task, task] = work.tasks.Divide(of_slice);
  const auto [of_share, slice] = s.slices.Divide(of_task);
  const auto [item, share] = work.share_count.Divide(of_share);
  const auto [line_task, comb_number] = work.combs.Divide(task);
  const auto [tap, channel] = work.channels.Divide(line_task);
  const int tile = slice * s.slice.value() + member;
  if (tile >= s.tiles) return;
  const auto [group, filter] = s.ChannelsOf<T>(tile);
  const int filters = min(s.filters - filter, T::kFilters);
  const auto items = work.batch(item);
  const auto* const x =
      work.x + items.of[0] * work.images * s.x.image + (group * s.x.group + channel * s.x.channel);
  const auto* const dy =
      work.dy + items.of[1] * work.images * s.y.image + (group * s.y.group + filter * s.y.channel);
  const Sweep::Comb comb = s.CombAt<T>(comb_number);
  const int begin = share * work.share_size, end = min(begin + work.share_size, work.strips);
  Real* const out = work.shares + of_share * s.w.image +
                    (group * s.w.group + filter * s.w.filter + channel * s.w.channel +
                     tap * s.w.across + comb.first_tap * s.w.along);

  VisitTaps<T>(comb.taps, [&, tap = tap]<int kTaps>() {
    Real sums[T::kWidth][kTaps] = {};
#pragma unroll 1
    for (int strip = begin + turn; strip < end; strip += team) {
      const Sweep::Place place = s.PlaceOf<T>(strip);
      int first, line;
      if (!s.along.Locate(place.along, comb.first_tap, first) ||
          !s.across.Locate(place.across, tap, line) || uint32_t(line) >= uint32_t(s.across.input))
        continue;
      const int outputs =
          min(s.output_step.Divide(s.along.output - 1 - place.along).quotient + 1, kStrip);
      Held inputs[kStrip + kTaps - 1] = {}, changes[T::kFilters][kStrip] = {};
      LoadStrip<T>(inputs,
                   x + place.rest * s.x.image + int64_t{first} * s.x.along + line * s.x.across,
                   s.input_step.value() * s.x.along,
                   s.InputMask(first) & ((1u << (outputs + comb.taps - 1)) - 1));
#pragma unroll
      for (int f = 0; f < T::kFilters; ++f) {
        LoadStrip<T>(changes[f],
                     dy + place.rest * s.y.image +
                         (place.along * s.y.along + place.across * s.y.across +
                          min(f, filters - 1) * s.y.channel),
                     s.output_step.value() * s.y.along, (1u << outputs) - 1);
      }
#pragma unroll
      for (int i = 0; i < T::kWidth * kTaps; ++i) {
        const int v = i % T::kWidth, m = i / T::kWidth, g = v % T::kGroups;
        if (!(comb.present >> m & 1)) continue;
        Real part = 0;
#pragma unroll
        for (int r = 0; r < kStrip; ++r) {
          // A zero in place of a missing output would still let a NaN among the inputs through.
          if (r < outputs)
            part += T::Value(format, changes[v / T::kGroups][r], g) *
                    T::Value(format, inputs[m + r], g);
        }
        sums[v][m] += part;
      }
    }
#pragma unroll
    for (int i = 0; i < T::kWidth * kTaps; ++i) {
      const int v = i / kTaps, m = i % kTaps, f = v / T::kGroups;
      const Real sum = TeamSum(sums[v][m], team);
      if (turn == 0 && f < filters && comb.present >> m & 1)
        out[v % T::kGroups + f * s.w.filter + m * s.tap_step.value() * s.w.along] = sum;
    }
  });
}

template <typename T>
void GradientAs(const ConvProblem& p, const Broadcast& batch, typename T::Format format,
                const Workers& workers) {
  const ConvGeometry& g = p.geometry;
  const Sweep s(p, T::kShape);
  const int64_t strips = g.images * s.strips.value() * s.lines.value(),
                weights = Volume(g.weights());
  const int64_t tasks = int64_t{s.combs} * s.across.taps * s.in_channels;
  const int team = ShareTeam(p);
  const int64_t teams_per_share = batch.size() * tasks * s.slices.value() * s.slice.value();

  const int64_t threads_per_share = batch.size() * CeilDiv(weights, kStrip) * team;
  const int64_t affordable = AffordableShares(p);
  const int64_t wanted =
      std::clamp(CeilDiv(kResidentThreads, threads_per_share), CeilDiv(strips, kMostStrips * team),
                 CeilDiv(strips, kLeastStrips * team));
  const Spans shares(1, strips, std::min(wanted, affordable), team);
  const int teams = CheckedThreads(teams_per_share * shares.count);

  // As much as any tile could need: which one runs depends on addresses, and the plan must not.
  const int64_t most_shares = std::max<int64_t>(
      std::min(affordable,
               std::max(CeilDiv(kResidentThreads, threads_per_share),
                        CeilDiv(g.images * g.rows.output * g.columns.output, kMostStrips * team))),
      1);
  auto* const sums = workers.Take<typename T::Real>(batch.size() * most_shares * weights);
  using Stored = T::Stored;
  workers.Launch(SumShares<T>, {CeilDiv(int64_t{teams} * team, kBlock)}, s,
                 {p.x.as<Stored>(), p.y.as<Stored>(), sums, batch, g.images, CeilLog2(team), tasks,
                  s.combs, s.in_channels, shares.count, CheckedThreads(strips), int(shares.size)},
                 format, teams);
  AddUpShares(p, sums, shares.count, batch.size(), workers);
}

}  // namespace

void ConvWeightGradient(const ConvProblem& p, const Broadcast& batch, const Workers& workers) {
  const ConvGeometry& g = p.geometry;
  if (batch.size() == 0 || Volume(g.weights()) == 0) return;
  if (Volume(g.output()) == 0)
    return workers.Fill(p.w.data, 0, batch.size() * Volume(g.weights()) * p.w.dtype.bytes);
  CheckLimits(p);
  if (ChooseWeightGradient(p, batch) == ConvAlgorithm::kPatches) {
    for (int64_t item = 0; item < batch.size(); ++item)
      WeightGradientByPatches(p.OfItem(batch, item), workers);
    return;
  }
  if (p.y.dtype != p.x.dtype || (p.w.dtype != p.x.dtype && p.w.dtype.bytes != 4))
    throw Declined{"its dtypes are mixed"};
  if (batch.size() == 1 && WeightGradientByMarching(p, workers)) return;
  VisitTile(p, [&]<typename T>(auto format, T) { GradientAs<T>(p, batch, format, workers); });
}

}  // namespace numr
