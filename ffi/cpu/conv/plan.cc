#include "cpu/conv/plan.h"

#include <algorithm>
#include <cmath>

#include "cpu/conv/pairs.h"
#include "cpu/conv/slide.h"
#include "cpu/conv/window.h"
#include "cpu/conv/winograd_tiles.h"
#include "cpu/simd_intrinsics.h"

namespace numr {
namespace {

// From three filters on, a product shares each load among enough of them.
bool SlidesByPixels(const ConvGeometry& g) { return g.in_channels == 1 && g.out_channels < 3; }

}  // namespace

bool IsPlanar(const View& view, const Extents& extents) {
  const int axis = extents[kChannel] > 1 ? kChannel : kGroup;
  return extents[axis] == 1 || view.strides[axis] > view.strides[kColumn];
}

Lanes ChooseLanes(const ConvProblem& problem, int lane_count, bool for_weight_gradient) {
  // In cycles per element, and per multiply-add of vectors.
  constexpr double kCopy = 0.2, kTranspose = 0.55, kScalarCopy = 1.2, kMultiplyAdd = 0.5;
  // Fitted to timings. Set-up is in terms for each tile, and in cycles for each row or plane.
  constexpr double kRowSetUp = 8, kTileSetUp = 4, kInterleavedSetUp = 6, kLaneSumSetUp = 8;
  const double plane_set_up = for_weight_gradient ? 400 : 150;
  // So are the slowdowns of tiles that wait for their loads. Pixel vectors are mostly unaligned,
  // which matters where each load serves few multiply-adds.
  constexpr double kGroupSlowdown = 1.15, kInterleavedSlowdown = 1.3;
  const double input_slowdown = for_weight_gradient ? 1.03 : 1.08;
  const ConvGeometry& g = problem.geometry;
  const bool x_planar = IsPlanar(problem.x, g.input()), y_planar = IsPlanar(problem.y, g.output());
  const double inputs = Volume(g.input()), outputs = Volume(g.output());
  const double terms = g.in_channels * g.taps();
  const double channel_slowdown = 1 + 0.3 / std::pow(CeilDiv(g.out_channels, lane_count), 2);
  const double pixel_slowdown = for_weight_gradient && !SlidesByPixels(g) ? 1.7
                                : g.out_channels < 4                      ? 1.2
                                                                          : 1.1;
  const auto arithmetic = [&](int64_t across_lanes, double slowdown) {
    return outputs / across_lanes * CeilDiv(across_lanes, lane_count) *
           (terms * slowdown + kTileSetUp) * kMultiplyAdd;
  };
  const auto moving = [&](bool planar, bool x_scattered, bool y_scattered) {
    return inputs * (x_scattered          ? kScalarCopy
                     : x_planar == planar ? kCopy
                                          : kTranspose) +
           outputs * (y_scattered          ? kScalarCopy
                      : y_planar == planar ? 0
                                           : kTranspose);
  };
  const bool spaced_columns = y_planar && problem.y.strides[kColumn] > 1;

  // Filters that do not fill a vector are copied out in short rows.
  const auto staging = [&](int64_t width) {
    const bool in_rows = !for_weight_gradient && !y_planar && g.groups > 1;
    return g.out_channels < width ? outputs * (kCopy + in_rows * kRowSetUp / g.out_channels) : 0;
  };
  const bool paired = !for_weight_gradient && SuitsPairs(problem);  // its inputs are half as large

  const double by_channels =
      arithmetic(g.out_channels, channel_slowdown / (paired ? 2 : 1)) + staging(lane_count) -
      paired * inputs * (x_planar ? kTranspose : kCopy) / 2 +
      moving(false, false, spaced_columns || g.out_channels < 4) + Volume(g.weights()) * kTranspose;
  const double by_groups =
      arithmetic(g.groups, kGroupSlowdown) + (g.out_channels - 1) * inputs * kCopy +
      moving(false, false, spaced_columns || (!y_planar && g.out_channels > 1));
  const double by_pixels = arithmetic(g.columns.output, pixel_slowdown) +
                           moving(true, g.columns.stride > (x_planar ? 2 : 1), spaced_columns) +
                           g.images * g.groups * plane_set_up +
                           (ReadsWeightsInPlace(problem) ? 0 : Volume(g.weights()) * kTranspose);
  // The forward pass has a piece of input channels for each of a few filters, and adds up its
  // lanes.
  const int piece = lane_count / kPieces;
  const double vectors =
      for_weight_gradient
          ? g.out_channels * CeilDiv(g.in_channels, lane_count) * g.taps() * input_slowdown
          : CeilDiv(g.out_channels, kPieces) *
                (g.taps() * CeilDiv(g.in_channels, piece) * input_slowdown + kLaneSumSetUp);
  const double by_inputs = outputs / g.out_channels * vectors * kMultiplyAdd + staging(kPieces) +
                           moving(false, false, spaced_columns) + Volume(g.weights()) * kScalarCopy;
  const double by_interleaved =
      outputs / lane_count * (terms * kInterleavedSlowdown + kInterleavedSetUp) * kMultiplyAdd +
      inputs * kCopy;
  const auto is_dense = [&](const View& view) {
    return view.strides[kGroup] == 1 && view.strides[kColumn] == g.groups;
  };
  const bool interleaves = !for_weight_gradient && g.in_channels * g.out_channels == 1 &&
                           g.columns.stride == 1 && g.rows.output >= kRun &&
                           g.columns.output * g.groups >= 2 * lane_count && is_dense(problem.x) &&
                           is_dense(problem.y);

  std::pair best(by_pixels, Lanes::kPixels);
  const auto consider = [&](bool possible, double cost, Lanes lanes) {
    if (possible && cost < best.first) best = {cost, lanes};
  };
  consider(true, by_channels, Lanes::kChannels);
  consider(g.in_channels >= piece, by_inputs, Lanes::kInputs);
  consider(g.in_channels == 1, by_groups, Lanes::kGroups);
  consider(interleaves, by_interleaved, Lanes::kInterleaved);
  return best.second;
}

bool Slides(const ConvGeometry& geometry, Lanes lanes) {
  return lanes == Lanes::kGroups || lanes == Lanes::kInterleaved ||
         (lanes == Lanes::kPixels && SlidesByPixels(geometry));
}

bool SuitsStrips(const ConvProblem& problem, int lane_count, bool for_weight_gradient) {
  const ConvGeometry& g = problem.geometry;
  const SpatialAxis &rows = g.rows, &columns = g.columns;
  const bool flat = rows.taps == 1, dilated = rows.dilation > 1 || columns.dilation > 1;
  const bool steps_fit = rows.stride == columns.stride &&
                         rows.input_dilation == columns.input_dilation &&
                         rows.stride * rows.input_dilation <= (flat || dilated ? 1 : 2);
  const bool rows_fit = !flat || (rows.padding <= 0 && rows.output - rows.padding <= rows.input);
  // A copy would hold all that lies between a dilated window's taps.
  const bool widened =
      problem.x.dtype.bytes < 4 && (for_weight_gradient || !SuitsBFloat16Strips(problem));
  const bool copied = widened || problem.x.strides[kColumn] != 1;
  // Narrow planes leave so many lanes idle that transposing them pays, but only just for 3x3.
  const int64_t width = columns.output / columns.input_dilation;
  const bool fills_lanes = width * (rows.taps == 3 ? 4 : 2) > lane_count || g.groups < lane_count;
  return SlidesByPixels(g) && IsPlanar(problem.x, g.input()) && IsPlanar(problem.y, g.output()) &&
         IsStripWindow(rows.taps, columns.taps, for_weight_gradient) && steps_fit && rows_fit &&
         fills_lanes && !(copied && dilated);
}

bool SuitsBFloat16Strips(const ConvProblem& problem) {
  // A narrower plane would leave half of the lanes idle.
  return kHasBFloat16Strips && IsAllBFloat16(problem) &&
         problem.geometry.columns.input > kLanes<float>;
}

bool SuitsBFloat16Slides(const ConvProblem& problem) {
  // With sixteen registers the doubled sums spill, which costs more than converting does once each
  // input meets more taps than this.
  constexpr int64_t kMostTapsIfSpilling = 16;
  const ConvGeometry& g = problem.geometry;
  return IsAllBFloat16(problem) &&
         (kVectorBytes == 64 || g.taps() / g.rows.stride / g.columns.stride <= kMostTapsIfSpilling);
}

bool ReadsWeightsInPlace(const ConvProblem& problem) {
  // If filters are innermost, each term is in another cache line, and these must all stay in L1.
  constexpr int64_t kMostScatteredTerms = 128;
  const ConvGeometry& g = problem.geometry;
  const bool filters_outer = problem.w.strides[kFilter] > problem.w.strides[kChannel];
  return problem.w.dtype.bytes >= 4 &&
         (filters_outer || g.in_channels == 1 || g.in_channels * g.taps() <= kMostScatteredTerms);
}

bool SuitsDotProducts(const ConvProblem& problem, int lane_count) {
  // More pixels repay packing the weights. Fewer terms do not repay adding up the lanes, nor fewer
  // filters listing the windows.
  constexpr int64_t kMostPixels = 16, kLeastVectors = 8, kLeastFilters = 16;
  const ConvGeometry& g = problem.geometry;
  const Extents size = g.weights();
  bool contiguous = problem.w.dtype.bytes >= 4;
  int64_t terms = 1;
  for (int axis : {kColumn, kRow, kChannel}) {
    contiguous &= size[axis] == 1 || problem.w.strides[axis] == terms;
    terms *= size[axis];
  }
  return contiguous && g.groups == 1 && Pixels(g.output()) <= kMostPixels &&
         terms >= kLeastVectors * lane_count && g.out_channels >= kLeastFilters;
}

bool SuitsWinograd(const ConvProblem& problem, int lane_count, bool for_weight_gradient) {
  // With fewer channels the transforms cost more than they save, and stencils would not be exact.
  constexpr int64_t kLeastChannels = 16;
  constexpr int64_t kMostTilesPerPatch = 64;  // which then still fits the cache
  const ConvGeometry& g = problem.geometry;
  if (!problem.may_round_more || !HasWinogradWindow(g) || TilesPerPatch(g) > kMostTilesPerPatch ||
      std::min(g.in_channels, g.out_channels) < std::max<int64_t>(kLeastChannels, lane_count)) {
    return false;
  }
  // It takes one group at a time, and so reads and writes narrow ones in short, scattered runs.
  constexpr int64_t kLeastChannelsOfGroups = 24;
  if (!for_weight_gradient && g.groups > 1 && g.in_channels < kLeastChannelsOfGroups) return false;
  // In 1-D we promise that no bit of an output depends on an input outside its window.
  if (g.rows.taps == 1 && !for_weight_gradient) return false;
  // Multiply-adds per pair of channels. The constants are the transforms' costs in the same unit,
  // for each point.
  const double per_tile = 1 + 8.3 / g.in_channels + 8.3 / g.out_channels;
  const double transformed =
      PointsOf(g) * (TilesIn(g, InPatches(g).output()) * per_tile + (for_weight_gradient ? 17 : 6));
  // Pairs halve the direct algorithm's arithmetic, and its inputs need no widening.
  const double handicap = !for_weight_gradient && SuitsPairs(problem) ? 2.5 : 1;
  return transformed * handicap < g.taps() * Pixels(g.output());
}

Extents Boxes::largest() const {
  Extents size = (*this)[0].size;
  const Extents last = (*this)[count() - 1].size;
  for (int axis = 0; axis < kConvAxes; ++axis) size[axis] = std::max(size[axis], last[axis]);
  return size;
}

Box Boxes::operator[](int64_t index) const {
  Box box{{}, whole_};
  for (int axis = kConvAxes; axis-- > 0;) {
    if (counts_[axis] == 1) continue;
    const Chunks chunks{Units(axis), counts_[axis]};
    const int64_t i = index % counts_[axis];
    index /= counts_[axis];
    box.begin[axis] = chunks.Begin(i) * units_[axis];
    box.size[axis] =
        i + 1 == chunks.count ? whole_[axis] - box.begin[axis] : chunks.Size(i) * units_[axis];
  }
  return box;
}

Boxes Boxes::Along(std::initializer_list<int> axes, const Extents& whole) const {
  Boxes other(whole);
  for (int axis : axes) other.counts_[axis] = counts_[axis], other.units_[axis] = units_[axis];
  return other;
}

bool Boxes::Split(int axis, int64_t least) {
  const int64_t most = std::min(Units(axis), whole_[axis] / least);
  if (counts_[axis] >= most) return false;
  counts_[axis] = std::min(2 * counts_[axis], most);
  return true;
}

bool Boxes::SplitPixels(const ConvGeometry& geometry, int64_t least_pixels, int64_t least_columns) {
  const Extents size = largest();
  if (Pixels(size) < 2 * least_pixels) return false;
  if (Split(kImage)) return true;
  // Long rows are read fastest, so they are cut only once the overlap between bands gets large.
  const auto overlap = [&](int axis) {
    const SpatialAxis& along = geometry.along(axis);
    return std::max<double>(along.reach() + 1 - along.stride, 0) / (size[axis] * along.stride);
  };
  const bool columns_first = overlap(kRow) > std::max(4 * overlap(kColumn), 0.2);
  return (columns_first && Split(kColumn, least_columns)) || Split(kRow) ||
         Split(kColumn, least_columns);
}

template <typename T>
Boxes CutOutput(const ConvProblem& problem, Lanes lanes, Boxes boxes, int64_t box_bytes,
                int64_t least_pixels, Workers workers) {
  // Channels that lie side by side stay together up to a page, which is then read as one stretch.
  constexpr int64_t kAdjacentChannels = 4096 / sizeof(T);
  const ConvGeometry& g = problem.geometry;
  boxes.SetUnit(LaneAxis(lanes), kLanes<T>);
  const bool planar = IsPlanar(problem.x, g.input()) && IsPlanar(problem.y, g.output());
  const int64_t least_groups =
      planar ? 1 : CeilDiv(kAdjacentChannels / 2, std::max(g.in_channels, g.out_channels));
  const int64_t least_columns = LaneAxis(lanes) == kColumn ? 8 * kLanes<T> : 8;
  // Each range of output channels reads the input again, so there are no more than two a worker.
  const int64_t least_channels =
      std::max<int64_t>(lanes == Lanes::kPixels ? 24 : 4 * kLanes<T>,
                        std::min<int64_t>(g.out_channels / (2 * workers.count()), 256));
  for (bool split = true; split;) {
    const Box box{{}, boxes.largest()};
    const int64_t output_bytes = Volume(box.size) * sizeof(T);
    const bool too_few = boxes.count() < workers.Tasks(4 * workers.count());
    const bool too_large =
        Window<T>::Bytes(g, InputsOf(g, box).size) > box_bytes || output_bytes > 2 * box_bytes;
    split =
        (too_few || too_large) &&
        ((Pixels(box.size) >= 2 * least_pixels && boxes.Split(kImage)) ||
         boxes.Split(kGroup, least_groups) || boxes.SplitPixels(g, least_pixels, least_columns) ||
         ((too_few || output_bytes > 8 * box_bytes) &&
          (boxes.Split(kGroup) || boxes.Split(kChannel, least_channels))));
  }
  return boxes;
}

template Boxes CutOutput<BFloat16>(const ConvProblem&, Lanes, Boxes, int64_t, int64_t, Workers);
template Boxes CutOutput<float>(const ConvProblem&, Lanes, Boxes, int64_t, int64_t, Workers);
template Boxes CutOutput<double>(const ConvProblem&, Lanes, Boxes, int64_t, int64_t, Workers);

}  // namespace numr
