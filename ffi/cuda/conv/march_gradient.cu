// The weights' gradient by marching (march.cuh). A thread keeps the last few rows of the output's
// gradient, and multiplies each row of the input by all of them. It does so for a share of the legs
// of all bands, and the shares are then added up in a fixed order.
#include "cuda/conv/march.cuh"
#include "cuda/conv/shares.cuh"

namespace numr {
namespace {

constexpr int64_t kMostRows = 512;  // per thread, to bound the rounding error

template <typename T>
struct March {
  const T::Stored *x, *dy;
  T::Real* shares;  // [share][weight]
  int teams, team_bits;
  Divisor<int32_t> bands, legs;  // in an image
  int leg;                       // output rows
  int walks, share_size;         // a walk is one leg of one band
};

template <typename T, int kTaps>
__global__ void __launch_bounds__(kMarchThreads, LeastMarching(kTaps * kTaps * T::kGroups))
    SumMarches(const __grid_constant__ Sweep s, const __grid_constant__ March<T> march,
               typename T::Format format) {
  using Real = T::Real;
  constexpr int kLoaded = kBand + kTaps - 1, kGroups = T::kGroups;
  if (GridThread() >> march.team_bits >= march.teams) return;
  const int team = 1 << march.team_bits, turn = threadIdx.x & (team - 1);
  const auto [of_slice, member] = s.slice.Divide(GridThread() >> march.team_bits);
  const auto [share, slice] = s.slices.Divide(of_slice);
  const int tile = slice * s.slice.value() + member, group = tile * kGroups;
  if (tile >= s.tiles) return;

  Real sums[kTaps][kTaps][kGroups] = {};
  const int begin = share * march.share_size, end = min(begin + march.share_size, march.walks);
#pragma unroll 1
  for (int walk = begin + turn; walk < end; walk += team) {
    const auto [of_band, band] = march.bands.Divide(walk);
    const auto [image, leg] = march.legs.Divide(of_band);
    const int column = band * kBand, columns = min(s.along.output - column, kBand);
    const int row = leg * march.leg, rows = min(march.leg, s.across.output - row);
    int left, top;
    s.along.Locate(column, 0, left), s.across.Locate(row, 0, top);
    RowReader<T, kLoaded> x(march.x + image * s.x.image + group * s.x.group +
                                int64_t{top} * s.x.across + int64_t{left} * s.x.along,
                            s.x, s.InputMask(left));
    RowReader<T, kBand> dy(
        march.dy + image * s.y.image + (group * s.y.group + row * s.y.across + column * s.y.along),
        s.y, (1u << columns) - 1);
    const auto load = [&](int step) {
      x.LoadNext(uint32_t(top + step) < uint32_t(s.across.input) && step < rows + kTaps - 1);
      dy.LoadNext(step < rows);
    };
    load(0);
    Real changes[kTaps][kBand][kGroups] = {};  // the latest row first
#pragma unroll 1
    for (int step = 0; step < rows + kTaps - 1; ++step) {
      Real inputs[kLoaded][kGroups];
      x.Decode(format, inputs), dy.Decode(format, changes[0]);
      load(step + 1);
#pragma unroll
      for (int i = kTaps - 1; i >= 0; --i) {
        // A zero in place of a missing output would still let a NaN among the inputs through.
        if (uint32_t(step - i) < uint32_t(rows)) {
#pragma unroll
          for (int k = 0; k < kBand * kGroups; ++k) {
            const int r = k / kGroups, g = k % kGroups;
#pragma unroll
            for (int j = 0; j < kTaps; ++j) {
              if (r == 0 || r < columns) sums[i][j][g] += changes[i][r][g] * inputs[r + j][g];
            }
          }
        }
#pragma unroll
        for (int k = 0; k < kBand * kGroups && i > 0; ++k)
          changes[i][k / kGroups][k % kGroups] = changes[i - 1][k / kGroups][k % kGroups];
      }
    }
  }
  Real* const out = march.shares + share * s.w.image + group * s.w.group;
#pragma unroll
  for (int k = 0; k < kTaps * kTaps * kGroups; ++k) {
    const int i = k / kGroups / kTaps, j = k / kGroups % kTaps, g = k % kGroups;
    const Real sum = team > 1 ? TeamSum(sums[i][j][g]) : sums[i][j][g];
    if (turn == 0) out[i * s.w.across + j * s.w.along + g] = sum;
  }
}

template <typename T, int kTaps>
void MarchAs(const ConvProblem& p, typename T::Format format, const Workers& workers) {
  const ConvGeometry& g = p.geometry;
  const Sweep s(p, T::kShape, Sweep::kConsecutive);
  const int team = ShareTeam(p);
  // The tile depends on addresses and the workspace must not, so shares assume the likely one.
  const int64_t tiles = CeilDiv(g.groups, kTaps == 3 && ChannelsAreAdjacent(p) ? 2 : 1);
  const int64_t bands = CeilDiv(g.columns.output, kBand);
  const int64_t leg = std::min(Legs(g.rows.output, kTaps, g.images * g.groups * bands).size,
                               kMostRows),
                legs = CeilDiv(g.rows.output, leg), walks = g.images * legs * bands;
  const int64_t resident = kMultiprocessors * kMarchThreads * LeastMarching(kTaps * kTaps);
  const int64_t wanted =
      std::max(resident / (tiles * team), CeilDiv(walks * leg, kMostRows * team));
  const Spans shares(1, walks, std::min(wanted, AffordableShares(p)), team);
  auto* const sums = workers.Take<typename T::Real>(shares.count * Volume(g.weights()));
  const int teams = CheckedThreads(shares.count * s.slices.value() * s.slice.value());
  using Stored = T::Stored;
  workers.Launch(SumMarches<T, kTaps>,
                 {CeilDiv(int64_t{teams} * team, kMarchThreads), kMarchThreads}, s,
                 {p.x.as<Stored>(), p.y.as<Stored>(), sums, teams, CeilLog2(team), bands, legs,
                  int(leg), CheckedThreads(walks), int(shares.size)},
                 format);
  AddUpShares(p, sums, shares.count, 1, workers);
}

}  // namespace

bool WeightGradientByMarching(const ConvProblem& p, const Workers& workers) {
  return VisitMarch(
      p, [&]<typename T, int kTaps>(auto format) { MarchAs<T, kTaps>(p, format, workers); });
}

}  // namespace numr
