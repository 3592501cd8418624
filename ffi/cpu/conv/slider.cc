#include "cpu/conv/slider.h"

#include <algorithm>
#include <limits>

namespace numr {

template <typename T>
Slider<T>::Slider(const ConvProblem& problem, Lanes lanes, const Extents& largest, bool in_place,
                  const Extents& y_strides, int64_t tap_stride, Pass pass)
    : problem_(problem),
      g_(problem.geometry),
      by_groups_(lanes == Lanes::kGroups),
      axis_(by_groups_ || (lanes == Lanes::kPixels && largest[kRow] < kRun / 2) ? kColumn : kRow),
      y_strides_(y_strides),
      pass_(pass),
      window_(g_, problem.x, InputsOf(g_, {{}, largest}).size, !by_groups_,
              in_place                               ? Aliasing::kEvenIfPadded
              : largest[LaneAxis(lanes)] < kLanes<T> ? Aliasing::kNever
                                                     : Aliasing::kUnpadded),
      in_place_(in_place),
      along_vectors_(!by_groups_ && axis_ == kColumn) {
  const SpatialAxis& along = g_.along(axis_);
  // The taps of a dilated window pass over each other's inputs only at outputs as far apart.
  if (along.stride == 1 && along.taps > 1 && largest[axis_] >= along.dilation * kRun / 2)
    spacing_ = along.dilation;
  if (along_vectors_) spacing_ = kLanes<T>;
  slide_.x_step = spacing_ * window_.step(axis_);
  slide_.y_step = spacing_ * y_strides[axis_];
  slide_.x_line = window_.step(kRow), slide_.y_line = y_strides[kRow];
  slide_.stride = spacing_ * along.stride;
  slide_.length = in_place_ ? along.input : std::numeric_limits<int64_t>::max();
  LinkChains(tap_stride);
}

template <typename T>
bool Slider<T>::SuitsInPlace(const ConvProblem& problem, Lanes lanes) {
  return lanes == Lanes::kGroups && problem.geometry.groups >= kLanes<T> &&
         Window<T>::Aliases(problem.geometry, problem.x, false, Aliasing::kEvenIfPadded);
}

template <typename T>
void Slider<T>::Load(const Box& box) {
  box_ = box;
  x_ = window_.Load(InputsOf(g_, box));
  PlanPrefetch();
}

template <typename T>
void Slider<T>::Run(int64_t group, Runs<T> runs) {
  runs.width = by_groups_ ? box_.size[kGroup] : box_.size[kColumn];
  if (along_vectors_) runs.width = std::min<int64_t>(runs.width, kLanes<T>);
  T* const y = runs.y;
  for (int64_t image = 0; image < box_.size[kImage]; ++image) {
    runs.x = x_ + image * window_.step(kImage) + group * window_.step(kGroup);
    runs.y = y + image * y_strides_[kImage] + group * y_strides_[kGroup];
    const int64_t rows = axis_ == kRow ? 1 : box_.size[kRow];
    for (int64_t row = 0; row < rows; row += runs.lines) {
      slide_.chains = ChainsInside(row);
      const auto has_the_same = [&](int64_t other) {
        const auto chains = ChainsInside(other);
        return chains.data() == slide_.chains.data() && chains.size() == slide_.chains.size();
      };
      runs.lines = 1;
      while (g_.rows.taps > 1 && row + runs.lines < rows && has_the_same(row + runs.lines))
        ++runs.lines;
      RunLine(runs);
      runs.x += runs.lines * slide_.x_line, runs.y += runs.lines * slide_.y_line;
    }
  }
}

// Taps `period` apart form a chain if the later one reads what the earlier does at the next output.
template <typename T>
void Slider<T>::LinkChains(int64_t tap_stride) {
  const SpatialAxis &along = g_.along(axis_), &across = g_.along(kRow + kColumn - axis_);
  const auto weight = [](const SpatialAxis& a, int64_t tap) {
    return a.reversed ? a.taps - 1 - tap : tap;
  };
  const auto offsets = [&](int64_t line, int64_t tap) {
    int64_t row = weight(across, line), column = weight(along, tap);
    if (axis_ == kRow) std::swap(row, column);
    return Step{window_.Tap(row, column), (row * g_.columns.taps + column) * tap_stride};
  };
  int64_t period = slide_.stride / along.dilation;
  const bool links = period < along.taps && period * along.dilation == slide_.stride &&
                     offsets(0, period).a - offsets(0, 0).a == slide_.x_step;
  if (!links) period = along.taps;
  slide_.w_step = links ? offsets(0, period).b - offsets(0, 0).b : 0;
  // All are cut into equally many pieces, so that these differ by one tap at most.
  const int64_t longest = CeilDiv(along.taps, period), count = CeilDiv(longest, kMostChainTaps);
  slide_.taps = CeilDiv(longest, count);
  for (int64_t line = 0; line < across.taps; ++line) {
    for (int64_t first = 0; first < period; ++first) {
      const Chunks pieces{CeilDiv(along.taps - first, period), count};
      for (int64_t i = 0; i < count; ++i) {
        const int64_t tap = first + pieces.Begin(i) * period;
        const auto [x, w] = offsets(line, tap);
        chains_.push_back(
            {x, w, line * across.dilation, tap * along.dilation, int(pieces.Size(i))});
      }
    }
  }
}

template <typename T>
std::span<const Chain> Slider<T>::ChainsInside(int64_t row_of_box) const {
  if (!in_place_) return chains_;
  const int64_t top = (box_.begin[kRow] + row_of_box) * g_.rows.stride - g_.rows.padding;
  const auto before = [&](int64_t row) {
    return std::ranges::partition_point(
        chains_, [=](const Chain& chain) { return top + chain.across < row; });
  };
  return {before(0), before(g_.rows.input)};
}

// All outputs along the sliding axis.
template <typename T>
void Slider<T>::RunLine(const Runs<T>& line) {
  const SpatialAxis& along = g_.along(axis_);
  const int64_t size = box_.size[axis_], span = kRun * spacing_;
  const int64_t origin = in_place_ ? box_.begin[axis_] * along.stride - along.padding : 0;
  const int64_t end = along_vectors_ ? size - kLanes<T> + 1 : size;  // of the outputs' starts
  const auto is_whole = [&](int64_t at) {
    const int64_t last = at + span - spacing_;
    return last < end && origin + at * along.stride >= 0 &&
           origin + last * along.stride + along.reach() < slide_.length;
  };
  Runs<T> runs = line;
  const auto run = [&](int64_t at) {
    runs.x = line.x + at * window_.step(axis_), runs.y = line.y + at * y_strides_[axis_];
    runs.position = origin + at * along.stride;
    pass_(slide_, runs);
  };
  for (int64_t phase = 0; phase < (along_vectors_ ? 1 : spacing_); ++phase) {
    for (int64_t at = phase; at < end; at += runs.repeats * span) {
      runs.clipped = !is_whole(at), runs.repeats = 1, runs.count = kRun;
      while (!runs.clipped && is_whole(at + runs.repeats * span)) ++runs.repeats;
      while (at + (runs.count - 1) * spacing_ >= end) --runs.count;
      run(at);
    }
  }
  if (along_vectors_ && size % kLanes<T>) {
    const int64_t at = VectorStart<T>(size / kLanes<T>, size);
    runs.clipped = true, runs.repeats = runs.count = 1;
    runs.first_lane = size / kLanes<T> * kLanes<T> - at;
    run(at);
  }
}

// The next box usually follows this one in memory, if this one is a single stretch of it.
template <typename T>
void Slider<T>::PlanPrefetch() {
  Extents runs = box_.size;
  const int lane_axis = by_groups_ ? kGroup : kColumn;
  runs[lane_axis] = CeilDiv(runs[lane_axis], kLanes<T>), runs[axis_] = CeilDiv(runs[axis_], kRun);
  const auto after = [&](const View& view, const Box& part, int64_t overlap) {
    const int64_t span = view.Offset(part.size) - view.Offset({1, 1, 1, 1, 1}) + 1;
    if (span > 2 * Volume(part.size)) return Prefetcher();
    return Prefetcher(view.At(part.begin).data + (span + overlap) * view.dtype.bytes,
                      span * view.dtype.bytes, Volume(runs));
  };
  Box inputs = InputsOf(g_, box_);
  for (int axis : {kRow, kColumn}) {
    inputs.begin[axis] *= g_.along(axis).stride;
    inputs.size[axis] = std::min(inputs.size[axis] * g_.along(axis).stride, g_.along(axis).input);
  }
  const bool band = box_.size[kRow] < g_.rows.output;
  const int64_t overlap = band ? (g_.rows.reach() - g_.rows.padding) * problem_.x.strides[kRow] : 0;
  // A stride that leaves rows or pixels unread would make most of the traffic useless.
  const auto reads_all = [](const SpatialAxis& a) {
    return a.stride <= a.taps && std::gcd(a.stride, a.dilation) == 1;
  };
  slide_.ahead[0] = reads_all(g_.rows) ? after(problem_.x, inputs, overlap) : Prefetcher();
  slide_.ahead[1] = after(problem_.y, box_, 0);
}

template class Slider<BFloat16>;
template class Slider<float>;
template class Slider<double>;

}  // namespace numr
