#include <cstdlib>
#include <numeric>

#include "cuda/conv/sweep.cuh"
#include "handlers/call.h"

namespace numr {
namespace {

// Positions, and offsets in bytes within an image, stay below this.
constexpr int64_t kLimit = int64_t{1} << 31;

// The least distance in the spread input after which outputs, taps and inputs all line up again.
int64_t Period(const SpatialAxis& a) {
  const int64_t steps = std::lcm(a.stride, a.taps > 1 ? a.dilation : 1);
  return steps < kLimit ? std::lcm(steps, a.input_dilation) : steps;
}

// The axis that strips run along.
ConvAxis ChooseAxis(const ConvProblem& p) {
  const SpatialAxis &rows = p.geometry.rows, &columns = p.geometry.columns;
  const bool tall = rows.output >= std::min<int64_t>(kStrip / 2, columns.output);
  if (!ChannelsAreAdjacent(p)) return tall ? kRow : kColumn;
  const bool wide = columns.output >= kStrip / 2;
  return std::pair(rows.taps, tall) > std::pair(columns.taps, wide) ? kRow : kColumn;
}

// How many strips take turns along a single row. More let a warp move whole lines at once, while
// fewer make longer combs, which load each input less often.
int64_t Interleaving(const ConvProblem& p, const SpatialAxis& a) {
  const ConvGeometry& g = p.geometry;
  if (a.stride > 1 || a.input_dilation > 1 || a.taps == 1) return kWarp;
  return g.in_channels * g.out_channels == 1 && a.taps <= kWarp ? (p.x.dtype.bytes == 8 ? 4 : 2)
                                                                : 8;
}

}  // namespace

SweptAxis Swept(const SpatialAxis& a) {
  const int64_t origin_inputs =
      CeilDiv(std::max<int64_t>(a.padding, 0), a.input_dilation) + kRowPack;
  return {int32_t(a.input),       int32_t(a.output),
          int32_t(a.taps),        int32_t(a.stride),
          int32_t(a.dilation),    int32_t(origin_inputs * a.input_dilation - a.padding),
          int32_t(origin_inputs), a.input_dilation};
}

bool ChannelsAreAdjacent(const ConvProblem& p) {
  return p.geometry.groups * p.geometry.out_channels > 1 && p.y.strides[kChannel] == 1;
}

bool CanPairGroups(const ConvProblem& p) {
  const ConvGeometry& g = p.geometry;
  const auto pairs = [](const View& view) {
    return view.strides[kGroup] == 1 && IsPackAligned(view.data);
  };
  return g.in_channels * g.out_channels == 1 && g.groups % 2 == 0 && pairs(p.x) && pairs(p.w) &&
         pairs(p.y);
}

bool CanPackRows(const ConvProblem& p) {
  const SpatialAxis& columns = p.geometry.columns;
  const auto packs = [](const View& view, int64_t length) {
    return view.strides[kColumn] == 1 && length % kRowPack == 0 && IsPackAligned(view.data);
  };
  // Strips down the rows are faster, where there are enough of those.
  return ChooseAxis(p) == kColumn && IsPlain(columns) && packs(p.x, columns.input) &&
         packs(p.y, columns.output);
}

int CheckedThreads(int64_t threads) {
  if (threads >= kLimit / 2) throw Declined{"it has too many outputs"};
  return threads;
}

void CheckLimits(const ConvProblem& p) {
  const ConvGeometry& g = p.geometry;
  // Stock JAX gives wrong results there, so declining is no way out.
  Require(std::max({g.rows.input, g.rows.output, g.columns.input, g.columns.output}) < kLimit,
          "a convolution on a GPU needs axes of under 2**31 elements");
  if (Volume(g.input()) * Volume(g.weights()) == 0) throw Declined{"it has no terms"};
  for (const SpatialAxis& a : {g.rows, g.columns}) {
    // Strips and combs may overhang the ends.
    const double reach = double(a.output) * a.stride + a.reach() + 2 * std::abs(a.padding) +
                         double(a.input) * a.input_dilation + 32.0 * kWarp * Period(a);
    if (reach >= kLimit) throw Declined{"its positions do not fit in 32 bits"};
  }
  for (const View& view : {p.x, p.y}) {
    if (view.strides[kImage] >= kLimit) throw Declined{"an image has over 2**31 elements"};
  }
  if (Volume(g.weights()) >= kLimit) throw Declined{"it has over 2**31 weights"};
}

Sweep::Sweep(const ConvProblem& p, TileShape tile, Strips placing, int widest_slice) {
  const ConvGeometry& g = p.geometry;
  const bool adjacent = ChannelsAreAdjacent(p),
             consecutive = tile.packed || placing == kConsecutive;
  const ConvAxis along_axis = consecutive ? kColumn : ChooseAxis(p),
                 across_axis = along_axis == kRow ? kColumn : kRow;
  const SpatialAxis &a = g.along(along_axis), &b = g.along(across_axis);
  along = Swept(a), across = Swept(b);

  int64_t period = Period(a);
  if (!adjacent && !consecutive && b.output < kStrip / 2) {
    period *= CeilDiv(std::clamp<int64_t>(CeilDiv(a.output, kStrip), 1, Interleaving(p, a)),
                      period / a.stride);
  }
  const int64_t outputs = period / a.stride, taps = a.taps > 1 ? period / a.dilation : 1;
  output_step = outputs, tap_step = taps, input_step = period / a.input_dilation;
  lines = b.output;
  strips =
      a.output / (kStrip * outputs) * outputs + std::min(a.output % (kStrip * outputs), outputs);
  absent_taps = tile.packed ? -a.padding & (kRowPack - 1) : 0;
  const int64_t places = absent_taps + a.taps, span = tile.most_taps * taps;
  combs = places / span * taps + std::min(places % span, taps);

  in_channels = g.in_channels, filters = g.out_channels;
  tiles_per_group = CeilDiv(filters, tile.filters);
  tiles = g.groups / tile.groups * tiles_per_group.value();
  slices = adjacent ? CeilDiv(tiles, widest_slice) : tiles;
  slice = CeilDiv(tiles, slices.value());

  const auto strides_of = [&](const View& view) {
    const Extents& s = view.strides;
    return Strides{s[kImage],
                   int32_t(s[kFilter]),
                   int32_t(s[kGroup]),
                   int32_t(s[kChannel]),
                   int32_t(s[along_axis]),
                   int32_t(s[across_axis])};
  };
  x = strides_of(p.x), y = strides_of(p.y), w = strides_of(p.w);
  w.image = Volume(g.weights());
  first_weight = a.reversed * (a.taps - 1) * w.along + b.reversed * (b.taps - 1) * w.across;
  if (a.reversed) w.along = -w.along;
  if (b.reversed) w.across = -w.across;

  const int64_t widest = std::max(
      {input_step.value() * int64_t{x.along}, outputs * y.along, taps * std::abs(w.along)});
  if (widest * sizeof(double) >= kLimit) throw Declined{"its steps do not fit in 32 bits"};
}

}  // namespace numr
