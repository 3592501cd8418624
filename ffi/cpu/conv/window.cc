// Along each axis, the copy is a series of segments. Taps whose elements overlap share one, so an
// ordinary window has a single segment. A stride that must be removed gives one per residue, and a
// dilation wider than the box gives one per tap, so that nothing unused is copied.
#include "cpu/conv/window.h"

#include <algorithm>

#include "cpu/simd.h"

namespace numr {

template <typename T>
Extents ScratchStrides(const Extents& size, bool planar) {
  constexpr int64_t kLine = kCacheLineBytes / sizeof(T);
  const auto stagger = [](int64_t stride) {
    return stride % (8 * kLine) == 0 ? stride + kLine : stride;
  };
  Extents strides;
  if (planar) {
    strides[kColumn] = 1;
    strides[kRow] = stagger(RoundUp(size[kColumn], kLanes<T>));
    strides[kChannel] = (CeilDiv(size[kRow] * strides[kRow], kLine) | 1) * kLine;
    strides[kGroup] = size[kChannel] * strides[kChannel];
    strides[kImage] = size[kGroup] * strides[kGroup];
  } else {
    const bool in_pairs = std::is_same_v<T, BFloat16> && size[kChannel] > 1;  // see pairs.h
    strides[kChannel] = 1;
    strides[kGroup] = RoundUp(size[kChannel], in_pairs ? 2 : 1);
    const int64_t channels = size[kGroup] * strides[kGroup];
    strides[kColumn] = channels < kLanes<T> ? channels : stagger(RoundUp(channels, kLanes<T>));
    strides[kRow] = stagger(size[kColumn] * strides[kColumn]);
    strides[kImage] = size[kRow] * strides[kRow];
  }
  return strides;
}

template <typename T>
auto Window<T>::LayOut(const SpatialAxis& axis, int64_t outputs, bool unit_step) -> Axis {
  Axis layout;
  layout.spacing = unit_step || axis.taps == 1 ? axis.stride : 1;
  layout.taps.resize(axis.taps);
  const int64_t spacing = layout.spacing, passed = (outputs - 1) * axis.stride / spacing + 1;
  const int64_t period = spacing / std::gcd(spacing, axis.dilation);  // between taps of one residue
  const bool overlap = period * axis.dilation / spacing <= passed;
  for (int64_t residue = 0; residue < std::min(period, axis.taps); ++residue) {
    for (int64_t tap = residue; tap < axis.taps; tap += period) {
      if (tap == residue || !overlap)
        layout.segments.push_back({tap * axis.dilation, 0, layout.length});
      Segment& segment = layout.segments.back();
      segment.extra = (tap * axis.dilation - segment.first) / spacing;
      layout.taps[tap] = segment.place + segment.extra;
      layout.length = layout.taps[tap] + passed;
    }
  }
  return layout;
}

template <typename T>
int64_t Window<T>::Bytes(const ConvGeometry& geometry, const Extents& size) {
  const auto length = [&](int axis) {
    const SpatialAxis& along = geometry.along(axis);
    const int64_t passed = along.taps == 1 ? size[axis] : (size[axis] - 1) * along.stride + 1;
    return std::min(passed + along.reach(), passed * along.taps);
  };
  return sizeof(T) * size[kImage] * size[kGroup] * size[kChannel] * length(kRow) * length(kColumn);
}

template <typename T>
bool Window<T>::Aliases(const ConvGeometry& geometry, const View& input, bool planar,
                        Aliasing aliasing) {
  const auto unpadded = [](const SpatialAxis& axis) {
    return axis.padding <= 0 &&
           (axis.output - 1) * axis.stride + axis.reach() - axis.padding < axis.input;
  };
  return aliasing != Aliasing::kNever && input.dtype == kFloatDType<T> &&
         (aliasing == Aliasing::kEvenIfPadded ||
          (unpadded(geometry.rows) && unpadded(geometry.columns))) &&
         (planar ? input.strides[kColumn] == 1 && geometry.columns.stride == 1
                 : input.strides[geometry.in_channels == 1 ? kGroup : kChannel] == 1);
}

template <typename T>
Window<T>::Window(const ConvGeometry& geometry, const View& input, const Extents& largest,
                  bool planar, Aliasing aliasing)
    : geometry_(geometry), input_(input), aliases_(Aliases(geometry, input, planar, aliasing)) {
  if (!aliases_) {
    Extents size = largest;
    for (int axis : {kRow, kColumn}) {
      axes_[axis - kRow] = LayOut(geometry.along(axis), largest[axis], planar && axis == kColumn);
      size[axis] = axes_[axis - kRow].length;
    }
    const Extents strides = ScratchStrides<T>(size, planar);
    copy_size_ = size[kImage] * strides[kImage] + kLanes<T>;
    copy_ = View::Of(storage_.Reserve(copy_size_), strides);
  }
  steps_ = (aliases_ ? input : copy_).strides;
  for (int axis : {kRow, kColumn}) {
    const SpatialAxis& along = geometry.along(axis);
    Axis& layout = axes_[axis - kRow];
    if (aliases_) layout.spacing = 1, layout.taps = Progression(along.taps, along.dilation);
    for (int64_t& tap : layout.taps) tap *= steps_[axis];
    if (along.reversed) std::ranges::reverse(layout.taps);
    steps_[axis] *= along.stride / layout.spacing;
  }
}

template <typename T>
void Window<T>::Clear() {
  std::fill_n(copy_.as<T>(), copy_size_, T{});
}

template <typename T>
const T* Window<T>::Load(const Box& box) {
  Extents origin = box.begin;
  for (int axis : {kRow, kColumn}) {
    origin[axis] = origin[axis] * geometry_.along(axis).stride - geometry_.along(axis).padding;
  }
  if (aliases_) return input_.At(origin).template as<T>();

  // Of a segment's `length` elements, [begin, end) are in the input, from `first` on.
  struct Part {
    int64_t begin, end, length, first;
  };
  const auto clip = [&](int axis, const Segment& segment) {
    const SpatialAxis& along = geometry_.along(axis);
    const int64_t spacing = axes_[axis - kRow].spacing, start = origin[axis] + segment.first;
    const auto count_below = [=](int64_t limit) {
      return limit <= start ? 0 : spacing == 1 ? limit - start : CeilDiv(limit - start, spacing);
    };
    const int64_t length =
        (box.size[axis] - 1) * (spacing == 1 ? along.stride : 1) + 1 + segment.extra;
    const int64_t begin = std::min(count_below(0), length);
    return Part{begin, std::min(count_below(along.input), length), length, start + begin * spacing};
  };
  padded_.resize(axes_[0].segments.size() * axes_[1].segments.size() * 9);
  int64_t* padded = padded_.data();
  const View source = input_.Every(kRow, 0, axes_[0].spacing).Every(kColumn, 0, axes_[1].spacing);
  for (const Segment& row_segment : axes_[0].segments) {
    const Part rows = clip(kRow, row_segment);
    for (const Segment& column_segment : axes_[1].segments) {
      const Part columns = clip(kColumn, column_segment);
      const auto target = [&](int64_t row, int64_t column) {
        return copy_.At({0, 0, 0, row_segment.place + row, column_segment.place + column});
      };
      const auto sized = [&](int64_t height, int64_t width) {
        return Extents{box.size[kImage], box.size[kGroup], box.size[kChannel], height, width};
      };
      // Boxes often have the same border as the one before, whose zeros are then still there.
      const std::array<int64_t, 9> border = {
          rows.begin,     rows.end,         rows.length,      columns.begin,     columns.end,
          columns.length, box.size[kImage], box.size[kGroup], box.size[kChannel]};
      const int64_t height = rows.end - rows.begin;
      if (!std::equal(border.begin(), border.end(), padded)) {
        FillWithZeros(target(0, 0), sized(rows.begin, columns.length));
        FillWithZeros(target(rows.begin, 0), sized(height, columns.begin));
        FillWithZeros(target(rows.begin, columns.end), sized(height, columns.length - columns.end));
        FillWithZeros(target(rows.end, 0), sized(rows.length - rows.end, columns.length));
      }
      padded = std::ranges::copy(border, padded).out;
      View inside = source;
      inside.data =
          input_.At({origin[kImage], origin[kGroup], origin[kChannel], rows.first, columns.first})
              .data;
      Copy(inside, target(rows.begin, columns.begin), sized(height, columns.end - columns.begin));
    }
  }
  return copy_.as<T>();
}

void ListPixels(const Extents& size, const Extents& steps, int lanes, Offsets& offsets) {
  const int64_t vectors = CeilDiv(size[kColumn], lanes);
  offsets.resize(size[kImage] * size[kRow] * vectors);
  int64_t* next = offsets.data();
  for (int64_t image = 0; image < size[kImage]; ++image) {
    for (int64_t row = 0; row < size[kRow]; ++row) {
      for (int64_t v = 0; v < vectors; ++v) {
        *next++ = image * steps[kImage] + row * steps[kRow] +
                  VectorStart(v, size[kColumn], lanes) * steps[kColumn];
      }
    }
  }
}

template Extents ScratchStrides<BFloat16>(const Extents&, bool);
template Extents ScratchStrides<float>(const Extents&, bool);
template Extents ScratchStrides<double>(const Extents&, bool);
template class Window<BFloat16>;
template class Window<float>;
template class Window<double>;

}  // namespace numr
